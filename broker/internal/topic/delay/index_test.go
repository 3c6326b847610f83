package delay

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/weir/weir/broker/internal/budget"
)

func newPool(limit int64) pool { return pool{budget.NewShare(limit), new(atomic.Int64)} }

// indexModel is an index beside a plain list of what it should hold.
type indexModel struct {
	*index
	t    *testing.T
	rng  *rand.Rand
	log  []timedEntry
	held map[int64]timedEntry
	now  int64
	// early counts the entries that were released before their time.
	early int
}

func (m *indexModel) comeDue(first int64, count, entries int) {
	for range entries {
		e, ok := m.held[first]
		if !ok || e.count != count {
			m.t.Fatalf("released %d messages at %d, where %+v is held", count, first, e)
		}
		if e.at > m.now {
			m.early++
		}
		delete(m.held, first)
		first += int64(count)
	}
}

func (m *indexModel) holdAgain(e timedEntry) {
	if e.at > m.now {
		m.held[e.first] = e
		m.hold(e.first, e.count, e.at)
	}
}

func (m *indexModel) publish() {
	e := timedEntry{first: regionSpan - 50, count: 1, at: m.now + 1 + m.rng.Int64N(1<<m.rng.IntN(9))}
	if len(m.log) > 0 {
		last := m.log[len(m.log)-1]
		e.first = last.first + int64(last.count)
	}
	switch op := m.rng.IntN(100); {
	case op < 2:
		e.first += regionSpan - e.first%regionSpan - m.rng.Int64N(min(5, regionSpan-e.first%regionSpan))
	case op < 4:
		e.count = 1 + m.rng.IntN(3*regionSpan)
	case op < 6:
		e.at = math.MaxInt64
	case op < 15:
		e.first += m.rng.Int64N(5)
	case op < 30:
		e.count = 2 + m.rng.IntN(2)
	}
	m.log = append(m.log, e)
	m.holdAgain(e)
}

// refillSome reads a region, and may miss some entries.
func (m *indexModel) refillSome(misses bool) {
	if len(m.regions) == 0 {
		return
	}
	base := m.regions[m.rng.IntN(len(m.regions))].base
	var found timers
	for _, e := range m.log {
		if base <= e.first && e.first < base+regionSpan && (!misses || m.rng.IntN(10) > 0) {
			found = append(found, newTimer(e.at, uint32(e.first-base)))
		}
	}
	m.refill(base, found)
}

func (m *indexModel) check() {
	from := m.log[m.rng.IntN(len(m.log))].first
	to := from + m.rng.Int64N(1<<m.rng.IntN(20))
	count, next, size := 0, int64(never), int64(0)
	for _, e := range m.held {
		if e.at <= m.now || e.at < m.due {
			m.t.Fatalf("%+v is held at %d, and the index is due at %d", e, m.now, m.due)
		}
		if e.first >= from {
			next = min(next, e.first)
			if e.first < to {
				count++
			}
		}
	}
	if got := m.countHeld(from, to); got != count {
		m.t.Fatalf("[%d, %d) holds %d entries, want %d", from, to, got, count)
	}
	start, end, ok := m.nextHeld(from)
	if ok != (next != never) || ok && (start != next || end <= start) {
		m.t.Fatalf("the run after %d is [%d, %d), want one at %d", from, start, end, next)
	}
	for ; start < end; start += int64(m.held[start].count) {
		if m.held[start].count == 0 || start+int64(m.held[start].count) > end {
			m.t.Fatalf("the run that ends at %d doesn't have an entry at %d", end, start)
		}
	}
	for _, r := range m.regions {
		size += r.size()
	}
	if used := m.pool.share.Used(); used != size {
		m.t.Fatalf("%d bytes are counted, and %d used", used, size)
	}
}

func TestIndexMatchesModel(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := &indexModel{t: t, rng: rand.New(rand.NewPCG(seed, 0)), held: map[int64]timedEntry{}, now: 1000}
			limit := []int64{0, 8 << 10, 1 << 30}[seed%3]
			roomy := limit == 1<<30
			m.index = &index{pool: newPool(limit), release: m.comeDue}
			m.publish()
			for range 600 {
				switch op := m.rng.IntN(100); {
				case op < 65:
					m.publish()
				case op < 80:
					m.holdAgain(m.log[m.rng.IntN(len(m.log))])
				case op < 93:
					m.now += m.rng.Int64N(12) - 2
					before := m.early
					if early := m.advance(m.now); !early && m.early > before {
						t.Fatal("an early release is not reported")
					}
				case op < 97:
					m.refillSome(!roomy)
				case roomy:
				case op < 99:
					m.limitTimers(minTimers)
				default:
					m.releaseBelow(m.log[m.rng.IntN(len(m.log))].first)
				}
				m.check()
			}
			if roomy && m.early > 0 {
				t.Errorf("%d entries were released early, with memory to spare", m.early)
			}
			m.releaseBelow(never)
			if len(m.held) > 0 || m.pool.share.Used() != 0 || m.pool.regions.Load() != 0 {
				t.Errorf("%d entries and %d bytes are left", len(m.held), m.pool.share.Used())
			}
		})
	}
}

func TestRunEnd(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	for range 300 {
		from := uint32(rng.IntN(3)<<16 + 100 - rng.IntN(2)*rng.IntN(100))
		to := from + uint32(rng.IntN(1<<rng.IntN(18)))
		b := roaring.BitmapOf(to + 1)
		b.AddRange(uint64(from), uint64(to))
		if end := runEnd(b, from); end != to {
			t.Fatalf("[%d, %d) ends at %d", from, to, end)
		}
	}
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// The timers of these entries would take 2.5 times the share.
func TestManyTopicsStayWithinTheShare(t *testing.T) {
	const limit, topics, entries, day = 1 << 20, 16, 20_000, 86_400_000
	rng, pool, before := rand.New(rand.NewPCG(1, 0)), newPool(limit), liveHeap()
	indexes := make([]*index, topics)
	for i := range indexes {
		indexes[i] = &index{pool: pool}
		for first := range int64(entries) {
			indexes[i].hold(first, 1, 1+rng.Int64N(day))
		}
	}
	const bitmaps = topics * (regionBytes + 9<<10)
	if live, used := liveHeap()-before, pool.share.Used(); used > limit+bitmaps || live > used*11/10 {
		t.Errorf("%d bytes are live and %d counted, in a share of %d", live, used, limit)
	}
	for _, x := range indexes { // as their ticks do
		x.limitTimers(pool.quota())
	}
	if slices.ContainsFunc(indexes, func(x *index) bool { return x.countHeld(0, never) != entries }) {
		t.Error("an index has dropped entries")
	}
	if used := pool.share.Used(); used > pool.softLimit()+bitmaps {
		t.Errorf("%d bytes are counted after a tick", used)
	}
}
