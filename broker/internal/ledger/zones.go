package ledger

import (
	"math"
	"slices"

	"github.com/weir/weir/metadata"
)

// One rule makes a ledger outlive a zone: no zone has Qa of its stores. Any Qa answers then come from two zones, so
// nothing that counts answers needs to know of zones. And without any one zone, each write set still has the Qw-Qa+1
// stores that a takeover needs.
//
// Here a zone is a [metadata.Node.FailureDomain], so a node that was given none is alone in its own.

// zoneCounts counts stores by their zone.
type zoneCounts map[string]int

// within sums the counts, but takes no more than limit from each zone.
func (z zoneCounts) within(limit int) (n int) {
	for _, count := range z {
		n += min(count, limit)
	}
	return n
}

// most returns the count of the fullest zone.
func (z zoneCounts) most() (n int) {
	for _, count := range z {
		n = max(n, count)
	}
	return n
}

// zoning describes how the members are spread over zones.
type zoning struct {
	// zones counts those that have a member that is staying.
	zones int
	// shared says that some zone has two members. Unless one has, every ledger is as spread out as it can be.
	shared bool
}

func zoningOf(members []*member) zoning {
	all, staying := zoneCounts{}, zoneCounts{}
	for _, s := range members {
		all[s.zone]++
		if !s.leaving {
			staying[s.zone]++
		}
	}
	return zoning{zones: len(staying), shared: len(all) < len(members)}
}

// strict reports whether a write must wait while all the stores that could confirm it are in one zone. That takes
// [metadata.MinZones]. With fewer, Raft can't survive the loss of every zone in turn anyway, and the rule would stop
// all publishes whenever the only node of a zone restarts.
func (z zoning) strict() bool { return z.shared && z.zones >= metadata.MinZones }

// perZone returns the most stores that a new ledger may have in one zone.
func (z zoning) perZone(ackQuorum int) int {
	if !z.strict() || ackQuorum == 1 {
		return math.MaxInt
	}
	return ackQuorum - 1
}

// count counts the given stores by zone. It leaves out those that are not in the cluster.
func (v view) count(identities []string) zoneCounts {
	counts := zoneCounts{}
	for _, identity := range identities {
		if st := v.find(identity); st != nil {
			counts[st.zone]++
		}
	}
	return counts
}

// crowded reports whether an open ledger should give way to one that is better spread over the zones.
func (v view) crowded(l layout) bool {
	if !v.shared {
		return false
	}
	counts := v.count(l.identities())
	healthyElsewhere := func(st storeStatus) bool { return st.grade == healthy && counts[st.zone] == 0 }
	return counts.most() > v.perZone(l.ackQuorum) ||
		(len(l.stores) > 1 && len(counts) == 1 && slices.ContainsFunc(v.stores, healthyElsewhere))
}

// confined reports whether one zone may have every copy of some entry of a ledger, though there are other zones.
func (v view) confined(identities []string, writeQuorum int) bool {
	return v.shared && v.zones > 1 && writeQuorum > 1 && v.count(identities).most() >= writeQuorum
}

// evenSpare returns a store that would even out the zones if it took the place of one in the fullest, or nil.
func (v view) evenSpare(identities []string, ledger uint64) *storeStatus {
	counts := v.count(identities)
	var best *storeStatus
	fewest := counts.most() - 1
	for i := range v.stores {
		st := &v.stores[(ledger+uint64(i))%uint64(len(v.stores))]
		if st.grade < lastResort && counts[st.zone] < fewest && !slices.Contains(identities, st.identity) {
			best, fewest = st, counts[st.zone]
		}
	}
	return best
}

// misplaced reports whether a sealed ledger's copies belong in other zones.
func (v view) misplaced(ledger *metadata.Ledger) bool {
	return v.shared && ledger.WriteQuorum > 1 &&
		(v.confined(ledger.Stores, ledger.WriteQuorum) || v.evenSpare(ledger.Stores, ledger.ID) != nil)
}

// spread evens out the target of a repair over the zones. A striped one that is still confined gets fewer stripes.
func (v view) spread(target layout, ledger *metadata.Ledger) layout {
	for v.shared && target.writeQuorum > 1 {
		identities := target.identities()
		slot := v.surplusSlot(identities, ledger)
		if spare := v.evenSpare(identities, ledger.ID); spare != nil {
			target.stores[slot] = spare.member
		} else if v.confined(identities, target.writeQuorum) && len(v.count(identities)) > 1 {
			target.stores = slices.Delete(target.stores, slot, slot+1)
		} else {
			break
		}
	}
	return target
}

// surplusSlot picks the store that leaves the fullest zone: if possible one that is down or has no copy yet.
func (v view) surplusSlot(identities []string, ledger *metadata.Ledger) (surplus int) {
	counts := v.count(identities)
	for slot, identity := range identities {
		if st := v.find(identity); counts[st.zone] == counts.most() {
			if surplus = slot; st.down || st.departing || slotOf(ledger, identity) < 0 {
				break
			}
		}
	}
	return surplus
}

// abandonsZone reports whether a repair would give up a ledger's last copies outside one zone.
func (v view) abandonsZone(target layout, ledger *metadata.Ledger) bool {
	identities := target.identities()
	return v.strict() && v.confined(identities, target.writeQuorum) &&
		len(v.count(slices.Concat(identities, ledger.Stores))) > 1
}
