package topic

import (
	"sort"

	"github.com/weir/weir/metadata"
)

// gaps are the sequences of a log that hold no message, since a loss or a recovery skipped them.
type gaps struct {
	runs []metadata.Gap
	// through has the number of sequences skipped up to the end of each run.
	through []int64
}

func newGaps(runs []metadata.Gap) gaps {
	g, sum := gaps{runs: runs}, int64(0)
	for _, run := range runs {
		sum += run.ToSequence - run.FromSequence
		g.through = append(g.through, sum)
	}
	return g
}

func (g gaps) below(sequence int64) int64 {
	i := sort.Search(len(g.runs), func(i int) bool { return g.runs[i].FromSequence >= sequence }) - 1
	if i < 0 {
		return 0
	}
	return g.through[i] - max(g.runs[i].ToSequence-sequence, 0)
}

// messages counts those in [from, to).
func (g gaps) messages(from, to int64) int64 { return to - from - g.below(to) + g.below(from) }
