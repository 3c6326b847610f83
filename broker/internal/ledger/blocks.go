package ledger

import (
	"container/list"
	"slices"
	"sort"
	"sync"

	"github.com/dgraph-io/ristretto/v2"

	"github.com/weir/weir/broker/internal/entry"
)

// block holds consecutive confirmed entries that one fetch brought from the stores. It is immutable.
type block struct {
	key     blockKey
	entries []entry.Entry
	bytes   int64
	// to is the sequence after its last entry. A block with no entry says that its ledger has none left below to.
	to int64
}

// blockKey is a ledger and the index of a block's first entry, which name the same entry for ever.
type blockKey struct {
	ledger uint64
	index  int64
}

// hash spreads keys over ristretto's shards and counters, which go by the low bits.
func (k blockKey) hash() uint64 {
	h := k.ledger*0x9e3779b97f4a7c15 + uint64(k.index)
	h = (h ^ h>>32) * 0xd6e8feb86659fd93
	return h ^ h>>32
}

// cost is the memory that a block holds, with a slice header and a store's envelope for each entry.
func (b *block) cost() int64 { return b.bytes + 64*int64(len(b.entries)) + 128 }

// sharedCache may refuse or lose any block.
type sharedCache interface {
	get(blockKey) *block
	offer(*block)
	close()
}

// Recent blocks get 1/recentShare of the read cache.
const recentShare = 3

// blockCache is the read cache. Ristretto keeps the blocks that several readers want. Once full
// it turns newcomers away, so a queue of recent blocks stands before it: without that, a lone
// reader would fetch a block again for each small read from it.
type blockCache struct {
	shared      sharedCache
	recentLimit int64

	mu          sync.Mutex
	recent      map[blockKey]*list.Element
	order       list.List // of *block, the oldest first
	recentBytes int64
}

func (c *blockCache) get(key blockKey) *block {
	// Ristretto is asked first, since only that teaches it which blocks are wanted.
	if b := c.shared.get(key); b != nil {
		return b
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if at := c.recent[key]; at != nil {
		return at.Value.(*block)
	}
	return nil
}

func (c *blockCache) put(b *block) {
	var leaving []*block
	c.mu.Lock()
	c.remove(b.key)
	c.recent[b.key] = c.order.PushBack(b)
	c.recentBytes += b.cost()
	for c.recentBytes > c.recentLimit {
		old := c.order.Front().Value.(*block)
		c.remove(old.key)
		leaving = append(leaving, old)
	}
	c.mu.Unlock()
	for _, old := range leaving {
		c.shared.offer(old)
	}
}

// forget lets a recent block go without offering it to ristretto.
func (c *blockCache) forget(key blockKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(key)
}

func (c *blockCache) remove(key blockKey) {
	if at := c.recent[key]; at != nil {
		c.recentBytes -= c.order.Remove(at).(*block).cost()
		delete(c.recent, key)
	}
}

// mapCache is the sharedCache of a simulation. It has no lock, since a simulation runs one task at a time.
type mapCache struct {
	keep   func() bool
	blocks map[blockKey]*block
}

func (c *mapCache) get(key blockKey) *block { return c.blocks[key] }
func (c *mapCache) close()                  {}

func (c *mapCache) offer(b *block) {
	if c.keep() {
		c.blocks[b.key] = b
	}
}

type ristrettoCache struct {
	// mu keeps calls away from Close, which they could make panic.
	mu    sync.RWMutex
	cache *ristretto.Cache[uint64, *block]
}

func newRistretto(limit int64) *ristrettoCache {
	const typicalBlock = 32 << 10
	cache, err := ristretto.NewCache(&ristretto.Config[uint64, *block]{
		MaxCost: max(limit, 1), NumCounters: max(10*limit/typicalBlock, 1024), BufferItems: 64,
	})
	if err != nil {
		panic("ledger: " + err.Error()) // only a size of 0 is refused
	}
	return &ristrettoCache{cache: cache}
}

func (r *ristrettoCache) get(key blockKey) *block {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if b, ok := r.cache.Get(key.hash()); ok && b.key == key {
		return b
	}
	return nil
}

func (r *ristrettoCache) offer(b *block) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	r.cache.Set(b.key.hash(), b, b.cost())
	r.cache.Wait() // ristretto's queue counts toward no limit, so nothing may pile up in it
}

func (r *ristrettoCache) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cache.Close()
}

// maxSpans bounds the blocks that one log remembers.
const maxSpans = 1024

// blockIndex finds a log's cached blocks by sequence. Its log's lock guards it.
type blockIndex struct {
	spans []span // in the order of from
	// released is the sequence up to which blocks have been let go because every follower had passed them.
	released int64
	// fetching holds the readers that wait for the block at a sequence.
	fetching map[int64][]func(*block, error)
}

// span is the sequences that a block answers for. In a rewritten ledger it may start before the first entry.
type span struct {
	from, to int64
	key      blockKey
	entries  int
}

// after returns the position of the first span that starts after a sequence.
func (bi *blockIndex) after(sequence int64) int {
	return sort.Search(len(bi.spans), func(i int) bool { return bi.spans[i].from > sequence })
}

func (bi *blockIndex) find(sequence int64) (blockKey, bool) {
	if i := bi.after(sequence) - 1; i >= 0 && sequence < bi.spans[i].to {
		return bi.spans[i].key, true
	}
	return blockKey{}, false
}

// passed returns the block that a reader has just finished, if no block has held the sequence that it reads next.
// A reader that reads a sequence for the second time passes none, since it may well read it a third time.
func (bi *blockIndex) passed(sequence int64) (blockKey, bool) {
	if _, old := bi.find(sequence); old {
		return blockKey{}, false
	}
	return bi.find(sequence - 1)
}

// release returns the blocks that end at or below a sequence, the first time that they do.
func (bi *blockIndex) release(sequence int64) (keys []blockKey) {
	for _, s := range bi.spans[bi.after(bi.released-1):] {
		if s.to > sequence {
			break
		}
		keys, bi.released = append(keys, s.key), s.to
	}
	return keys
}

// indexAt returns the index in a ledger that follows the block which ends at a sequence, or unknownIndex.
func (bi *blockIndex) indexAt(ledger uint64, sequence int64) int64 {
	if i := bi.after(sequence-1) - 1; i >= 0 && bi.spans[i].to == sequence && bi.spans[i].key.ledger == ledger {
		return bi.spans[i].key.index + int64(bi.spans[i].entries)
	}
	return unknownIndex
}

// add notes a block that was fetched for a sequence, in place of those that it covers.
func (bi *blockIndex) add(b *block, from int64) {
	s := span{from: min(from, b.entries[0].First()), to: b.to, key: b.key, entries: len(b.entries)}
	start := bi.after(s.from - 1)
	end := start
	for end < len(bi.spans) && (bi.spans[end].to <= s.to || bi.spans[end].from == s.from) {
		end++
	}
	bi.spans = slices.Replace(bi.spans, start, end, s)
	if len(bi.spans) > maxSpans { // Forget a block that is far from the new one, and so from its reader.
		far := (start + maxSpans/2) % len(bi.spans)
		bi.spans = slices.Delete(bi.spans, far, far+1)
	}
}

// drop forgets the blocks that lie within [from, to).
func (bi *blockIndex) drop(from, to int64) {
	bi.spans = slices.DeleteFunc(bi.spans, func(s span) bool { return from <= s.from && s.to <= to })
	if len(bi.spans) == 0 {
		bi.spans = nil
	}
}
