package history

import "testing"

func TestCheckBackupsFindsEachKindOfFault(t *testing.T) {
	a, b, id := Message{"a", 0}, Message{"b", 0}, ID{Entry: 7}
	h := &History{
		Publishes: []Publish{
			{Topic: "t", Message: a, Sent: 1, Answered: 2, Outcome: Acknowledged, ID: &id},
			{Topic: "t", Message: b, Sent: 3, Answered: 4, Outcome: Acknowledged},
			{Topic: "in", Message: Message{"in", 5}, Sent: 0, Answered: 0, Outcome: Acknowledged},
		},
		Deliveries: []Delivery{{Message: a, ID: id}},
		Pipelines:  []Pipeline{{Topic: "in", Attempts: []Attempt{{Input: 5, Outcome: Acknowledged}}}},
	}
	pipeline := func(left []int, outputs ...[]int) []Pipeline {
		return []Pipeline{{Topic: "in", Left: left, Outputs: outputs}}
	}
	for name, c := range map[string]struct {
		Restored
		violations int
	}{
		"an early backup":       {Restored{Began: 1, Pipelines: pipeline([]int{5}, nil, nil)}, 0},
		"a late backup":         {Restored{Began: 3, Deliveries: []Delivery{{Message: a, ID: id}}}, 0},
		"a loss":                {Restored{Began: 3}, 1},
		"another id":            {Restored{Began: 3, Deliveries: []Delivery{{Message: a}}}, 1},
		"a hole":                {Restored{Began: 1, Deliveries: []Delivery{{Message: b}}}, 1},
		"a phantom":             {Restored{Began: 1, Deliveries: []Delivery{{Message: Message{"c", 0}}}}, 1},
		"a whole transaction":   {Restored{Began: 1, Pipelines: pipeline(nil, []int{0}, []int{0})}, 0},
		"half a transaction":    {Restored{Began: 1, Pipelines: pipeline(nil, []int{0}, nil)}, 1},
		"an ack without output": {Restored{Began: 1, Pipelines: pipeline(nil, nil, nil)}, 1},
	} {
		c.Topics = []string{"t"}
		if r := CheckBackups(h, []Restored{c.Restored}); r.Violations != c.violations {
			t.Errorf("%s gives the violations %q, want %d", name, r.Examples, c.violations)
		}
	}
}

func TestCheckBackupsAllowsAReceiptForAChunkThatWasSentAgain(t *testing.T) {
	m, again := Message{"a", 0}, ID{Entry: 9}
	whole := []Delivery{{Message: m, ID: ID{Entry: 7}}}
	h := &History{
		Publishes:  []Publish{{Topic: "t", Message: m, Sent: 1, Answered: 2, Outcome: Acknowledged, ID: &again}},
		Deliveries: whole,
	}
	if r := CheckBackups(h, []Restored{{Began: 3, Topics: []string{"t"}, Deliveries: whole}}); r.Violations != 0 {
		t.Errorf("a restore that delivers what its cluster did gives the violations %q", r.Examples)
	}
	if r := CheckBackups(h, []Restored{{Began: 3, Topics: []string{"t"}}}); r.Violations != 1 {
		t.Errorf("a restore without the message gives the violations %q, want 1", r.Examples)
	}
}
