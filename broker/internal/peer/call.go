package peer

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"
)

// Method names a kind of call, in at most 255 bytes. Packages declare their own,
// such as "balance.move"; all but those below share the control link.
type Method string

// The methods that have a link to themselves.
const (
	StoreWrite Method = "store.write"
	StoreRead  Method = "store.read"
	raftSmall  Method = "raft"
	raftBulk   Method = "raft.bulk"
)

const control Channel = "control"

func (m Method) channel() Channel {
	if own := Channel(m); own.carriesCalls() {
		return own
	}
	return control
}

func (c Channel) carriesCalls() bool {
	switch Method(c) {
	case StoreWrite, StoreRead, raftSmall, raftBulk:
		return true
	}
	return c == control
}

const (
	// A link refuses calls at either bound, and stops reading requests while
	// maxQueuedBytes of responses wait.
	maxQueuedBytes = 128 << 20
	maxOpenCalls   = 1 << 18
	// redialPause keeps callers that retry at once from spinning on a dead node.
	redialPause = 25 * time.Millisecond
	// timeoutGrain is how late a timeout may be reported.
	timeoutGrain = 10 * time.Millisecond
)

// The errors of a call that a caller may want to tell apart.
var (
	ErrTimeout = errors.New("no answer in time")
	ErrBusy    = errors.New("too many calls are waiting")
)

// RemoteError is an error that the other node answered with.
type RemoteError struct{ Message string }

func (e *RemoteError) Error() string { return e.Message }

// Handler serves one call. It runs on the link's reader, so blocking holds back
// all later calls on the link. It must call reply once, from any goroutine;
// reply never blocks.
type Handler = func(from string, request []byte, reply func(response [][]byte, err error))

// Handle sets the handler of a method.
func (t *Transport) Handle(method Method, handler Handler) {
	t.handlers.Store(method, handler)
}

// Call sends the pieces of request as one body, and never blocks. done runs on
// the link's reader and should be quick.
func (t *Transport) Call(
	node string, method Method, request [][]byte, timeout time.Duration, done func([]byte, error),
) {
	if size := totalBytes(request); size > maxBodyBytes || len(method) > math.MaxUint8 {
		go done(nil, fmt.Errorf("a call of %d bytes to %q is over the limits of %d for a body and 255 for a method",
			size, method, maxBodyBytes))
		return
	}
	l, err := t.link(route{node, method.channel()})
	if err == nil {
		err = l.send(method, request, openCall{time.Now().Add(timeout), done})
	}
	if err != nil {
		go done(nil, err)
	}
}

type route struct {
	node    string
	channel Channel
}

type openCall struct {
	deadline time.Time
	done     func([]byte, error)
}

// link is the calling end of one connection. Once broken, it is replaced.
type link struct {
	route
	out *outbox

	mu     sync.Mutex
	calls  map[uint64]openCall
	lastID uint64
	timer  *time.Timer // one for all calls
	due    time.Time   // when the timer fires; zero if it is not set
	err    error
	broke  time.Time
}

// link returns the route's link, and starts to dial a new one if need be.
func (t *Transport) link(r route) (*link, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx.Err() != nil {
		return nil, errClosed
	}
	var pause time.Duration
	if old := t.links[r]; old != nil {
		old.mu.Lock()
		broke := old.broke
		old.mu.Unlock()
		if broke.IsZero() {
			return old, nil
		}
		pause = redialPause - time.Since(broke)
	}
	l := &link{route: r, out: newOutbox(), calls: make(map[uint64]openCall)}
	l.timer = time.AfterFunc(math.MaxInt64, l.expire)
	t.links[r] = l
	t.workers.Go(func() {
		t.sleep(pause)
		err := t.runLink(l)
		if t.ctx.Err() != nil {
			err = errClosed
		}
		l.fail(err)
	})
	return l, nil
}

func (t *Transport) runLink(l *link) error {
	c, err := t.dial(t.ctx, l.route, false)
	if err != nil {
		return err
	}
	defer c.Close()
	t.workers.Go(func() { l.out.run(c) })
	frames := newFrameReader(watchedReader{c})
	for {
		f, body, err := frames.next()
		if err != nil {
			return fmt.Errorf("lost the link to node %s: %w", l.node, err)
		}
		l.mu.Lock()
		call, open := l.calls[f.id]
		delete(l.calls, f.id)
		l.mu.Unlock()
		switch {
		case !open: // it timed out
		case f.kind == kindResponse:
			call.done(body, nil)
		default:
			call.done(nil, &RemoteError{string(body)})
		}
	}
}

func (l *link) send(method Method, request [][]byte, call openCall) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return l.err
	}
	l.lastID++
	if len(l.calls) >= maxOpenCalls || !l.out.put(frame{kindRequest, l.lastID, method, request}, maxQueuedBytes) {
		return fmt.Errorf("node %s: %w", l.node, ErrBusy)
	}
	l.calls[l.lastID] = call
	l.wakeBy(call.deadline)
	return nil
}

func (l *link) wakeBy(deadline time.Time) {
	if l.due.IsZero() || deadline.Before(l.due) {
		l.due = deadline
		l.timer.Reset(max(time.Until(deadline), timeoutGrain))
	}
}

func (l *link) expire() {
	now, late := time.Now(), make(map[uint64]openCall)
	l.mu.Lock()
	l.due = time.Time{}
	for id, call := range l.calls {
		if call.deadline.After(now) {
			l.wakeBy(call.deadline)
		} else {
			late[id] = call
			delete(l.calls, id)
		}
	}
	l.mu.Unlock()
	failInOrder(late, fmt.Errorf("node %s: %w", l.node, ErrTimeout))
}

func (l *link) fail(err error) {
	l.mu.Lock()
	calls := l.calls
	l.calls, l.err, l.broke = nil, err, time.Now()
	l.timer.Stop()
	l.mu.Unlock()
	l.out.close()
	failInOrder(calls, err)
}

func failInOrder(calls map[uint64]openCall, err error) {
	for _, id := range slices.Sorted(maps.Keys(calls)) {
		calls[id].done(nil, err)
	}
}

// serve is the answering end of a link.
func (t *Transport) serve(c *conn, from string) {
	out := newOutbox()
	defer c.Close()
	defer out.close()
	t.workers.Go(func() { out.run(c) })
	frames := newFrameReader(watchedReader{c})
	for out.waitBelow(maxQueuedBytes) {
		f, body, err := frames.next()
		if err != nil || f.kind != kindRequest {
			return
		}
		id := f.id
		reply := func(response [][]byte, err error) {
			if size := totalBytes(response); size > maxBodyBytes {
				err = fmt.Errorf("a response of %d bytes is over the limit of %d", size, maxBodyBytes)
			}
			answer := frame{kind: kindResponse, id: id, body: response}
			if err != nil {
				answer.kind, answer.body = kindFailure, [][]byte{[]byte(err.Error())}
			}
			out.put(answer, math.MaxInt)
		}
		if handler, ok := t.handlers.Load(f.method); ok {
			handler.(Handler)(from, body, reply)
		} else {
			reply(nil, fmt.Errorf("node %s does not serve %q", t.config.Node, f.method))
		}
	}
}
