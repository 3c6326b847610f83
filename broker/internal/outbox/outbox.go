package outbox

import (
	"container/list"
	"errors"
	"net"
	"sync"
	"time"

	"go.uber.org/zap"
)

const (
	// highWater is the queue size at which an outbox stops being writable. It is writable again at half that size.
	highWater = 512 << 10
	// answersPause is the size of unwritten answers at which WaitRoom waits.
	answersPause = 256 << 10
	// answersLimit is the size of unwritten answers that closes the connection. It leaves room for the answers to
	// requests that were already read.
	answersLimit = 16 << 20
	// maxAnswerWeight is the most that one answer counts for, since it may carry a message of any size.
	maxAnswerWeight = answersLimit / 8
	// stallAfter is how long one write may take before its connection counts as stalled.
	stallAfter = 200 * time.Millisecond
)

// ErrOverflow is why a connection that left too many answers unread was closed.
var ErrOverflow = errors.New("the client left more than 16 MiB of answers unread")

// Outbox queues frames for one connection. All its methods are safe for concurrent use.
type Outbox struct {
	pool       *Pool
	conn       net.Conn
	onWritable func()

	mu       sync.Mutex
	progress sync.Cond // signalled after each write, and on close
	err      error     // set once closed
	pending  *batch
	running  bool  // the writer's goroutine exists
	queued   int64 // bytes not yet written
	largest  int64 // the size of the largest frame since the queue was empty
	answers  int64 // the weight of what came through Send, until its whole batch is written
	refused  bool  // a caller was told that the outbox isn't writable, and is owed a callback

	reads   int64 // held in Plan.Reads
	moved   int64 // charges of the oldest segments, which a stall has released early
	parked  int64 // held in Plan.Stalled, for the oldest bytes
	since   time.Time
	watch   *time.Timer // runs while a write is under way, which began at since
	stalled *list.Element
}

// New returns the outbox of conn, which it will close. Once Deliver or Writable has returned false,
// onWritable is called when there is room again, on a goroutine of its own.
func (p *Pool) New(conn net.Conn, onWritable func()) *Outbox {
	o := &Outbox{pool: p, conn: conn, onWritable: onWritable}
	o.progress.L = &o.mu
	return o
}

// Send queues a copy of an answer, or of any other frame that is not a delivery.
func (o *Outbox) Send(frame []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.answers > answersLimit && o.err == nil {
		o.drop(ErrOverflow)
	}
	if o.err != nil {
		return
	}
	o.open().copy(frame)
	size := int64(len(frame))
	o.queued, o.largest = o.queued+size, max(o.largest, size)
	o.answers += min(size, maxAnswerWeight)
}

// Deliver queues a copy of head and then the parts of body, which must never change afterwards.
// It takes over charge bytes that the caller holds in Plan.Reads. The frame is queued even above
// the high-water mark; the result is that of Writable.
func (o *Outbox) Deliver(charge int64, head []byte, body ...[]byte) (writable bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.err != nil {
		o.pool.memory.Reads.Release(charge)
		return false
	}
	b := o.open()
	b.copy(head)
	size := int64(len(head))
	for _, part := range body {
		b.refer(part)
		size += int64(len(part))
	}
	o.queued, o.largest = o.queued+size, max(o.largest, size)
	b.charge(charge)
	o.reads += charge
	return o.writable()
}

// Writable reports whether more deliveries may be queued.
func (o *Outbox) Writable() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.writable()
}

func (o *Outbox) writable() bool {
	if o.err != nil || o.stalled != nil || o.queued >= highWater {
		o.refused = true
		return false
	}
	return true
}

// Queued returns the bytes that wait to be written. It is for a sender that can't hold deliveries back, and so must
// enforce a limit of its own.
func (o *Outbox) Queued() int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.queued
}

// WaitRoom blocks while many answers are unwritten; deliveries don't count. A connection's reader
// calls it before each request. It returns why the outbox is closed, if it is.
func (o *Outbox) WaitRoom() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.err == nil && o.answers >= answersPause {
		o.progress.Wait()
	}
	return o.err
}

// Err returns why the outbox is closed, or nil.
func (o *Outbox) Err() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.err
}

// Close waits up to linger for what is queued to be written, drops the rest, and closes the
// connection. It may be called more than once.
func (o *Outbox) Close(linger time.Duration) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if linger > 0 && o.running {
		defer time.AfterFunc(linger, func() { o.Close(0) }).Stop()
		for o.err == nil && o.queued > 0 {
			o.progress.Wait()
		}
	}
	o.fail(net.ErrClosed)
}

// open returns the batch to add to, and makes sure that the addition will be written, or counted as stalled.
func (o *Outbox) open() *batch {
	if o.pending == nil {
		o.pending = batches.Get().(*batch)
	}
	if !o.running {
		o.running = true
		go o.write()
	} else if o.stalled != nil {
		o.watch.Reset(0)
	}
	return o.pending
}

// write is the writer's goroutine. It holds the lock except while it writes to the socket.
func (o *Outbox) write() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.pending != nil {
		b, answers := o.pending, o.answers
		o.pending = nil
		for o.err == nil && !b.done() {
			// Use a timer, because a TLS connection can't be used again after a write deadline has passed.
			o.since = time.Now()
			if o.watch == nil {
				o.watch = time.AfterFunc(stallAfter, o.park)
			} else {
				o.watch.Reset(stallAfter)
			}
			o.mu.Unlock()
			size, charge, err := b.writePiece(o.conn)
			o.mu.Lock()
			o.watch.Stop()
			o.since = time.Time{}
			if err != nil {
				o.fail(err)
			} else if o.err == nil {
				o.wrote(int64(size), charge)
			}
		}
		o.answers -= answers
		b.recycle()
		o.progress.Broadcast()
	}
	o.running, o.largest = false, 0
}

func (o *Outbox) wrote(size, charge int64) {
	o.queued -= size
	early := min(charge, o.moved)
	o.moved -= early
	o.release(charge-early, min(size, o.parked))
	if o.refused && o.queued <= highWater/2 {
		o.refused = false
		go o.onWritable()
	}
}

// release gives bytes back to Reads and to Stalled, and ends a stall.
func (o *Outbox) release(reads, parked int64) {
	if reads > 0 {
		o.reads -= reads
		o.pool.memory.Reads.Release(reads)
	}
	if parked > 0 {
		o.parked -= parked
		o.pool.memory.Stalled.Release(parked)
	}
	if o.stalled != nil {
		o.pool.removeStalled(o.stalled)
		o.stalled = nil
	}
}

// park moves all that is queued from Reads to Stalled, if the write under way is overdue.
func (o *Outbox) park() {
	o.mu.Lock()
	if o.err != nil || o.since.IsZero() || time.Since(o.since) < stallAfter {
		o.mu.Unlock()
		return
	}
	o.pool.memory.Stalled.Force(o.queued - o.parked)
	o.pool.memory.Reads.Release(o.reads)
	o.parked, o.moved, o.reads = o.queued, o.moved+o.reads, 0
	if o.stalled == nil {
		o.stalled = o.pool.addStalled(o)
	}
	o.mu.Unlock()
	o.pool.evict()
}

// evict closes a connection that is still stalled. Like any share of memory, Stalled allows one item of any size.
// So if the connection is the only stalled one, its largest frame doesn't count against it.
func (o *Outbox) evict(alone bool) (spared bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	spared = alone && o.parked-o.largest <= o.pool.memory.Stalled.Limit()
	if o.stalled != nil && !spared {
		o.drop(ErrStalled)
	}
	return spared
}

// drop closes the connection of a client that doesn't read.
func (o *Outbox) drop(cause error) {
	o.pool.log.Warn("closing a client connection", zap.Stringer("client", o.conn.RemoteAddr()),
		zap.Error(cause), zap.Int64("queued_bytes", o.queued))
	o.pool.mu.Lock()
	o.pool.evicted++
	o.pool.mu.Unlock()
	o.fail(cause)
}

func (o *Outbox) fail(cause error) {
	if o.err != nil {
		return
	}
	o.err, o.queued = cause, 0
	if o.pending != nil {
		o.pending.recycle()
		o.pending = nil
	}
	o.release(o.reads, o.parked)
	o.progress.Broadcast()
	go o.conn.Close() // Closing a TLS connection writes, so it may block.
}
