package dedup

import (
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/statelog"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/topic/dedup/idtable"
)

const (
	// A snapshot is due after this many entries or bytes, which bounds the replay at load. But it
	// waits until snapshotRatio times the size of the last one has been published.
	snapshotEntries = 10_000
	snapshotBytes   = 16 << 20
	snapshotRatio   = 4
	// maxClaims is how many claims make a snapshot due, which then replaces them.
	maxClaims = 1000
	// A snapshot is also due once the replay has kept maxPinnedBytes on disk for pinDelay.
	maxPinnedBytes = 1 << 20
	pinDelay       = 5 * time.Second

	// At version 1 a load knows only the ids that it replays. So the replay starts heldBackSnapshots
	// earlier than it could, which covers the 64 MiB that a stock client holds for resending.
	heldBackSnapshots = 4
	// Retention may take those messages once they are resendWindow old. That is how long stock
	// clients go on resending by default.
	resendWindow = 30 * time.Second
)

// The kinds of record in deduplication's section of the state log.
const (
	snapshotRecordV1 statelog.Kind = 'd' // what idtable.Table.EncodeV1 gives, or nothing if deduplication is off
	snapshotRecord   statelog.Kind = 'D' // what idtable.Table.Encode gives; since version 2
	claimRecord      statelog.Kind = 'p' // the role that uses the producer name from a sequence on; since version 2
)

// state is a topic's table of ids, and how far it is saved. The topic's lock guards it.
type state struct {
	table     *idtable.Table
	producers map[*topic.Producer]*producer
	// end is the sequence of the next append.
	end int64
	// entries and bytes count what was appended since a snapshot was last due. A batch counts as uncompressed.
	entries, bytes int
	// version is the format of that snapshot. It never falls, even on a node that is late to see an upgrade.
	version int
	// taking counts the snapshots that wait for their appends.
	taking int
	// pinnedSince is when the replay was first seen to keep much on disk, or zero.
	pinnedSince time.Time

	// record is the latest snapshot whose appends are all confirmed, and claims are those made
	// since it was taken. claimsDropped counts the earlier claims, which the snapshot has replaced.
	record        snapshot
	claims        []claim
	claimsDropped int
	// unsavedClaims counts the claims that are not durable yet.
	unsavedClaims int
	// durable is the sequence at which the snapshot in the state log ends. A load replays the messages from there.
	durable int64

	// heldBack is the sequence from which a snapshot at version 1 has a load replay. checkpoints are the ends of the
	// log at the last few snapshots, oldest first, and heldBack moves on to each of them in turn.
	heldBack    int64
	checkpoints []int64

	warnedAt [idtable.LossKinds]time.Time
}

// snapshot is an encoded table, which covers the messages below through.
type snapshot struct {
	kind    statelog.Kind
	data    []byte
	through int64
}

// claim says that the frames under a producer name belong to a role from a sequence on. A frame
// doesn't name its role, since its client could forge that.
type claim struct {
	name string
	// Role is kept as bytes, since it need not be valid UTF-8.
	Role []byte `json:"role"`
	From int64  `json:"from"`
}

func newState(table *idtable.Table, through int64) *state {
	return &state{
		table: table, producers: map[*topic.Producer]*producer{},
		end: through, durable: through, heldBack: through, version: 1,
	}
}

// version returns the format in which to write.
func (x *extension) version() int { return max(x.state.version, min(x.topic.Env().State.Version(), 2)) }

// appended counts an entry, and reports whether a snapshot is due.
func (s *state) appended(e entry.Entry) (due bool) {
	s.end = e.End()
	s.entries++
	s.bytes += len(e)
	enough := s.entries >= snapshotEntries || s.bytes >= snapshotBytes
	if !enough || s.bytes < snapshotRatio*len(s.record.data) {
		return false
	}
	s.entries, s.bytes = 0, 0
	s.checkpoints = append(s.checkpoints, s.end)
	if len(s.checkpoints) > heldBackSnapshots {
		s.replayNoLower(s.checkpoints[0])
		s.checkpoints = slices.Delete(s.checkpoints, 0, 1)
	}
	return true
}

// replayNoLower makes the next snapshot give up the messages below a sequence.
func (s *state) replayNoLower(sequence int64) { s.heldBack = max(s.heldBack, min(sequence, s.end)) }

// snapshot encodes the table, and hands that to the state log once all that it describes is confirmed.
func (x *extension) snapshot(t *topic.Locked) {
	s := x.state
	s.table.ExpireContents(s.end)
	s.version = x.version()
	var record snapshot
	if s.version == 1 {
		record = snapshot{snapshotRecordV1, s.table.EncodeV1(s.heldBack), s.heldBack}
	} else {
		record = snapshot{snapshotRecord, s.table.Encode(s.end), s.end}
		s.entries, s.bytes = 0, 0
	}
	covered := s.claimsDropped + len(s.claims)
	s.taking++
	t.Appends.After(func(err error) {
		s.taking--
		if err == nil && x.state == s {
			s.record, s.claims, s.claimsDropped = record, slices.Clone(s.claims[covered-s.claimsDropped:]), covered
			x.markChanged(t)
			x.countMemory()
		}
	})
}

func (x *extension) markChanged(t *topic.Locked) {
	x.changed = true
	t.State.Changed()
}

// saveFirst writes a snapshot, or that deduplication is off, and has producers wait until that is durable. Otherwise a
// crash could lose ids that had receipts, or bring back forgotten ids that a new client is using again.
func (x *extension) saveFirst(t *topic.Locked) {
	if x.state != nil {
		x.snapshot(t)
	} else {
		x.markChanged(t)
	}
	t.Appends.SaveFirst()
}

// claimName records that a role has attached under a name. At version 1 roles are told apart only
// until the next load.
func (x *extension) claimName(t *topic.Locked, name, role string) {
	s := x.state
	if x.version() == 1 {
		return
	}
	c := claim{name: name, Role: []byte(role), From: s.end}
	s.claims, x.newClaims = append(s.claims, c), append(x.newClaims, c)
	t.State.Changed()
	if s.version == 1 || len(s.claims) >= maxClaims && s.taking == 0 {
		x.snapshot(t)
	}
	s.unsavedClaims++
	t.State.WhenDurable(func(error) { s.unsavedClaims-- })
}

// Tick takes a snapshot once the replay has kept much on disk for some seconds, since that may be removed already.
func (x *extension) Tick(t *topic.Locked, _ bool) time.Duration {
	s := x.state
	if s == nil || x.version() == 1 {
		return topic.Never
	}
	switch now := x.topic.Env().Sched.Now(); {
	case s.bytes < max(maxPinnedBytes, len(s.record.data)):
		s.pinnedSince = time.Time{}
		return topic.Never
	case s.pinnedSince.IsZero():
		s.pinnedSince = now
	case now.Sub(s.pinnedSince) >= pinDelay && s.taking == 0:
		s.pinnedSince = time.Time{}
		x.snapshot(t)
	}
	return topic.TickInterval
}

// Drain saves the next owner a replay.
func (x *extension) Drain(t *topic.Locked) {
	if s := x.state; s != nil && s.end > s.record.through {
		x.snapshot(t)
	}
}

func (x *extension) Needs(*topic.Locked, bool) topic.Needs {
	needs := topic.NoNeeds
	if x.state != nil {
		needs.ReplayFrom = x.state.durable
	}
	return needs
}

// Trimming takes a snapshot if the replay keeps a ledger that could otherwise go, so that a later trim goes on.
func (x *extension) Trimming(t *topic.Locked, trim topic.Trim) {
	s := x.state
	if s == nil || trim.Wanted <= max(s.durable, trim.Below) {
		return
	}
	for _, ledger := range x.topic.View().Ledgers() {
		below := ledger.EndSequence
		if below <= s.durable {
			continue
		}
		if below > trim.Wanted {
			return
		}
		if trim.LowDisk || x.topic.Env().Age(ledger) >= resendWindow {
			s.replayNoLower(min(below, trim.Wanted))
		}
		if s.taking == 0 && s.record.through < below && (x.version() > 1 || s.heldBack >= below) {
			x.snapshot(t)
		}
		return
	}
}

// SaveThrough starts to save the ids of a topic's messages up to a sequence, so that those can be erased. It returns
// the first sequence that a load would still replay.
func SaveThrough(owned *topic.Topic, t *topic.Locked, last int64) (replayFrom int64) {
	x := topic.ExtensionOf[*extension](owned)
	if x == nil {
		return topic.NoNeeds.ReplayFrom
	}
	if s := x.state; s != nil && s.taking == 0 && s.record.through <= last {
		x.snapshot(t)
	}
	return x.Needs(t, false).ReplayFrom
}

// Encode implements statelog.Section.
func (x *extension) Encode(c *statelog.Commit, all bool) (onDurable func()) {
	s, claims := x.state, x.newClaims
	all = all || x.changed
	x.changed, x.newClaims = false, nil
	switch {
	case !all:
	case s == nil || s.record.data == nil: // It counts as off until it has a snapshot.
		c.Add(snapshotRecordV1, "", nil)
		return nil
	default:
		c.AddShared(s.record.kind, "", s.record.data)
		through := s.record.through
		claims, onDurable = s.claims, func() { s.durable = max(s.durable, through) }
	}
	for _, claim := range claims {
		c.Add(claimRecord, claim.name, statelog.JSON(claim))
	}
	return onDurable
}
