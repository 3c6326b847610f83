package dispatcher

import (
	"runtime"
	"slices"
	"sort"
	"testing"
	"time"

	"github.com/weir/weir/cursor"
)

var epoch = time.Unix(1_700_000_000, 0)

// fixture is a dispatcher with a log and a clock.
type fixture struct {
	*Dispatcher
	t   testing.TB
	log []Entry
	end int64
	now time.Time
	got map[ConsumerID][]int64 // first sequences of the entries delivered, or for Pull each sequence
}

func newFixture(t testing.TB, config Config) *fixture {
	if config.Cursor == nil {
		config.Cursor = cursor.New(0)
	}
	return &fixture{Dispatcher: New(config), t: t, end: config.Cursor.Floor(), now: epoch}
}

// publish appends n entries like e.
func (r *fixture) publish(n int, e Entry) {
	e.Count = max(e.Count, 1)
	for range n {
		e.First = r.end
		r.log = append(r.log, e)
		r.end = e.end()
	}
}

func (r *fixture) attach(id ConsumerID, permits int, options ConsumerOptions) {
	r.t.Helper()
	if err := r.Add(id, options); err != nil {
		r.t.Fatal(err)
	}
	r.Flow(id, permits)
}

func (r *fixture) fetch(read Read) []Entry {
	i := sort.Search(len(r.log), func(i int) bool { return r.log[i].end() > read.From })
	return r.log[i:min(i+read.MaxEntries, len(r.log))]
}

// run reads and dispatches until there is nothing to do, and returns the number of reads.
func (r *fixture) run() (reads int) {
	r.t.Helper()
	r.got = map[ConsumerID][]int64{}
	for ; ; reads++ {
		read, ok := r.NextRead(r.now, r.end)
		if !ok {
			return reads
		}
		if reads > 4*int(r.end-r.log[0].First) {
			r.t.Fatalf("the loop spins on %+v", read)
		}
		entries := r.fetch(read)
		for _, d := range r.Dispatch(read, entries, r.now) {
			if r.Type() != Pull {
				r.got[d.Consumer] = append(r.got[d.Consumer], entries[d.Index].First)
				continue
			}
			for i := range int64(d.Messages) {
				r.got[d.Consumer] = append(r.got[d.Consumer], d.First+i)
			}
		}
	}
}

// expect runs, and checks what consumers 1, 2 and so on were sent.
func (r *fixture) expect(want ...[]int64) {
	r.t.Helper()
	r.run()
	for id := range ConsumerID(max(len(want), 9)) {
		var expected []int64
		if int(id) < len(want) {
			expected = want[id]
		}
		if !slices.Equal(r.got[id+1], expected) {
			r.t.Fatalf("consumer %d got %v, want %v", id+1, r.got[id+1], expected)
		}
	}
}

func (r *fixture) expectStall(want Stall) {
	r.t.Helper()
	equal(r.t, "stall", r.Stall(r.end), want)
}

// consumer describes a consumer, or is zero if it has left, as a pull does once it is filled.
func (r *fixture) consumer(id ConsumerID) ConsumerStats {
	if r.byID[id] == nil {
		return ConsumerStats{}
	}
	return r.consumerStats(r.byID[id])
}

// waiting counts the entries, or for Pull the messages, that are in line to be read again.
func (r *fixture) waiting() (count int) {
	for _, c := range r.consumers {
		count += c.queue.len()
	}
	switch s := r.strategy.(type) {
	case *puller:
		count += s.queue.len()
	case *shared:
		count += s.queue.len()
		if s.keys != nil {
			for _, list := range s.keys.blocked {
				count += len(list)
			}
		}
	}
	return count
}

func (s *seqSet) len() (n int) {
	for _, p := range s.pages {
		n += int(p.bits.GetCardinality())
	}
	return n
}

func seqs(s ...int64) []int64 { return s }

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

// heapGrowth returns how much more memory is live after f than before.
func heapGrowth(f func()) int64 {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	f()
	runtime.GC()
	runtime.ReadMemStats(&after)
	return int64(after.HeapAlloc) - int64(before.HeapAlloc)
}
