package pulsar

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// publish reads the payload of a SEND and hands it to its producer's topic.
func (c *conn) publish(f wire.Frame) error {
	send, err := wire.DecodeSend(f.Body)
	if err != nil {
		return err
	}
	p, _ := c.attached(&c.producers, send.ProducerID).(*producer)
	limit := c.server.config.MaxMessageSize
	switch {
	case p == nil && (!c.producers.used || send.ProducerID > c.producers.highest):
		// Only the reader writes used and highest, so it needs no lock to read them.
		return errkind.InvalidRequest.Errorf("a SEND for producer %d, which was never opened", send.ProducerID)
	case p == nil: // The SEND was in flight when the producer was closed. The client will send it again.
		return c.in.Discard(f.PayloadSize)
	case send.Transactional:
		return p.reject(send, errTransactions)
	case f.PayloadSize > c.maxStoredFrame():
		err := errkind.InvalidRequest.Errorf("a message of %d bytes; --max-message-size is %d", f.PayloadSize, limit)
		return p.reject(send, err)
	}

	e, err := c.readEntry(f.PayloadSize)
	if err != nil {
		return err
	}
	info, err := message.Check(e.Body())
	// Deduplication writes the producer's real name into a frame that has another, which may make the frame grow.
	growth := len(p.handle.Name()) - len(info.Producer)
	if err == nil && f.PayloadSize+growth > c.maxStoredFrame() {
		err = fmt.Errorf("a message of %d bytes; --max-message-size is %d", f.PayloadSize+growth, limit)
	}
	if err != nil {
		c.server.memory.Publishes.Release(int64(len(e)))
		kind := errkind.InvalidRequest
		if errors.Is(err, message.ErrChecksum) {
			kind = errkind.Unreadable
		}
		return p.reject(send, kind.Errorf("%v", err))
	}
	if p.mayBeDuplicate() {
		p.lastPublish.Store(int64(time.Since(p.since)))
	}
	tag := topic.Tag{SequenceID: send.SequenceID, HighestSequenceID: send.HighestSequenceID}
	if pause := p.handle.Publish(e, info, tag); pause > 0 {
		defer c.keepAlive.pause()()
		select {
		case <-time.After(pause):
		case <-c.ctx.Done():
		}
	}
	if p.superseded.Load() && !p.closing {
		// The client still uses this producer, so it must learn that the publish may have been dropped.
		p.closing = true
		p.detach(func() { p.Closed(metadata.Node{}) })
	}
	return nil
}

// maxStoredFrame is the size of the largest frame that can be delivered.
func (c *conn) maxStoredFrame() int {
	return c.server.config.MaxMessageSize + wire.Padding - deliveryHeadroom
}

// reject fails a SEND, after the receipts of earlier ones. It returns an error that ends the connection. All
// clients recover from that in the same way, and it keeps later SENDs from being stored.
func (p *producer) reject(send wire.CommandSend, cause error) error {
	answered := make(chan struct{})
	p.detach(func() { close(answered) })
	select {
	case <-answered:
		code, text := explain(cause)
		p.conn.send(wire.TypeSendError, &wire.CommandSendError{
			ProducerId: &send.ProducerID, SequenceId: &send.SequenceID, Error: code, Message: text,
		})
	case <-time.After(readerTimeout):
	case <-p.conn.ctx.Done():
	}
	return fmt.Errorf("producer %q of topic %s: %w", p.handle.Name(), p.topic, cause)
}

// readEntry reads a payload into a new entry. On success the caller holds the entry's length in the Publishes
// share.
func (c *conn) readEntry(size int) (entry.Entry, error) {
	// A payload that fits the read buffer is read in full first, so that a slow client holds none of the share.
	small, want := size <= wire.BufferSize, message.ChecksumSize
	if small {
		want = size
	}
	start, err := c.in.Peek(want)
	if err != nil {
		return nil, err
	}
	missing := 0
	if !message.HasChecksum(start) { // The Go client silently drops a message without a checksum.
		missing = message.ChecksumSize
	}
	share, cost := c.server.memory.Publishes, int64(entry.HeaderSize+missing+size)
	if err := c.acquire(share, cost); err != nil {
		return nil, err
	}
	e := entry.Alloc(missing + size)
	if small {
		copy(e.Body()[missing:], start)
		_ = c.in.Discard(size) // can't fail on buffered bytes
	} else if err := c.readLarge(e.Body()[missing:], cost); err != nil {
		return nil, err
	}
	if missing > 0 {
		message.Seal(e.Body())
	}
	return e, nil
}

// readLarge fills payload from the socket. The caller holds cost in the Publishes share, and still does after a
// success. If the client is slow, the cost moves to the Stalled share until the rest has arrived.
func (c *conn) readLarge(payload []byte, cost int64) error {
	memory := c.server.memory
	n, err := c.readWithin(slowPublish, payload)
	if err == nil {
		return nil
	}
	memory.Publishes.Release(cost)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	if !memory.Stalled.TryAcquire(cost) {
		return errkind.Internal.Errorf(
			"a message of %d bytes is arriving slowly, and the memory for slow clients has run out", len(payload))
	}
	defer memory.Stalled.Release(cost)
	_, err = c.readWithin(publishTimeout, payload[n:])
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errkind.Internal.Errorf("a message of %d bytes took over %v to arrive", len(payload), publishTimeout)
	} else if err != nil {
		return err
	}
	return c.acquire(memory.Publishes, cost)
}

func (c *conn) readWithin(limit time.Duration, b []byte) (int, error) {
	_ = c.socket.SetReadDeadline(time.Now().Add(limit)) // A dead socket fails the read too.
	n, err := io.ReadFull(c.in, b)
	_ = c.socket.SetReadDeadline(time.Time{})
	return n, err
}
