package ledger

import (
	"sort"

	"github.com/weir/weir/metadata"
)

// GapIndex counts the messages of a log quickly. Its gaps are the sequences that hold no message,
// since a loss or a recovery skipped them.
type GapIndex struct {
	Runs []metadata.Gap
	// through has the number of sequences skipped up to the end of each run.
	through []int64
}

// NewGapIndex indexes what [Log.Gaps] has returned.
func NewGapIndex(runs []metadata.Gap) GapIndex {
	g, sum := GapIndex{Runs: runs}, int64(0)
	for _, run := range runs {
		sum += run.ToSequence - run.FromSequence
		g.through = append(g.through, sum)
	}
	return g
}

func (g GapIndex) below(sequence int64) int64 {
	i := sort.Search(len(g.Runs), func(i int) bool { return g.Runs[i].FromSequence >= sequence }) - 1
	if i < 0 {
		return 0
	}
	return g.through[i] - max(g.Runs[i].ToSequence-sequence, 0)
}

// Count counts the messages in [from, to).
func (g GapIndex) Count(from, to int64) int64 { return to - from - g.below(to) + g.below(from) }
