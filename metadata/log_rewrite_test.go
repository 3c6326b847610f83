package metadata

import (
	"bytes"
	"reflect"
	"slices"
	"testing"
)

// newRewriteFixture has the sealed ledgers 1 and 2 of ten entries each, a gap in each, and ledger 3 open.
func newRewriteFixture(t *testing.T) (logFixture, CommitRewrite) {
	f := newLogFixture(t)
	errorSays(t, f.Apply(ReserveRewrite{Log: f.ref, First: 1}), "weir cluster upgrade")
	errorSays(t, f.Apply(CancelRewrite{Log: f.ref}), "weir cluster upgrade")
	errorSays(t, f.Apply(CommitRewrite{Log: f.ref}), "weir cluster upgrade")
	f.accepts(RaiseVersion{Version: 2})
	f.accepts(RegisterNode{Node: Node{Name: "a", Store: "s1", Boot: 1, MaxVersion: 2}})
	for i := range int64(2) {
		id := uint64(i + 1)
		f.accepts(RollLog{Log: f.ref, Version: f.current().Version, Token: id + 1, Open: &oneStore,
			Seal: &Seal{Ledger: id, Entries: 10, EndSequence: 10 * (i + 1), LastTime: i + 7}})
		f.accepts(AcceptLoss{Log: f.ref, Ledger: id, Lost: []Gap{{4, 5, 10*i + 4, 10*i + 5}}})
	}
	f.accepts(ReserveRewrite{Log: f.ref, First: 1, Token: 9})
	return f, CommitRewrite{Log: f.ref, Old: []LedgerAt{{1, 1}, {2, 1}}, GapIndexes: []int64{1, 3}, Ledger: 4,
		Stores: []string{"s1"}, WriteQuorum: 1, AckQuorum: 1, Entries: 3, Bytes: 90, Messages: 2}
}

func (f logFixture) reserves(ids ...uint64) {
	f.Helper()
	if reserved := f.reservedLedgers(); !slices.Equal(reserved, ids) {
		f.Fatalf("the reserved ledgers are %v, want %v", reserved, ids)
	}
}

func TestCommitRewriteSwapsARun(t *testing.T) {
	f, commit := newRewriteFixture(t)
	reserve, before := ReserveRewrite{Log: f.ref, First: 1, Token: 9}, f.current()
	f.accepts(reserve)
	f.accepts(RollLog{Log: f.ref, Version: before.Version, Token: 5,
		Seal: &Seal{Ledger: 3, Entries: 1, EndSequence: 21}})
	var snapshot bytes.Buffer
	if err := f.snapshot().encode(&snapshot); err != nil || f.restore(&snapshot) != nil {
		t.Fatal("can't restore a snapshot", err)
	}
	f.reserves(4)
	version := f.current().Version
	f.accepts(commit)
	f.lists(4, 3)
	f.reserves()
	want := Ledger{ID: 4, Stores: []string{"s1"}, WriteQuorum: 1, AckQuorum: 1, Sealed: true, Entries: 3, Bytes: 90,
		EndSequence: 20, LastTime: 8, Unchecked: 3, Lost: []Gap{{1, 1, 4, 5}, {3, 3, 14, 15}},
		Rewritten: true, Messages: 2}
	if got := f.current(); !reflect.DeepEqual(got.Ledgers[0], want) || got.Version != version {
		t.Errorf("the log is %+v", got)
	}
	if before.Ledgers[0].Lost[0].FromIndex != 4 {
		t.Errorf("a reader's copy became %+v", before)
	}
	f.refuses(Conflict, commit)
	f.refuses(Conflict, reserve)
}

func TestCommitRewriteIsACompareAndSet(t *testing.T) {
	f, commit := newRewriteFixture(t)
	refuses := func(reason Reason, change func(*CommitRewrite)) {
		t.Helper()
		c := commit
		change(&c)
		f.refuses(reason, c)
		f.reserves(4)
	}
	refuses(Superseded, func(c *CommitRewrite) { c.Epoch++ })
	refuses(Conflict, func(c *CommitRewrite) { c.Ledger++ })
	refuses(Conflict, func(c *CommitRewrite) { c.Stores = []string{"removed"} })
	for _, old := range [][]LedgerAt{{{1, 1}, {2, 0}}, {{2, 1}, {1, 1}}, {{2, 1}, {3, 0}}, {{8, 0}}} {
		refuses(Conflict, func(c *CommitRewrite) { c.Old = old })
	}
	for _, indexes := range [][]int64{{1}, {2, 1}, {1, 4}, {-1, 1}} {
		refuses(Invalid, func(c *CommitRewrite) { c.GapIndexes = indexes })
	}
	refuses(Invalid, func(c *CommitRewrite) { c.Old = nil })
	refuses(Invalid, func(c *CommitRewrite) { c.Entries = 21 })
	refuses(Invalid, func(c *CommitRewrite) { c.AckQuorum = 2 })
	f.accepts(SetNodeState{Name: "a", Boot: 1, State: Leaving})
	refuses(Conflict, func(*CommitRewrite) {})
}

func TestAReservationEnds(t *testing.T) {
	f, commit := newRewriteFixture(t)
	f.accepts(ReserveRewrite{Log: f.ref, First: 1, Token: 10})
	f.refuses(Conflict, commit)
	f.accepts(CancelRewrite{Log: f.ref, Token: 9})
	f.reserves(5)
	f.accepts(CancelRewrite{Log: f.ref, Token: 10})
	f.reserves()

	f.accepts(ReserveRewrite{Log: f.ref, First: 1, Token: 11})
	bundle, _ := f.BundleOf(f.ref.Topic)
	f.accepts(AssignBundles{Assignments: []Assignment{{Namespace: DefaultNamespace, Bundle: bundle, To: "a"}}})
	f.reserves()
	_, commit.Epoch, _ = f.Log(f.ref)
	commit.Ledger = 6
	f.refuses(Conflict, commit)

	f.accepts(ReserveRewrite{Log: f.ref, Epoch: commit.Epoch, First: 1, Token: 12})
	f.accepts(DeleteTopic{Name: f.ref.Topic, Incarnation: f.ref.Incarnation})
	f.reserves()
	if len(f.cluster.Rewrites) > 1 {
		t.Errorf("void reservations pile up: %+v", f.cluster.Rewrites)
	}
}
