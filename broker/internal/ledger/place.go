package ledger

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/metadata"
)

// grade ranks stores for a new ledger.
type grade int

const (
	healthy    grade = iota
	doubting         // has had damage: used after the healthy
	lastResort       // used only to reach Qa
	unusable
)

func (s *member) grade(now time.Time, reserve bool) grade {
	switch {
	case !s.up() || (s.full && !reserve):
		return unusable
	case s.leaving || s.low() || s.quarantined(now):
		return lastResort
	case s.peer.InDoubt:
		return doubting
	}
	return healthy
}

// place chooses the stores of a new ledger: as many healthy ones as there are, up to E, and
// others only to reach Qa. The local store goes first, since reads from it are cheapest.
func (r *roster) place(topic string, reserve bool, avoid []*member) (layout, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.refresh()
	policy := r.m.replication(topic, r.staying())
	gradeOf := func(s *member) grade {
		if slices.Contains(avoid, s) {
			return max(s.grade(now, reserve), lastResort)
		}
		return s.grade(now, reserve)
	}
	ranked := slices.Clone(r.members)
	r.random.Shuffle(len(ranked), func(i, j int) { ranked[i], ranked[j] = ranked[j], ranked[i] })
	slices.SortStableFunc(ranked, func(a, b *member) int {
		return cmp.Or(cmp.Compare(gradeOf(a), gradeOf(b)), cmp.Compare(r.distance(a), r.distance(b)))
	})
	n := 0
	for ; n < min(len(ranked), policy.Ensemble); n++ {
		if g := gradeOf(ranked[n]); g == unusable || (g == lastResort && n >= policy.AckQuorum) {
			break
		}
	}
	if n < policy.AckQuorum {
		return layout{}, cmp.Or(r.shortage(now, policy, reserve), ErrTooFewStores)
	}
	return layout{stores: ranked[:n], writeQuorum: min(policy.WriteQuorum, n), ackQuorum: policy.AckQuorum}, nil
}

// distance sorts the local store before the others.
func (r *roster) distance(s *member) int {
	if s.identity == r.m.self {
		return 0
	}
	return 1
}

// admits returns a topic's Qa, and why its publishes must wait, if they must.
func (r *roster) admits(topic string, reserve bool) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.refresh()
	policy := r.m.replication(topic, r.staying())
	return policy.AckQuorum, r.shortage(now, policy, reserve)
}

func (r *roster) shortage(now time.Time, policy metadata.Replication, reserve bool) error {
	reachable, roomy := 0, 0
	for _, s := range r.members {
		if s.reachable(now) {
			reachable++
			if reserve || !s.low() {
				roomy++
			}
		}
	}
	switch {
	case reachable < policy.AckQuorum:
		return fmt.Errorf("%w: replication %s needs %d, and there are %d", ErrTooFewStores, policy, policy.AckQuorum, reachable)
	case roomy < policy.AckQuorum:
		return fmt.Errorf("%w: replication %s needs %d, and there are %d", ErrLowDisk, policy, policy.AckQuorum, roomy)
	}
	return nil
}

// up returns the places of a layout whose stores are expected to answer.
func (r *roster) up(y layout) (set slots) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.refresh()
	for slot, s := range y.stores {
		if s.up() {
			set |= 1 << slot
		}
	}
	return set
}

// readOrder returns the places of a layout in the order in which to read from them: the local
// store first and the ailing last. Ledgers differ in which other store they prefer.
func (r *roster) readOrder(y layout, ledger uint64) []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	order := make([]int, len(y.stores))
	for i := range order {
		order[i] = int((uint64(i) + ledger) % uint64(len(order)))
	}
	now := r.m.cfg.Sched.Now()
	rank := func(s *member) int {
		if !s.up() || s.quarantined(now) {
			return 2
		}
		return r.distance(s)
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(rank(y.stores[a]), rank(y.stores[b])) })
	return order
}
