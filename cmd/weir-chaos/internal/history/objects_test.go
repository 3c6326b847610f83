package history

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestAGetMustFindTheLastAcknowledgedObject(t *testing.T) {
	type operations = []ObjectOperation
	put := func(version int) ObjectOperation { return ObjectOperation{Name: "o", Verb: Put, Version: version} }
	get := func(version int) ObjectOperation { return ObjectOperation{Name: "o", Verb: Get, Version: version} }
	failed := func(o ObjectOperation) ObjectOperation { o.Error = "timeout"; return o }
	remove, other := ObjectOperation{Name: "o", Verb: Delete}, ObjectOperation{Name: "other", Verb: Put, Version: 2}
	// Each case follows the put of version 1.
	for name, c := range map[string]struct {
		then  operations
		wrong string
	}{
		"read back":                     {operations{get(1), put(2), get(2), remove, get(0)}, ""},
		"lost":                          {operations{get(0)}, "found an absent object, and not version 1"},
		"garbled":                       {operations{get(Garbled)}, "found garbled bytes"},
		"a replacement is lost":         {operations{put(2), get(1)}, "found version 1, and not version 2"},
		"a deleted object returns":      {operations{remove, get(0), get(1)}, "and not an absent object"},
		"a failed get":                  {operations{failed(get(0)), get(1)}, ""},
		"lost after a failed get":       {operations{failed(get(0)), get(0)}, "found an absent object"},
		"a failed put lands late":       {operations{failed(put(2)), put(3), get(Garbled), get(2)}, ""},
		"another name's put fails":      {operations{failed(other), get(0)}, "found an absent object"},
		"a failed delete lands late":    {operations{failed(remove), get(1), get(0)}, ""},
		"a repeated delete is reverted": {operations{failed(remove), remove, get(1)}, "found version 1"},
	} {
		r := resultOf(&History{ObjectOperations: slices.Concat(operations{put(1)}, c.then)}, "objects")
		if (r.Violations > 0) != (c.wrong != "") || !strings.Contains(strings.Join(r.Examples, ""), c.wrong) {
			t.Errorf("%s: got %q, want a violation with %q", name, r.Examples, c.wrong)
		}
	}
}

func TestAnObjectThatStaysUnreadableFailsTheRun(t *testing.T) {
	h := &History{ObjectOperations: []ObjectOperation{{Name: "o", Verb: Get, Error: "timeout", To: 2 * time.Minute}}}
	if r := resultOf(h, "progress"); r.Violations != 1 {
		t.Errorf("without a fault: %+v", r)
	}
	h.Faults = []Fault{{To: 90 * time.Second}}
	if r := resultOf(h, "progress"); r.Violations != 0 {
		t.Errorf("during a fault: %+v", r)
	}
}
