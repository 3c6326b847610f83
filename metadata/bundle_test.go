package metadata_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/weir/weir/metadata"
)

// bundleState is a cluster of the nodes a and b.
type bundleState struct {
	*metadata.State
	t *testing.T
}

func newBundleState(t *testing.T) bundleState {
	s := bundleState{metadata.NewState(), t}
	for _, name := range []string{"a", "b"} {
		s.do(metadata.RegisterNode{Node: metadata.Node{Name: name, Store: "store-" + name, Boot: 1}})
	}
	return s
}

func (s bundleState) do(c metadata.Command) {
	s.t.Helper()
	if err := s.Apply(c); err != nil {
		s.t.Fatalf("%+v: %v", c, err)
	}
}

func (s bundleState) bundles() []metadata.Bundle {
	return s.Namespace(metadata.DefaultNamespace).Bundles
}

func (s bundleState) assign(b metadata.Bundle, to string) {
	a := metadata.Assignment{Namespace: metadata.DefaultNamespace, Bundle: b, To: to}
	s.do(metadata.AssignBundles{Assignments: []metadata.Assignment{a}})
}

func (s bundleState) owners() (owners []string) {
	for _, b := range s.bundles() {
		owners = append(owners, b.Owner)
	}
	return owners
}

func TestHashMatchesPulsar(t *testing.T) {
	if got := metadata.Hash("persistent://public/default/test-topic-o"); got != 0xf647b64d {
		t.Errorf("got %#x", got)
	}
}

func TestAssignmentIsACompareAndSet(t *testing.T) {
	s := newBundleState(t)
	blank := s.bundles()[1]
	s.assign(blank, "a")
	first := s.bundles()
	s.assign(blank, "a") // a repeat
	s.assign(blank, "b") // a rival
	s.assign(first[1], "stranger")
	s.do(metadata.SetNodeState{Name: "b", Boot: 1, State: metadata.Draining})
	s.assign(first[1], "b")
	if !slices.Equal(s.bundles(), first) || !slices.Equal(s.owners(), []string{"", "a", "", ""}) {
		t.Errorf("got %+v after %+v", s.owners(), first)
	}
}

func TestMoveTakesAllPartsOfABundleThatSplitMeanwhile(t *testing.T) {
	s := newBundleState(t)
	s.assign(s.bundles()[0], "a")
	s.do(metadata.SplitBundle{Namespace: metadata.DefaultNamespace, At: 100})
	moving := s.bundles()[1]
	s.do(metadata.SplitBundle{Namespace: metadata.DefaultNamespace, At: 200})
	if epoch := s.bundles()[2].Epoch; epoch != moving.Epoch {
		t.Errorf("a split changed the epoch from %d to %d", moving.Epoch, epoch)
	}
	s.assign(moving, "b")
	if want := []string{"a", "b", "b", "", "", ""}; !slices.Equal(s.owners(), want) {
		t.Errorf("got owners %q, want %q", s.owners(), want)
	}
	if s.bundles()[1].Epoch <= moving.Epoch || s.bundles()[2].Epoch <= moving.Epoch {
		t.Error("the move did not raise both epochs")
	}
}

func TestSplitsCoverEveryHashOnceAndStopAtTheLimit(t *testing.T) {
	s := newBundleState(t)
	for i := 0; len(s.bundles()) < metadata.MaxBundles; i++ {
		s.do(metadata.SplitBundle{Namespace: metadata.DefaultNamespace, At: metadata.Hash(fmt.Sprint(i))})
	}
	s.do(metadata.SplitBundle{Namespace: metadata.DefaultNamespace, At: s.bundles()[7].Lower}) // a repeat
	err := s.Apply(metadata.SplitBundle{Namespace: metadata.DefaultNamespace, At: 1})
	if !metadata.Rejected(err, metadata.Conflict) {
		t.Errorf("a split past the limit gave %v", err)
	}
	hashes := []uint32{math.MaxUint32}
	for _, b := range s.bundles() {
		hashes = append(hashes, b.Lower, b.Upper-1)
	}
	for _, hash := range hashes {
		holders := slices.DeleteFunc(slices.Clone(s.bundles()),
			func(b metadata.Bundle) bool { return !b.Contains(hash) })
		if len(holders) != 1 || holders[0] != s.Namespace(metadata.DefaultNamespace).BundleAt(hash) {
			t.Errorf("%#x lies in %v", hash, holders)
		}
	}
}

func TestOnlyAnAssignmentSendsWatchersThroughTheirTopics(t *testing.T) {
	s := newBundleState(t)
	before := s.Revisions()
	s.do(metadata.SplitBundle{Namespace: metadata.DefaultNamespace, At: 100})
	s.do(metadata.CreateNamespace{Name: "public/new"})
	if got := s.Revisions(); got != before {
		t.Errorf("a split and a new namespace took the revisions from %+v to %+v", before, got)
	}
	s.assign(s.bundles()[0], "a")
	if s.Revisions().Bundles == before.Bundles {
		t.Error("an assignment left the revision alone")
	}
}
