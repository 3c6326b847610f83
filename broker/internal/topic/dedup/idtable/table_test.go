package idtable

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
)

func attached(t *Table, name string) *Producer {
	p, _ := t.Attach(name, "", true)
	return p
}

func expectVerdict(t *testing.T, what string, p *Producer, f *Frame, want Verdict) {
	t.Helper()
	if got := p.Check(f); got != want {
		t.Errorf("%s: the verdict is %d, want %d", what, got, want)
	}
}

func TestSparseIDsMayComeAWholeWindowLate(t *testing.T) {
	table, raised := NewTable(DefaultLimits), 0
	table.OnLoss = func(kind LossKind, name string, count int) {
		if kind != RaisedFloor || name != "p" {
			t.Errorf("loss %d of %q", kind, name)
		}
		raised += count
	}
	p, window := attached(table, "p"), int64(DefaultLimits.Runs-1)
	for i := range 3 * window {
		if publish(table, p, single(i*1000, ""), i) == nil ||
			i >= window && p.Check(single((i-window)*1000+1, "")) != New {
			t.Fatalf("message %d, or one that comes a window behind it, was dropped", i)
		}
	}
	if raised == 0 {
		t.Error("the floor never rose")
	}
	expectVerdict(t, "the first id, now below the floor", p, single(0, ""), Duplicate)
}

func TestIDsInNoOrderAreNeverDroppedAndTheLatestAreRemembered(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for name, id := range map[string]func(int64) int64{
		"random":  func(int64) int64 { return rng.Int64() },
		"falling": func(i int64) int64 { return 1<<40 - 2*i },
	} {
		table := NewTable(Limits{Runs: 100, Depth: 4, Marks: 100, Items: 1000, Producers: 1})
		p := attached(table, "p")
		var sent []*Frame
		for i := range int64(2000) {
			sent = append(sent, single(id(i), ""))
			if publish(table, p, sent[i], i) == nil {
				t.Fatalf("%s: message %d was dropped", name, i)
			}
			expectVerdict(t, name+": a recent id", p, sent[max(i-80, 0)], Duplicate)
		}
	}
}

func TestIDsPastTheHighestAreNeverDuplicates(t *testing.T) {
	table := NewTable(DefaultLimits)
	p := attached(table, "p")
	publish(table, p, batchOf("m", 0, math.MaxInt64, math.MaxInt64-1), 0)
	expectVerdict(t, "the highest id", p, single(math.MaxInt64, ""), Duplicate)
	wrapped := single(p.Last()+1, "")
	publish(table, p, wrapped, 2)
	expectVerdict(t, "the id after it", p, wrapped, New)
}

func TestClosedBatchHasKnownIDsOnlyIfItsBoundsLeaveNoGap(t *testing.T) {
	table := NewTable(DefaultLimits)
	p := attached(table, "p")
	closed := func(first, highest int64, count int, payload string) *Frame {
		return &Frame{ID: first, HighestID: highest, Count: count, Payload: []byte(strings.Repeat(payload, 10))}
	}
	publish(table, p, closed(0, 2, 3, "a"), 0)
	expectVerdict(t, "the same ids, encrypted anew", p, closed(0, 2, 3, "b"), Duplicate)
	expectVerdict(t, "an overlap, which can't be cut", p, closed(2, 3, 2, "c"), New)
	publish(table, p, closed(10, 14, 3, "d"), 3)
	expectVerdict(t, "the same bytes", p, closed(10, 14, 3, "d"), Duplicate)
	expectVerdict(t, "other bytes", p, closed(10, 14, 3, "e"), New)
	expectVerdict(t, "its first id", p, single(10, ""), Duplicate)
	expectVerdict(t, "an id that it may lack", p, single(11, ""), New)
	publish(table, p, closed(100, 100_099, 100_000, "f"), 6)
	expectVerdict(t, "a count that its bytes can't hold", p, single(101, ""), New)
	expectVerdict(t, "that batch again", p, closed(100, 100_099, 100_000, "f"), Duplicate)
}

// Every check of an id reads all of its checksums, with the topic's lock held.
func TestAnIDInDoubtHasFewChecksums(t *testing.T) {
	table := NewTable(DefaultLimits)
	p, f := attached(table, "p"), batchOf("m", 1, make([]int64, 1000)...)
	p.DoubtIDsAbove(-1)
	for i := range f.Members {
		f.Members[i].Payload = fmt.Append(nil, i)
	}
	if stored := publish(table, p, f, 0); stored.Count != 1000 || len(p.contents.messages) != maxUsesOfID {
		t.Errorf("%d messages are stored, with %d checksums", stored.Count, len(p.contents.messages))
	}
}

func TestOnlyNewGapsCountAsALoss(t *testing.T) {
	const none = math.MaxInt64
	table := NewTable(DefaultLimits)
	for _, step := range []struct {
		what string
		gaps []Gap
		want int64
	}{
		{"gaps that touch", []Gap{{0, 2}, {10, 20}, {20, 30}}, 0},
		{"the same, after a trim", []Gap{{10, 20}, {20, 30}}, none},
		{"one that grows upward", []Gap{{10, 20}, {20, 31}}, 30},
		{"one that grows downward, and another", []Gap{{9, 31}, {40, 41}}, 9},
		{"the same", []Gap{{9, 31}, {40, 41}}, none},
	} {
		if got := table.SetGaps(step.gaps); got != step.want {
			t.Errorf("%s: the loss starts at %d, want %d", step.what, got, step.want)
		}
		var err error
		if table, _, err = Decode(table.Encode(99), DefaultLimits); err != nil {
			t.Fatal(err)
		}
	}
}

func TestOnlyIdleProducersAreForgotten(t *testing.T) {
	table := NewTable(Limits{Runs: 10, Marks: 10, Items: 100, Producers: 4})
	oldest := attached(table, "oldest")
	publish(table, oldest, single(0, ""), 0)
	for i := range int64(6) {
		if _, forgot := table.LimitProducers(); forgot {
			t.Fatalf("forgot some of %d producers", i)
		}
		p := attached(table, fmt.Sprint(i))
		publish(table, p, single(0, ""), 1+i)
		table.Detach(p)
	}
	if below, forgot := table.LimitProducers(); below != 3 || !forgot {
		t.Errorf("forgot the frames below %d", below)
	}
	for name, want := range map[string]int64{"oldest": 0, "1": -1, "2": 0} {
		if got := attached(table, name).Last(); got != want {
			t.Errorf("producer %s goes on from %d, want %d", name, got, want)
		}
	}
}

// loadV1 loads a record that has one producer, with the frames below its through and those after it.
func loadV1(t *testing.T, id, reach int64, before, after []*Frame) *Table {
	t.Helper()
	record := fmt.Sprintf(`{"through":9,"producers":{"p":{"stored":{"id":%d,"reach":%d,"frame":7},"seen":1}}}`,
		id, reach)
	table, through, err := DecodeV1([]byte(record), DefaultLimits)
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range before {
		table.RebuildV1("p", f)
	}
	for _, f := range after {
		table.ReplayV1("p", f, through)
	}
	table.EndReplayV1()
	return table
}

func TestVersion1TrustsOnlyWhatItHasRead(t *testing.T) {
	p := attached(loadV1(t, 5, 5, []*Frame{single(7, "off"), single(2, "a")}, []*Frame{single(5, "b")}), "p")
	expectVerdict(t, "a replayed id", p, single(5, "other"), Duplicate)
	expectVerdict(t, "a lower id that is late", p, single(4, "c"), New)
	expectVerdict(t, "a resend from below through", p, single(2, "a"), Duplicate)
	expectVerdict(t, "the same id with other content", p, single(2, "other"), New)
	expectVerdict(t, "a message from before the record began", p, single(7, "off"), New)
}

// After a batch of the ids 0 to 2, the first release tells a new Go client to go on from 0.
func TestVersion1KeepsTheIDsThatTheReleaseGaveOutAgain(t *testing.T) {
	batch := batchOf("m", 1, 0, 1, 2)
	for name, table := range map[string]*Table{
		"replayed": loadV1(t, 0, 2, nil, []*Frame{batch}), "rebuilt": loadV1(t, 0, 2, []*Frame{batch}, nil),
	} {
		table, _, _ = Decode(table.Encode(99), DefaultLimits) // The doubt outlasts the upgrade.
		p, _ := table.Attach("p", "", false)
		expectVerdict(t, name+": the batch, resent", p, batch, Duplicate)
		reused := batchOf("m", 2, 1)
		expectVerdict(t, name+": a new message with its id and payload", p, reused, New)
		table.Add(p, reused, 99)
		expectVerdict(t, name+": that message, resent", p, reused, Duplicate)
		table.Detach(p)

		p = attached(table, "p")
		if p.Last() != 2 {
			t.Errorf("%s: a new client goes on from %d", name, p.Last())
		}
		expectVerdict(t, name+": a new client's resend", p, batchOf("m", 3, 2), Duplicate)
	}
}

// The first release drops what doesn't pass the figures in the record.
func TestVersion1RecordsNoHigherIDsThanTheReleaseWould(t *testing.T) {
	table := NewTable(DefaultLimits)
	batch := batchOf("m", 0, 10, 50, 90)
	batch.Checksum = 7
	publish(table, attached(table, "p"), batch, 4)
	attached(table, "silent")
	want := `{"through":3,"producers":{"p":{"stored":{"id":10,"reach":12,"frame":7},"seen":4}}}`
	if got := string(table.EncodeV1(3)); got != want {
		t.Errorf("the record is %s", got)
	}
}

func TestNewerRecordsAreRefused(t *testing.T) {
	_, _, err := DecodeV1([]byte(`{"through":1,"producers":{"p":{"role":"x"}}}`), DefaultLimits)
	if err == nil || !strings.Contains(err.Error(), `"role"`) {
		t.Errorf("a new field gave %v", err)
	}
	if _, _, err = Decode([]byte{3}, DefaultLimits); err == nil || !strings.Contains(err.Error(), "format 3") {
		t.Errorf("a new format gave %v", err)
	}
	if _, _, err = Decode(append(NewTable(DefaultLimits).Encode(0), 0), DefaultLimits); err == nil {
		t.Error("a byte past the end was ignored")
	}
}

func TestSingleMessagesNeedNoAllocation(t *testing.T) {
	table := NewTable(DefaultLimits)
	p, f := attached(table, "p"), single(0, "m")
	if allocations := testing.AllocsPerRun(1000, func() {
		f.ID, f.HighestID = f.ID+1, f.ID+1
		if p.Check(f) == New {
			table.Add(p, f, f.ID)
		}
	}); allocations != 0 || p.Last() != f.ID {
		t.Errorf("%v allocations for each of %d messages", allocations, p.Last())
	}
}

func FuzzDecode(f *testing.F) {
	table := NewTable(DefaultLimits)
	table.ReplayV1("p", batchOf("m", 1, 3, 5), 0)
	table.EndReplayV1()
	f.Add(table.Encode(2))
	f.Fuzz(func(t *testing.T, data []byte) {
		table, through, err := Decode(data, DefaultLimits)
		if err != nil {
			return
		}
		for text := range table.names {
			publish(table, table.Current(text), batchOf("m", 1, 4, 9), through)
		}
		if _, _, err := Decode(table.Encode(through), DefaultLimits); err != nil {
			t.Errorf("what was decoded and added to can't be loaded again: %v", err)
		}
	})
}

func TestSkippedSequencesDoNotCountTowardsTheExpiryOfContents(t *testing.T) {
	const afterGap = 1 << 28
	table, sent := NewTable(DefaultLimits), single(7, "stored at version 1")
	table.SetGaps([]Gap{{From: 1, To: afterGap}})
	table.ReplayV1("p", sent, 0)
	table.EndReplayV1()
	p, _ := table.Attach("p", "alice", false)
	table.ExpireContents(afterGap)
	expectVerdict(t, "right after the gap", p, sent, Duplicate)
	table.SetGaps(nil)
	table.ExpireContents(afterGap + 1)
	expectVerdict(t, "once the gap is trimmed", p, sent, Duplicate)
	table.ExpireContents(afterGap + 10_000_000)
	expectVerdict(t, "ten million messages later", p, sent, New)
}
