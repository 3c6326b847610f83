package cursor

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// model is a cursor over [base, base+len(acked)), one flag a message.
type model struct {
	base  int64
	acked []bool
}

func (m *model) set(from, to int64, acked bool) {
	for seq := from; seq < to; seq++ {
		m.acked[seq-m.base] = acked
	}
}

func (m *model) check(t *testing.T, c *Cursor, rng *rand.Rand) {
	t.Helper()
	size := len(m.acked)
	next := func(i int) int64 {
		if n := slices.Index(m.acked[i:], false); n >= 0 {
			return m.base + int64(i+n)
		}
		return m.base + int64(size)
	}
	if got, want := c.Floor(), next(0); got != want {
		t.Fatalf("floor is %d, want %d", got, want)
	}
	for range 4 {
		i := rng.IntN(size)
		j := i + rng.IntN(min(size-i, 1<<rng.IntN(18))+1)
		from, to := m.base+int64(i), m.base+int64(j)
		var unacked int64
		for _, acked := range m.acked[i:j] {
			if !acked {
				unacked++
			}
		}
		if c.Acked(from) != m.acked[i] || c.NextUnacked(from) != next(i) || c.Unacked(from, to) != unacked {
			t.Fatalf("at [%d, %d): acked %t, next %d, unacked %d; want %t, %d, %d", from, to,
				c.Acked(from), c.NextUnacked(from), c.Unacked(from, to), m.acked[i], next(i), unacked)
		}
	}
}

func mustApply(t *testing.T, c *Cursor, data []byte) {
	t.Helper()
	if err := c.Apply(data); err != nil {
		t.Fatal(err)
	}
}

func TestMatchesModelAndReplays(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			size := []int64{100, 3000, 3000, 3000, 140_000}[seed%5]
			base := []int64{0, 1<<32 - size/2, 1 << 50}[seed%3]
			m := &model{base: base, acked: make([]bool, size)}
			c, replica := New(base), New(0)
			mustApply(t, replica, c.Snapshot())
			for range 200 {
				from := base + rng.Int64N(size)
				if rng.IntN(4) == 0 {
					from = max(base, c.Floor()-1)
				}
				to := min(from+1+rng.Int64N(1+size>>(3+rng.IntN(16))), base+size)
				switch op := rng.IntN(100); {
				case op < 80:
					c.Ack(from, to)
					m.set(from, to, true)
				case op < 82:
					c.AckBelow(from)
					m.set(base, from, true)
				case op < 85:
					c.Reset(from)
					m.set(base, from, true)
					m.set(from, base+size, false)
				case op < 88:
					mustApply(t, replica, c.Snapshot())
					m.check(t, replica, rng)
				default:
					changed, delta := c.Changed(), c.TakeDelta()
					if changed != (delta != nil) {
						t.Fatalf("Changed is %t, and the delta has %d bytes", changed, len(delta))
					}
					if changed {
						mustApply(t, replica, delta)
					}
					m.check(t, replica, rng)
				}
				m.check(t, c, rng)
			}
		})
	}
}

func TestMillionHolesSurviveASnapshot(t *testing.T) {
	const holes = 1_000_000
	c := New(0)
	for i := range int64(holes) {
		c.Ack(2*i+1, 2*i+2)
	}
	snapshot := c.Snapshot()
	if len(snapshot) > holes/3 {
		t.Errorf("the snapshot takes %d bytes", len(snapshot))
	}
	loaded := New(0)
	mustApply(t, loaded, snapshot)
	if got := loaded.Unacked(0, 2*holes); got != holes {
		t.Errorf("%d holes were loaded, want %d", got, holes)
	}
}

func TestDeltaHoldsOnlyWhatChanged(t *testing.T) {
	c := New(0)
	for seq := int64(1); seq < 10_000; seq += 2 {
		c.Ack(seq, seq+1)
	}
	c.TakeDelta()
	c.Ack(1, 2)
	c.AckBelow(0)
	if delta := c.TakeDelta(); delta != nil {
		t.Errorf("repeated acks made a delta of %d bytes", len(delta))
	}
	c.Ack(500, 501)
	if delta := c.TakeDelta(); len(delta) == 0 || len(delta) > 64 {
		t.Errorf("one ack made a delta of %d bytes", len(delta))
	}
}

func TestInOrderAcksDoNotAllocate(t *testing.T) {
	c := New(0)
	// The count is the whole process's. Its average over several runs is rounded down, which drops the runtime's own.
	allocs := testing.AllocsPerRun(10, func() {
		for range 200_000 {
			c.Ack(c.Floor(), c.Floor()+1)
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func TestCursorThatIsNeverStoredStaysSmall(t *testing.T) {
	c := New(0)
	for seq := int64(0); seq < 1_000_000; seq += 2 {
		c.Ack(seq+1, seq+2)
		c.Ack(seq, seq+1)
	}
	if size := c.acked.GetSizeInBytes() + c.recent.GetSizeInBytes(); size > 40<<10 {
		t.Errorf("bitmaps below the floor take %d bytes", size)
	}
}

func sample() []byte {
	c := New(7)
	c.Ack(9, 10)
	c.Ack(70_000, 90_000)
	c.Ack(1<<33, 1<<33+2)
	return c.Snapshot()
}

func TestStoredFormatStillLoads(t *testing.T) {
	c := New(0)
	mustApply(t, c, []byte("\x01\x01\x07"+"\x01\x00\x00\x00\x00\x00\x00\x00"+"\x00\x00\x00\x00"+
		"\x3a\x30\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x10\x00\x00\x00\x09\x00"))
	mustApply(t, c, []byte("\x01\x02\x08"))
	if c.Floor() != 8 || !c.Acked(9) || c.Unacked(0, 20) != 11 {
		t.Errorf("floor %d, %d unacked", c.Floor(), c.Unacked(0, 20))
	}
}

func TestBadRecordsNameTheirCause(t *testing.T) {
	good := sample()
	for cause, data := range map[string][]byte{
		"cut short":        good[:2],
		"format version 2": append([]byte{2}, good[1:]...),
		"unknown kind":     {1, 9, 0},
		"invalid floor":    {1, 1, 0xff},
		"invalid bitmap":   good[:len(good)-1],
		"1 bytes follow":   append(slices.Clone(good), 0),
	} {
		if err := New(0).Apply(data); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error with %q", err, cause)
		}
	}
}

func FuzzApply(f *testing.F) {
	f.Add(sample())
	f.Add(New(math.MaxInt64).Snapshot())
	f.Add(append([]byte{1, kindDelta}, sample()[2:]...))
	f.Add([]byte("\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00"))
	f.Add([]byte("\x01\x01\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x3a\x30\x00\x00\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		c := New(3)
		c.Ack(5, 8)
		before := c.Snapshot()
		if err := c.Apply(data); err != nil {
			if !bytes.Equal(c.Snapshot(), before) {
				t.Fatal("a refused record changed the cursor")
			}
			return
		}
		loaded := New(0)
		mustApply(t, loaded, c.Snapshot())
		if c.Acked(c.Floor()) || loaded.Floor() != c.Floor() ||
			loaded.Unacked(0, math.MaxInt64) != c.Unacked(0, math.MaxInt64) {
			t.Fatalf("floor %d came back as %d", c.Floor(), loaded.Floor())
		}
	})
}

func BenchmarkAck(b *testing.B) {
	for name, order := range map[string]int64{"in order": 0, "reversed in blocks": 1023} {
		b.Run(name, func(b *testing.B) {
			c := New(0)
			for i := int64(0); b.Loop(); i++ {
				c.Ack(i^order, i^order+1)
			}
		})
	}
}
