package msgid

import (
	"encoding/hex"
	"math"
	"math/rand/v2"
	"runtime"
	"strconv"
	"testing"
	"time"
)

// The hash is stored, so a change would make every stored id unknown.
func TestHashIsTheStartOfSHA256(t *testing.T) {
	if h := HashOf("abc"); hex.EncodeToString(h[:]) != "ba7816bf8f01cfea4141" {
		t.Errorf("the hash is %x", h)
	}
}

func TestTableAgreesWithAMap(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		start := int64(seed%2) * (math.MaxUint32 - 3000) // Buckets have only the low bits of a position.
		ids := table{base: start, first: start, end: start}
		type record struct {
			position, sequence int64
			at                 time.Duration
		}
		model := map[Hash]record{}
		var sequence, below int64
		var now, before time.Duration
		for range 20_000 {
			h := HashOf(strconv.Itoa(random.IntN(5000)))
			want, known := model[h]
			known = known && want.position >= below && want.at >= before
			if got, found := ids.find(h); found != known || found && got != want.sequence {
				t.Fatalf("seed %d: found %d, %v, want %v, %v", seed, got, found, want, known)
			}
			sequence += 1 + int64(random.IntN(10)/9)
			now += time.Duration(random.IntN(20) / 19)
			if !known {
				model[h] = record{ids.end, sequence, now}
				ids.add(h, sequence, moment{uptime: now}, 1)
			}
			switch random.IntN(1500) {
			case 0:
				below = ids.first + random.Int64N(ids.len()+1)
				ids.forgetBelow(below)
			case 1:
				before = max(before, now-time.Duration(random.IntN(100)))
				ids.expire(before)
			case 2:
				from := sequence - random.Int64N(1000)
				ids.erase(from, from+100)
				for h, r := range model {
					if from <= r.sequence && r.sequence < from+100 {
						delete(model, h)
					}
				}
			}
		}
	}
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// Half of 128 MiB must hold 4.4 million ids.
func TestAnIDTakesWhatIsCountedAndAtMost15Bytes(t *testing.T) {
	const count, most = 270_000, (64 << 20) / 4.4e6 // This count comes just after the buckets have doubled.
	before := liveHeap()
	var ids table
	for i := range int64(count) {
		ids.add(HashOf(strconv.FormatInt(i, 10)), i, moment{uptime: time.Duration(i / 1000)}, 1)
	}
	live, counted := float64(liveHeap()-before), float64(ids.bytes())
	if math.Abs(live-counted) > counted/50 || counted/count > most {
		t.Errorf("an id takes %.2f bytes and counts as %.2f", live/count, counted/count)
	}
	ids.forgetBelow(count - 100)
	if live := liveHeap() - before; live > 64<<10 || ids.bytes() > 8<<10 {
		t.Errorf("100 ids keep %d bytes, and count as %d", live, ids.bytes())
	}
}

func FuzzRecord(f *testing.F) {
	var ids table
	ids.add(HashOf("a"), 7, moment{stamp: 1e18}, 1)
	f.Add(append(ids.appendRuns([]byte{16, 2}, 0, 1), ids.appendHashes(nil, 0, 1)[0]...))
	f.Fuzz(func(t *testing.T, record []byte) {
		var ids table
		if _, err := ids.decode(record); err != nil {
			return
		}
		for position := ids.first; position < ids.end; position++ {
			hash, _ := ids.slot(position)
			if sequence, found := ids.find(*hash); found == (*hash == Hash{}) || sequence < 0 {
				t.Errorf("id %d of the record has sequence %d, %v", position, sequence, found)
			}
		}
	})
}
