// Package fault plans the faults of a run from a seed, and injects them one after another.
//
// A fault fails unless it is seen to take effect and the cluster is seen to recover. No fault
// destroys data while an earlier one's damage may be unrepaired on another node.
package fault

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

const (
	// stepInterval is the time planned for a fault and the recovery from it.
	stepInterval = 6 * time.Second
	// maxSplits keeps a long run from halving one bundle more often than a hash has bits.
	maxSplits = 24
)

// SkewedClock is the name of the fault that sets a node's clock wrong.
const SkewedClock = "skewed-clock"

// rot is done only if it is asked for, since it needs a node that has written a segment and has a scrub.
const rot = "rot"

// harm is what a fault does to a node's data.
type harm int

const (
	harmless harm = iota
	// visibleDamage is seen by the cluster at once, and repaired.
	visibleDamage
	// silentDamage may go unseen until a read or the scrub finds it.
	silentDamage
)

type kind struct {
	name    string
	inject  func(*injection) error
	compose bool // it can be done to containers too
	harm    harm
}

// kinds is ordered so that any five in a row are faults of different sorts.
var kinds = []kind{
	{"kill-owner", (*injection).killOwner, true, harmless},
	{"one-way", (*injection).oneWay, false, harmless},
	{"flip-store", (*injection).flipStore, false, silentDamage},
	{"slow-disk", (*injection).slowDisk, false, harmless},
	{"rolling-restart", (*injection).rollingRestart, true, harmless},
	{"pause", (*injection).pause, true, harmless},
	{"truncate-raft", (*injection).truncateRaft, false, visibleDamage},
	{SkewedClock, (*injection).skewedClock, false, harmless},
	{"slow-link", (*injection).slowLink, false, harmless},
	{"kill-all", (*injection).killAll, true, harmless},
	{"membership", (*injection).membership, false, harmless},
	{"wipe", (*injection).wipe, true, visibleDamage},
	{"partition", (*injection).partition, true, harmless},
	{"full-disk", (*injection).fullDisk, false, harmless},
	{"slow-leader", (*injection).slowLeader, false, harmless},
	{"truncate-store", (*injection).truncateStore, false, silentDamage},
	{"kill-leader", (*injection).killLeader, true, harmless},
	{"bridge", (*injection).bridge, false, harmless},
	{"flip-raft", (*injection).flipRaft, false, visibleDamage},
	{"slow-raft", (*injection).slowRaft, false, harmless},
	{rot, (*injection).rot, false, visibleDamage},
}

func kindOf(name string) kind {
	return kinds[slices.IndexFunc(kinds, func(k kind) bool { return k.name == name })]
}

// Names lists the faults that can be done to processes, or to containers.
func Names(compose bool) (names []string) {
	for _, k := range kinds {
		if k.compose || !compose {
			names = append(names, k.name)
		}
	}
	return names
}

// Choose returns the faults asked for, or if none is named, all but rot that the target can have.
func Choose(asked []string, compose bool) ([]string, error) {
	possible := Names(compose)
	if len(asked) == 0 {
		return slices.DeleteFunc(possible, func(name string) bool { return name == rot }), nil
	} else if slices.Equal(asked, []string{"none"}) {
		return nil, nil
	}
	for _, name := range asked {
		if !slices.Contains(possible, name) {
			return nil, fmt.Errorf("%q is not a fault of this target; choose none, or from %s",
				name, strings.Join(possible, ", "))
		}
	}
	return asked, nil
}

// Step is one planned fault.
type Step struct {
	Kind string
	// At is when it starts, unless the recovery from the step before takes longer.
	At time.Duration
	// Node is the node to hurt, unless the fault picks an owner or the leader.
	Node int
	// Meanwhile is the operation done during the fault, "split" or "move". It starts After the fault begins.
	Meanwhile string
	After     time.Duration
	// Seed decides the rest: the topic, the variant, the times and the bytes.
	Seed uint64
}

// Replication returns a seed's replication. Successive seeds alternate.
func Replication(seed uint64) string { return []string{"3/3/2", "3/2/2"}[seed%2] }

// Plan returns the same steps for the same arguments. Each seed continues in the list of names where the previous
// seed stopped, so that a few successive seeds cover them all.
func Plan(seed uint64, duration time.Duration, names []string) []Step {
	if len(names) == 0 {
		return nil
	}
	random := rand.New(rand.NewPCG(seed, 0))
	steps := make([]Step, max(1, duration/stepInterval))
	first := int(seed%uint64(len(names))) * len(steps)
	damagedNode, splits := -1, 0
	for i, offset := range random.Perm(len(steps)) {
		step := Step{
			Kind:      names[(first+offset)%len(names)],
			At:        time.Duration(i)*stepInterval + between(random, time.Second, 2*time.Second),
			Node:      random.IntN(cluster.Size),
			Meanwhile: "move",
			After:     between(random, 0, time.Second),
			Seed:      random.Uint64(),
		}
		if i%2 == 1 && splits < maxSplits {
			step.Meanwhile = "split"
			splits++
		}
		harm := kindOf(step.Kind).harm
		// A release without a scrub may never find silent damage, so further damage must go to the same node.
		if harm != harmless && damagedNode >= 0 {
			step.Node = damagedNode
		}
		if harm == silentDamage {
			damagedNode = step.Node
		} else if step.Kind == "wipe" {
			damagedNode = -1
		}
		steps[i] = step
	}
	return steps
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return (least + time.Duration(random.Int64N(int64(most-least)))).Truncate(time.Millisecond)
}
