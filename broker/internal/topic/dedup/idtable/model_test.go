package idtable

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/weir/weir/broker/internal/message"
)

type key struct{ name, role string }

// sent is a frame with the ids that it really holds, which the table can't see in a closed batch.
type sent struct {
	key
	frame  Frame
	ids    []int64
	closed bool
}

func single(id int64, payload string) *Frame {
	return &Frame{ID: id, HighestID: id, Count: 1, Payload: []byte(payload)}
}

// batchOf returns a batch as the Go client makes it, whose members are text and their ids.
func batchOf(text string, published int64, ids ...int64) *Frame {
	f := &Frame{ID: ids[0], HighestID: ids[0], Count: len(ids), PublishTime: published}
	f.Payload = fmt.Append(nil, text, ids)
	for _, id := range ids {
		f.Members = append(f.Members, message.Member{SequenceID: id, Payload: fmt.Append(nil, text, id)})
	}
	return f
}

// publish does what a topic does, and returns the frame that it appends, if any.
func publish(t *Table, p *Producer, f *Frame, sequence int64) *Frame {
	switch p.Check(f) {
	case Duplicate:
		return nil
	case Overlap:
		cut := *f
		cut.Members = nil
		for _, i := range p.NewMembers(f) {
			cut.Members = append(cut.Members, f.Members[i])
		}
		cut.ID, cut.HighestID, cut.Count = cut.Members[0].SequenceID, cut.Members[0].SequenceID, len(cut.Members)
		cut.Payload = fmt.Append(nil, cut.Members)
		f = &cut
	case New:
	}
	t.Add(p, f, sequence)
	return f
}

// world drives a table beside a plain model: a map of the ids that each producer has in the log.
type world struct {
	*testing.T
	rng          *rand.Rand
	limits       Limits
	version      int
	table        *Table
	fromVersion1 bool

	stored  map[key]map[int64]int
	next    map[key]int64
	history []sent
	log     []sent
	losses  [LossKinds]int

	snapshot []byte
}

func (w *world) adopt(t *Table) {
	w.table, t.OnLoss = t, func(kind LossKind, _ string, count int) { w.losses[kind] += count }
}

// draw returns a resend, or a new frame of new ids, late ids and ids that were sent before.
func (w *world) draw() sent {
	if len(w.history) > 0 && w.rng.IntN(4) == 0 {
		return w.history[len(w.history)-1-w.rng.IntN(min(len(w.history), 20))]
	}
	s := sent{key: key{fmt.Sprint("p", w.rng.IntN(3)), []string{"", "a", "b"}[w.rng.IntN(3)]}}
	if w.fromVersion1 && s.name == "p0" {
		s.role = "" // Version 1 can't tell a role's frames from those sent without authentication.
	} else if w.fromVersion1 && s.role == "" {
		s.role = "a"
	}
	s.closed = w.rng.IntN(8) == 0
	count := 1 + w.rng.IntN(2)*w.rng.IntN(6)
	if s.closed {
		count += 2
	}
	for range count {
		w.next[s.key] += int64(w.rng.IntN(4))
		id := max(w.next[s.key]-int64(w.rng.IntN(2)*w.rng.IntN(10)), 0)
		if s.closed { // Its ids are its own, since nothing can find them out.
			id = 1<<40 + int64(len(w.history)*10+len(s.ids))
		}
		s.ids = append(s.ids, id)
	}
	s.frame = *batchOf(s.role, int64(len(w.history)), s.ids...)
	switch {
	case s.closed:
		s.frame.Members = nil
	case count == 1 && w.rng.IntN(2) == 0:
		s.frame.Payload, s.frame.Members = s.frame.Members[0].Payload, nil
	}
	w.history = append(w.history, s)
	return s
}

// step publishes a frame. Unless exact is set, the table may have forgotten some ids.
func (w *world) step(exact bool) {
	s := w.draw()
	p, _ := w.table.Attach(s.name, s.role, true)
	defer w.table.Detach(p)
	if w.stored[s.key] == nil {
		w.stored[s.key] = map[int64]int{}
	}
	stored, floor := w.stored[s.key], p.ids.floor
	if last := p.Last(); p.Check(single(last+1, fmt.Sprint(s.role, last+1))) != New {
		w.Fatalf("%v is told to go on from %d, and the next id counts as stored", s.key, last)
	}
	if f := publish(w.table, p, &s.frame, int64(len(w.log))); f != nil {
		ids := s.ids
		if f.Members != nil {
			ids = nil
			for _, m := range f.Members {
				ids = append(ids, m.SequenceID)
			}
		}
		for _, id := range ids {
			stored[id]++
		}
		w.log = append(w.log, sent{key: s.key, frame: *f})
	}
	for _, id := range s.ids {
		if stored[id] == 0 && (id >= floor || w.losses[RaisedFloor] == 0) || exact && stored[id] != 1 {
			w.Fatalf("after %v sent %v, id %d is stored %d times; the floor was %d",
				s.key, s.ids, id, stored[id], floor)
		}
	}
}

// reload makes the table again from its last snapshot and the log, and may take a snapshot first.
func (w *world) reload() {
	end, decode := int64(len(w.log)), Decode
	if w.version == 1 {
		w.snapshot, decode = w.table.EncodeV1(0), DecodeV1
	} else if w.snapshot == nil || w.rng.IntN(2) == 0 {
		w.snapshot = w.table.Encode(end)
	}
	t, through, err := decode(w.snapshot, w.limits)
	if err != nil {
		w.Fatal(err)
	}
	if w.version == 2 && !bytes.Equal(t.Encode(through), w.snapshot) {
		w.Fatal("a snapshot changed by being decoded")
	}
	w.adopt(t)
	for sequence := through; sequence < end; sequence++ {
		if s := w.log[sequence]; w.version == 1 {
			t.ReplayV1(s.name, &s.frame, sequence)
		} else {
			t.Add(t.Claim(s.name, s.role), &s.frame, sequence)
		}
	}
	if w.version == 1 {
		t.EndReplayV1()
	}
}

func (w *world) checkBounds() {
	items := 0
	for _, n := range w.table.names {
		items += n.items()
		for _, p := range n.roles {
			if overflows(p.ids.len(), w.limits.Runs) || overflows(len(p.batches), w.limits.Marks) {
				w.Fatalf("a producer has %d runs and %d batches", len(p.ids.runs), len(p.batches))
			}
			for i := 1; i < len(p.ids.runs); i++ {
				if p.ids.runs[i].first-p.ids.runs[i-1].last < 2 {
					w.Fatalf("the runs are %v", p.ids.runs)
				}
			}
		}
	}
	if items != w.table.items || overflows(items, w.limits.Items) {
		w.Fatalf("the table has %d items and counts %d", items, w.table.items)
	}
}

func runWorld(t *testing.T, seed uint64, limits Limits, version int) *world {
	w := &world{
		T: t, rng: rand.New(rand.NewPCG(seed, 0)), limits: limits, version: version, fromVersion1: version == 1,
		stored: map[key]map[int64]int{}, next: map[key]int64{},
	}
	defer func() {
		if t.Failed() {
			t.Logf("seed %d, from version %d", seed, version)
		}
	}()
	w.adopt(NewTable(limits))
	for i := range 600 {
		if i == 400 {
			w.version, w.snapshot = 2, nil
		}
		w.step(limits.Runs == DefaultLimits.Runs)
		w.checkBounds()
		if w.rng.IntN(50) == 0 {
			w.reload()
		}
	}
	return w
}

func TestEachIDIsStoredExactlyOnce(t *testing.T) {
	for seed := range uint64(60) {
		limits := DefaultLimits
		limits.Depth = int(seed / 2 % 8) // so that late ids start new lists
		runWorld(t, seed, limits, 1+int(seed%2))
	}
}

func TestTightLimitsDropNothingAboveTheFloor(t *testing.T) {
	var losses [LossKinds]int
	for seed := range uint64(60) {
		limits := Limits{Runs: 12, Depth: 2 + 10*int(seed/2%2), Marks: 4, Items: 40 + 100*int(seed%3), Producers: 100}
		w := runWorld(t, seed, limits, 1+int(seed%2))
		for kind, count := range w.losses {
			losses[kind] += count
		}
	}
	if losses[RaisedFloor] == 0 || losses[ForgotIDs] == 0 || losses[ForgotBatches] == 0 {
		t.Errorf("the runs didn't reach every limit: %v", losses)
	}
}
