package topic

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/topic/dedup"
)

const (
	// maxOpenedBytes bounds what is decompressed to read a batch's ids. A larger one stays closed.
	maxOpenedBytes = 16 << 20
	// A batch of more than smallBatchBytes needs one of the largeBatches slots while it is open.
	smallBatchBytes = 256 << 10
	// dedupWarningPause is the least time between two lines of one kind in a topic's log.
	dedupWarningPause = time.Minute
)

var (
	smallBatches = sync.Pool{New: func() any { return new(message.Batch) }}
	largeBatches = make(chan struct{}, 2)
)

// publication is a frame on its way through deduplication.
type publication struct {
	entry entry.Entry
	info  message.Info
	// batch is set if the frame is a batch whose members have ids.
	batch *message.Batch
	// pooled and slot say what release must give back.
	pooled   *message.Batch
	slot     bool
	prepared bool
	cut      bool
}

// open reads the ids of a batch. One that can't be opened is known by its checksum instead.
func (in *publication) open() {
	if !in.info.Batched || in.info.Encrypted {
		return
	}
	var batch *message.Batch
	if in.large() {
		batch = new(message.Batch)
	} else {
		if in.pooled == nil {
			in.pooled = smallBatches.Get().(*message.Batch)
		}
		batch = in.pooled
	}
	in.batch = nil
	if batch.Open(in.entry.Body(), maxOpenedBytes) == nil {
		in.batch = batch
	}
}

func (in *publication) large() bool {
	return in.info.Batched && !in.info.Encrypted && max(in.info.PlainSize, int64(len(in.entry))) > smallBatchBytes
}

// inflatedBytes is how much larger the frame is when opened, as a replay has to open it.
func (in *publication) inflatedBytes() int {
	if !in.info.Batched || !in.info.Compressed || in.info.Encrypted || in.info.PlainSize > maxOpenedBytes {
		return 0
	}
	return max(int(in.info.PlainSize)-len(in.entry), 0)
}

func (in *publication) release() {
	if in.pooled != nil {
		in.pooled.Reset()
		smallBatches.Put(in.pooled)
	}
	if in.slot {
		<-largeBatches
	}
}

func (in *publication) frame() dedup.Frame {
	body := in.entry.Body()
	f := dedup.Frame{
		ID: in.info.SequenceID, HighestID: in.info.HighestSequenceID, Count: in.info.Count,
		Payload: message.Payload(body), Checksum: message.Checksum(body), PublishTime: in.info.PublishTime,
		Chunk: in.info.ChunkID, Chunks: in.info.Chunks,
	}
	if in.batch != nil {
		f.Members = in.batch.Members
	}
	return f
}

// reserve waits until the batch may be opened. It is called without the lock.
func (in *publication) reserve() {
	if in.large() {
		largeBatches <- struct{}{}
		in.slot = true
	}
}

// prepare does the part of deduplication that needs no lock.
func (p *Producer) prepare(in *publication) {
	in.prepared = true
	// A replay finds the producer by the name in the frame, so a client must not choose that.
	if string(in.info.Producer) != p.Name() {
		p.topic.replaceFrame(in, message.Rename(in.entry.Body(), p.Name()))
	}
	in.open()
}

// replaceFrame puts a frame that was made from a publication's own in its place.
func (t *Topic) replaceFrame(in *publication, frame []byte) {
	share, e := t.service.config.Memory.Publishes, entry.New(1, frame)
	share.Force(int64(len(e)))
	share.Release(int64(len(in.entry)))
	in.entry = e
	in.info, _ = message.Peek(e.Body()) // The original has passed message.Check.
}

// deduplicate reports whether a publication is to be appended, and if so notes its ids. It first
// cuts the messages that are stored already out of a batch.
func (p *Producer) deduplicate(in *publication) bool {
	t := p.topic
	if !in.prepared { // Deduplication was turned on a moment ago.
		p.prepare(in)
	}
	f := in.frame()
	if p.mayRecount && f.MayHold(0) {
		p.mayRecount = false
		p.ids.DoubtIDsAbove(p.lastSequenceID)
	}
	switch p.ids.Check(&f) {
	case dedup.Duplicate:
		t.service.totals.dedup.duplicates.Add(int64(f.Count))
		return false
	case dedup.Overlap:
		p.cutBatch(in, p.ids.NewMembers(&f))
		f = in.frame()
	case dedup.New:
	}
	t.dedup.table.Add(p.ids, &f, t.dedup.end)
	t.dedup.bytes += in.inflatedBytes()
	return true
}

func (p *Producer) cutBatch(in *publication, keep []int) {
	t := p.topic
	frame, err := in.batch.Cut(keep)
	if err != nil || len(frame) > max(p.options.MaxFrameSize, len(in.entry.Body())) {
		t.logger().Warn("can't cut the duplicates out of a batch, so it is stored whole",
			zap.String("producer", p.Name()), zap.Int("bytes", len(frame)), zap.Error(err))
		return
	}
	t.service.totals.dedup.duplicates.Add(int64(in.info.Count - len(keep)))
	t.replaceFrame(in, frame)
	in.cut = true
	in.open()
}

// attachDedup gives a producer that is being attached its place in deduplication.
func (p *Producer) attachDedup() {
	t, d := p.topic, p.topic.dedup
	if d == nil {
		return
	}
	var claimed bool
	p.ids, claimed = d.table.Attach(p.Name(), p.options.Role, p.options.Attempt == 0)
	if claimed {
		t.claimName(p.Name(), p.options.Role)
	}
	p.claimed = d.unsavedClaims > 0 // The claim may be that of an earlier attempt, which gave up waiting.
	t.limitDedupProducers()
}

func (p *Producer) detachDedup() {
	if p.ids != nil {
		p.topic.dedup.table.Detach(p.ids)
		p.ids = nil
	}
}

func (t *Topic) limitDedupProducers() {
	if below, forgot := t.dedup.table.LimitProducers(); forgot {
		t.dedup.replayNoLower(below)
		t.saveDedupFirst()
	}
}

// findLastSequenceID sets what the client is told to go on from. It answers once no crash could
// make that untrue: the name's earlier publishes are confirmed, and the state log has the role and
// all that deduplication has forgotten.
func (p *Producer) findLastSequenceID(answer func(error)) {
	t := p.topic
	again := func(err error) {
		if err != nil {
			answer(err)
			return
		}
		p.findLastSequenceID(answer)
	}
	namesake := func(item pending) bool { return item.producer != nil && item.producer.Name() == p.Name() }
	switch {
	case p.detached:
		answer(nil) // Its client is told to attach again.
	case slices.ContainsFunc(t.pending, namesake):
		t.afterAppends(again)
	case t.dedupSave != nil && t.dedupSave.err != nil:
		answer(t.dedupSave.err)
	case t.dedupSave != nil:
		t.dedupSave.waiters = append(t.dedupSave.waiters, again)
	case p.claimed:
		p.claimed = false
		t.state.whenDurable(again)
	default:
		if p.ids != nil && t.dedupVersion() == 1 {
			p.lastSequenceID = p.ids.LastV1()
		} else if p.ids != nil {
			p.lastSequenceID = p.ids.Last()
		}
		answer(nil)
	}
}

// followDedupPolicy turns deduplication on or off, if the policy has changed. When it is turned on
// it knows no id but those of the publishes in flight.
func (t *Topic) followDedupPolicy() {
	t.metadataChanged = t.service.config.Group.Changed()
	on := valueOr(t.service.state.PoliciesOf(string(t.name)).Deduplication, false) && t.name.Persistent()
	switch {
	case on && t.dedup != nil && t.dedup.version < t.dedupVersion():
		t.snapshotDedup() // The cluster was upgraded.
	case on && t.dedup == nil:
		t.startDedup()
		t.saveDedupFirst()
	case !on && t.dedup != nil:
		for _, p := range t.producers {
			p.ids = nil
		}
		t.setDedup(nil)
		t.saveDedupFirst()
	}
}

// catchUpDedupPolicy spares a publish the wait for the service to notice a change of metadata, so
// that the policy covers every publish that comes after this node has applied it.
func (t *Topic) catchUpDedupPolicy() {
	select {
	case <-t.metadataChanged:
		if t.phase == serving {
			t.followDedupPolicy()
		}
	default:
	}
}

func (t *Topic) startDedup() {
	_, end := t.log.Bounds()
	if len(t.pending) > 0 && t.pending[0].entry != nil {
		end = t.pending[0].entry.First()
	}
	d := newDeduplication(dedup.NewTable(dedup.DefaultLimits), end)
	d.table.SetGaps(t.dedupGaps())
	for _, item := range t.pending {
		if item.entry == nil {
			continue
		}
		if p := item.producer; p != nil {
			withFrame(item.entry, func(_ string, f *dedup.Frame) {
				d.table.Add(d.table.Claim(p.Name(), p.options.Role), f, item.entry.First())
			})
		}
		d.appended(item.entry)
	}
	for _, p := range t.producers {
		p.ids, _ = d.table.Attach(p.Name(), p.options.Role, false) // The first record has the roles.
	}
	t.setDedup(d)
}

func (t *Topic) setDedup(d *deduplication) {
	t.dedup, t.state.changes.claims = d, nil
	t.deduplicates.Store(d != nil)
	if d != nil {
		d.table.OnLoss = t.reportDedupLoss
	}
}

var dedupWarnings = [dedup.LossKinds]string{
	dedup.RaisedFloor: "a producer's sequence ids have too many gaps to remember; " +
		"a message with an id in one of its lowest gaps will be dropped as a duplicate",
	dedup.ForgotIDs:       "deduplication forgot the lowest runs of sequence ids; a resend of them will be stored again",
	dedup.ForgotBatches:   "deduplication forgot the checksums of old batches; a resend of them will be stored again",
	dedup.ForgotProducers: "deduplication forgot the producers silent longest; their resends will be stored again",
}

func (t *Topic) reportDedupLoss(kind dedup.LossKind, producer string, count int) {
	t.service.totals.dedup.losses[kind].Add(int64(count))
	if now := time.Now(); now.Sub(t.dedup.warned[kind]) >= dedupWarningPause {
		t.dedup.warned[kind] = now
		t.logger().Warn(dedupWarnings[kind], zap.String("producer", producer), zap.Int("count", count))
	}
}

type dedupCounters struct {
	duplicates atomic.Int64
	losses     [dedup.LossKinds]atomic.Int64
}

// DedupTotals counts what deduplication has done on this node since it started.
type DedupTotals struct {
	// Duplicates are the messages and chunks that got a receipt and were not stored again.
	Duplicates int64
	// SkippedGaps are the gaps between a producer's ids that now count as stored, though they aren't.
	SkippedGaps int64
	// These count what was forgotten to stay within the bounds.
	ForgottenRuns, ForgottenBatches, ForgottenProducers int64
}

// DedupTotals returns the node's counts, which never fall.
func (s *Service) DedupTotals() DedupTotals {
	c := &s.totals.dedup
	return DedupTotals{
		Duplicates:         c.duplicates.Load(),
		SkippedGaps:        c.losses[dedup.RaisedFloor].Load(),
		ForgottenRuns:      c.losses[dedup.ForgotIDs].Load(),
		ForgottenBatches:   c.losses[dedup.ForgotBatches].Load(),
		ForgottenProducers: c.losses[dedup.ForgotProducers].Load(),
	}
}
