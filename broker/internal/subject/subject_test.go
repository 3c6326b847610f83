package subject

import (
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/metadata"
)

func TestValidity(t *testing.T) {
	for s, want := range map[string][2]bool{
		"a": {true, true}, "a.*.>": {true, true}, "a>.b": {true, true}, ">.a": {true, false},
		"": {}, ".a": {}, "a.": {}, "a..b": {}, "a b": {}, "a\r\nPING": {}, strings.Repeat("a", MaxLength+1): {},
		strings.Repeat("a.", maxTokens) + "a": {true, false},
	} {
		if got := [2]bool{Valid(s), ValidFilter(s)}; got != want {
			t.Errorf("%.50q as a subject and a filter: got %v, want %v", s, got, want)
		}
	}
}

// combinations returns all subjects of up to depth of the tokens.
func combinations(depth int, tokens ...string) []string {
	all := slices.Clone(tokens)
	if depth > 1 {
		for _, rest := range combinations(depth-1, tokens...) {
			for _, token := range tokens {
				all = append(all, token+"."+rest)
			}
		}
	}
	return all
}

func TestTreeMatchAndOverlapAgree(t *testing.T) {
	filters := slices.DeleteFunc(combinations(3, "a", "b", "*", ">"), func(f string) bool { return !ValidFilter(f) })
	var tree Tree[string]
	for _, filter := range filters {
		tree.Add(filter, filter)
	}
	overlapping := map[[2]string]bool{}
	for _, s := range combinations(4, "a", "b", "*") {
		want := slices.DeleteFunc(slices.Clone(filters), func(f string) bool { return !Match(f, []byte(s)) })
		got := tree.AppendMatches(nil, []byte(s))
		slices.Sort(got)
		if !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			t.Fatalf("%s: the tree finds %q, and Match %q", s, got, want)
		}
		for _, a := range want {
			for _, b := range want {
				overlapping[[2]string{a, b}] = true
			}
		}
	}
	for _, a := range filters {
		for _, b := range filters {
			if got := metadata.SubjectsOverlap(a, b); got != overlapping[[2]string{a, b}] {
				t.Errorf("%s overlaps %s: got %v", a, b, got)
			}
		}
		tree.Remove(a, a)
	}
	if len(tree.literals) > 0 || tree.one != nil || tree.all != nil {
		t.Errorf("an emptied tree keeps nodes: %+v", tree)
	}
}
