package msgid

import (
	"crypto/sha256"
	"hash/maphash"
	"math/bits"
	"slices"
	"sort"
	"time"
	"unsafe"
)

const (
	hashSize = 10
	// chunkIDs makes a chunk just fit an allocation of chunkBytes.
	chunkIDs   = 157
	chunkBytes = 2048
	// A table has between 1 and maxChain ids for each bucket.
	maxChain = 4
)

// Hash stands for an id of any length, and is zero for a message without one. It is stored, so it must never be
// computed in another way. Beside a million ids, a new one is taken for a duplicate once in 10^18 times.
type Hash [hashSize]byte

// HashOf returns the hash of an id.
func HashOf[S string | []byte](id S) Hash {
	if len(id) == 0 {
		return Hash{}
	}
	sum := sha256.Sum256([]byte(id))
	return Hash(sum[:hashSize])
}

// bucketSeed keeps a publisher from choosing ids that share a bucket.
var bucketSeed = maphash.MakeSeed()

// table is a queue of ids that can be searched, at about 14 bytes each. An id's position counts all that came before
// it. Each id links back to the previous one of its bucket. So forgetting the oldest needs no deletion: a search just
// stops where the queue starts.
type table struct {
	// The ids have the positions [first, end), and the first chunk starts at base.
	base, first, end int64
	chunks           []*chunk
	runs             []run
	// buckets have the low bits of the position of their newest id. One that is stale or unset at worst leads a
	// search through the ids of another bucket.
	buckets []uint32
}

type chunk struct {
	// A hash never changes in place, so a commit may refer to it without the lock.
	hashes [chunkIDs * hashSize]byte
	// links say how many positions back the bucket's previous id is, or 0.
	links [chunkIDs][3]byte
}

// run is the ids, from a position on, that have consecutive sequences and were stored at about the same time.
type run struct {
	position, sequence int64
	// moment is that of the latest.
	moment
}

// moment is when an id was stored.
type moment struct {
	// uptime is by the node's clock, so that a jump of the time of day doesn't move the window.
	uptime time.Duration
	// stamp is in Unix nanoseconds. The next owner gets its uptime from this.
	stamp int64
}

func (t *table) len() int64 { return t.end - t.first }

func (t *table) bytes() int64 {
	return int64(len(t.chunks)*chunkBytes + cap(t.chunks)*8 + len(t.buckets)*4 + cap(t.runs)*int(unsafe.Sizeof(run{})))
}

func (t *table) slot(position int64) (hash *Hash, link *[3]byte) {
	c, i := t.chunks[(position-t.base)/chunkIDs], (position-t.base)%chunkIDs
	return (*Hash)(c.hashes[i*hashSize:]), &c.links[i]
}

func (t *table) bucket(h *Hash) *uint32 {
	return &t.buckets[maphash.Bytes(bucketSeed, h[:])&uint64(len(t.buckets)-1)]
}

// find returns the sequence of the newest id with that hash.
func (t *table) find(h Hash) (sequence int64, found bool) {
	if t.len() == 0 || h == (Hash{}) {
		return 0, false
	}
	back := int64(uint32(t.end) - *t.bucket(&h))
	for position := t.end - back; back > 0 && position >= t.first; position -= back {
		hash, link := t.slot(position)
		if *hash == h {
			r := t.runs[t.runAt(position)]
			return r.sequence + position - r.position, true
		}
		back = int64(link[0]) | int64(link[1])<<8 | int64(link[2])<<16
	}
	return 0, false
}

func (t *table) runAt(position int64) int {
	return sort.Search(len(t.runs), func(i int) bool { return t.runs[i].position > position }) - 1
}

func (t *table) runEnd(i int) int64 {
	if i+1 < len(t.runs) {
		return t.runs[i+1].position
	}
	return t.end
}

// add appends an id. It may outlive its time by as much as resolution, which lets ids share a run.
func (t *table) add(h Hash, sequence int64, at moment, resolution time.Duration) {
	if n := len(t.runs); n > 0 && t.runs[n-1].continuesWith(t.end, sequence) &&
		t.runs[n-1].uptime/resolution == at.uptime/resolution {
		t.runs[n-1].moment = at
	} else {
		t.runs = append(t.runs, run{t.end, sequence, at})
	}
	t.addHash(h)
}

func (r *run) continuesWith(position, sequence int64) bool {
	return sequence-r.sequence == position-r.position
}

// addHash appends an id to the last run.
func (t *table) addHash(h Hash) {
	if t.end == t.base+int64(len(t.chunks))*chunkIDs {
		t.chunks = append(t.chunks, new(chunk))
	}
	hash, _ := t.slot(t.end)
	*hash = h
	t.end++
	if t.len() > maxChain*int64(len(t.buckets)) {
		t.resize()
	} else {
		t.link(t.end - 1)
	}
}

func (t *table) link(position int64) {
	hash, link := t.slot(position)
	if *hash == (Hash{}) {
		return
	}
	bucket := t.bucket(hash)
	back := uint32(position) - *bucket
	if int64(back) > position-t.first {
		back = 0
	}
	*link, *bucket = [3]byte{byte(back), byte(back >> 8), byte(back >> 16)}, uint32(position)
}

// resize makes as many buckets as suit the number of ids.
func (t *table) resize() {
	t.chunks, t.runs = slices.Clone(t.chunks), slices.Clone(t.runs)
	t.buckets = make([]uint32, 1<<bits.Len64(uint64(t.len()/maxChain)))
	for position := t.first; position < t.end; position++ {
		t.link(position)
	}
}

// forgetBelow drops the ids before a position.
func (t *table) forgetBelow(position int64) {
	switch {
	case position <= t.first:
		return
	case position >= t.end:
		*t = table{base: t.end, first: t.end, end: t.end}
		return
	}
	t.first, t.runs = position, t.runs[t.runAt(position):]
	for ; t.base+chunkIDs <= t.first; t.base += chunkIDs {
		t.chunks[0], t.chunks = nil, t.chunks[1:]
	}
	if t.len() < int64(len(t.buckets)) {
		t.resize()
	}
}

// expire drops the oldest ids for as long as they were stored before an uptime.
func (t *table) expire(before time.Duration) {
	n := 0
	for n < len(t.runs) && t.runs[n].uptime < before {
		n++
	}
	if n > 0 {
		t.forgetBelow(t.runEnd(n - 1))
	}
}

// erase makes the ids of the sequences [from, to) match nothing, and returns how many there were.
func (t *table) erase(from, to int64) (count int) {
	var copied *chunk
	for i, r := range t.runs {
		length := t.runEnd(i) - r.position
		for j := max(from-r.sequence, t.first-r.position, 0); j < min(to-r.sequence, length); j++ {
			if c := &t.chunks[(r.position+j-t.base)/chunkIDs]; *c != copied {
				copied = new(**c)
				*c = copied
			}
			if hash, _ := t.slot(r.position + j); *hash != (Hash{}) {
				*hash = Hash{}
				count++
			}
		}
	}
	return count
}

// appendHashes appends the memory that holds the hashes of the positions [from, to).
func (t *table) appendHashes(parts [][]byte, from, to int64) [][]byte {
	for from < to {
		c, i := t.chunks[(from-t.base)/chunkIDs], (from-t.base)%chunkIDs
		count := min(chunkIDs-i, to-from)
		parts, from = append(parts, c.hashes[i*hashSize:(i+count)*hashSize]), from+count
	}
	return parts
}
