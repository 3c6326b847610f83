package metadata

import (
	"slices"
	"strings"
	"testing"
)

func TestAStreamsSettingsOfVersion2CountTowardTheLimit(t *testing.T) {
	long := strings.Repeat("x", 2000)
	source := StreamSource{Name: "origin", Transforms: []SubjectTransform{{long, long}}}
	for name, config := range map[string]StreamConfig{
		"sources":   {Sources: slices.Repeat([]StreamSource{source}, 256)},
		"mirror":    {Mirror: &source},
		"placement": {Placement: &StreamPlacement{Tags: []string{long}}},
		"transform": {Transform: &SubjectTransform{long, long}},
		"republish": {Republish: &StreamRepublish{Destination: long}},
	} {
		s := stateAfter(t, RaiseVersion{Version: 2})
		c := CreateStream{Topic: "persistent://" + DefaultNamespace + "/copy", Config: config}
		expected, countedBefore, takenBefore := s.growthBy(c).bytes, s.usage.bytes, len(snapshotText(t, s.snapshot()))
		noError(t, s.Apply(c))
		counted, taken := s.usage.bytes-countedBefore, int64(len(snapshotText(t, s.snapshot()))-takenBefore)
		if taken > counted || counted != expected {
			t.Errorf("%s: the stream takes %d bytes, counts as %d, and was expected to count as %d",
				name, taken, counted, expected)
		}
	}
}
