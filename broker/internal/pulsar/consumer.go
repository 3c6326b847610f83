package pulsar

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// consumer joins a client's consumer to a topic's.
type consumer struct {
	*session
	handle    *topic.Consumer
	partition int32
	// paused says that the topic may have been told that the connection is full.
	paused atomic.Bool
	twin   twinState
}

func (con *consumer) opened(request uint64) []byte {
	return wire.Encode(wire.TypeSuccess, &wire.Success{Request: &request})
}

func (con *consumer) detach(done func()) { con.handle.Close(done) }

// Deliver implements topic.ConsumerClient.
func (con *consumer) Deliver(d topic.Delivery) bool {
	command := wire.Delivery{
		Consumer: con.id, ID: wire.ID(d.ID), Partition: con.partition, Redeliveries: uint32(d.Redeliveries), Unacked: d.Unacked,
	}
	if d.Epoch != nil {
		command.Epoch, command.HasEpoch = *d.Epoch, true
	}
	var room [160]byte
	body := d.Entry.Body()
	head := command.Append(room[:0], len(body))
	if len(head)+len(body) > con.conn.server.config.MaxMessageSize+wire.Padding {
		// Clients would drop the connection, each time. Without the mask some messages only come twice.
		command.Unacked = nil
		head = command.Append(room[:0], len(body))
	}
	// Set first: the outbox may call back before it has returned.
	was := con.paused.Swap(true)
	writable := con.conn.out.Deliver(int64(len(d.Entry)), head, body)
	if writable && !was {
		con.paused.Store(false)
	}
	return writable
}

// resumeConsumers follows the outbox's becoming writable again.
func (c *conn) resumeConsumers() {
	var paused []*consumer
	c.mu.Lock()
	for _, s := range c.consumers.byID { // in random order, so none is always first
		if con, ok := s.attachment.(*consumer); ok && con.paused.Swap(false) {
			paused = append(paused, con)
		}
	}
	c.mu.Unlock()
	for _, con := range paused {
		con.handle.Writable()
	}
}

// ActiveChanged implements topic.ConsumerClient.
func (con *consumer) ActiveChanged(active bool) {
	con.notify(wire.Encode(wire.TypeActiveChange, &wire.Notice{Consumer: &con.id, Active: &active}))
}

// EndOfTopic implements topic.ConsumerClient. Only Java has a handler for it; others would drop the connection.
func (con *consumer) EndOfTopic() {
	if strings.HasPrefix(con.conn.clientVersion, "Pulsar-Java") {
		con.notify(wire.Encode(wire.TypeEndOfTopic, &wire.Notice{Consumer: &con.id}))
	}
}

// consumer returns the open consumer that a command names.
func (c *conn) consumer(id uint64) (*consumer, error) {
	if con, ok := c.attached(&c.consumers, id).(*consumer); ok {
		con.twin.hear()
		return con, nil
	}
	return nil, refuse(wire.Code_NoSuchConsumer, "consumer %d is not open on this connection", id)
}

func (c *conn) closeConsumer(r *wire.Close, size int) { c.closeSession(&c.consumers, r, size) }

func (c *conn) flow(f wire.Frame) error {
	id, permits, err := wire.DecodeFlow(f.Body)
	if err != nil {
		return err
	}
	if con, err := c.consumer(id); err == nil {
		con.handle.Flow(int(permits))
	}
	return nil
}

// ackBuffers is the memory for decoding an ACK, which an idle connection shouldn't keep.
type ackBuffers struct {
	command wire.Ack
	acks    []topic.Ack
}

var ackPool = sync.Pool{New: func() any { return new(ackBuffers) }}

// ack runs on the reader, so that acks have landed before the close or the seek that follows them.
func (c *conn) ack(f wire.Frame) error {
	b := ackPool.Get().(*ackBuffers)
	defer ackPool.Put(b)
	if err := b.command.Decode(f.Body); err != nil {
		return err
	}
	var receipt func(error)
	if id, request := b.command.Consumer, b.command.Request; b.command.WantsAnswer {
		receipt = func(err error) {
			answer := &wire.AckAnswer{Consumer: new(id), Request: new(request)}
			if err != nil {
				answer.Code, answer.Text = explain(err)
			}
			c.send(wire.TypeAckAnswer, answer)
		}
	}
	con, err := c.consumer(b.command.Consumer)
	if b.command.Transactional {
		err = errTransactions
	}
	if err != nil {
		if receipt != nil {
			receipt(err)
		}
		return nil
	}
	b.acks = b.acks[:0]
	for _, e := range b.command.Entries {
		b.acks = append(b.acks, topic.Ack{ID: topic.ID(e.ID), Unacked: e.Unacked})
	}
	ctx, cancel := context.WithTimeout(c.ctx, readerPatience)
	defer cancel()
	con.handle.Ack(ctx, b.acks, b.command.Cumulative, receipt)
	return nil
}

func (c *conn) redeliver(r *wire.Redeliver, _ int) {
	if con, err := c.consumer(r.GetConsumer()); err == nil {
		ids := make([]topic.ID, len(r.Positions))
		for i, p := range r.Positions {
			ids[i] = toID(p)
		}
		con.handle.Redeliver(ids, r.Epoch)
	}
}

// askConsumer runs a request about a consumer beside the reader, and answers it if it fails.
func (c *conn) askConsumer(id, request uint64, size int, ask func(context.Context, *consumer) error) {
	con, err := c.consumer(id)
	if err != nil {
		c.answer(request, err)
		return
	}
	c.background(size, requestTimeout, func(ctx context.Context) {
		if err := ask(ctx, con); err != nil {
			c.answer(request, err)
		}
	})
}

func (c *conn) unsubscribe(r *wire.AboutConsumer, size int) {
	c.askConsumer(r.GetConsumer(), r.GetRequest(), size, func(ctx context.Context, con *consumer) error {
		err := con.handle.Unsubscribe(ctx, r.GetForce())
		if err == nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			con.leave()
			c.answer(r.GetRequest(), nil)
		} else if errkind.Of(err) != errkind.ConsumerBusy {
			// It may have been detached without a word, so have it attach again.
			con.detach(nil)
			con.Closed(metadata.Node{})
		}
		return err
	})
}

// seek answers after the topic has closed the consumer, which is the order that clients need.
func (c *conn) seek(r *wire.Seek, size int) {
	c.askConsumer(r.GetConsumer(), r.GetRequest(), size, func(ctx context.Context, con *consumer) error {
		to, err := seekPosition(r)
		if err == nil {
			err = con.handle.Seek(ctx, to)
		}
		if err == nil {
			c.answer(r.GetRequest(), nil)
		}
		return err
	})
}

func (c *conn) lastID(r *wire.AboutConsumer, size int) {
	c.askConsumer(r.GetConsumer(), r.GetRequest(), size, func(ctx context.Context, con *consumer) error {
		t := con.handle.Topic()
		acked, err := con.handle.MarkDeleted(ctx)
		if err != nil {
			return err
		}
		e, err := t.View().Last(ctx)
		if err != nil {
			return err
		}
		last := con.position(topic.Earliest)
		if e != nil {
			last = con.position(t.ID(e.First()))
			if info, err := message.Peek(e.Body()); err == nil && info.Batched {
				last.BatchIndex = new(int32(info.Count - 1))
			}
		}
		c.send(wire.TypeLastIDAnswer, &wire.LastIDAnswer{Request: r.Request, Last: last, AckedThrough: con.position(acked)})
		return nil
	})
}

func (con *consumer) position(id topic.ID) *wire.Position {
	return &wire.Position{Ledger: &id.Ledger, Entry: &id.Entry, Partition: &con.partition}
}

func (c *conn) consumerStats(r *wire.ConsumerStats, _ int) {
	con, err := c.consumer(r.GetConsumer())
	if err != nil {
		code, text := explain(err)
		c.send(wire.TypeConsumerStatsAnswer, &wire.ConsumerStatsAnswer{Request: r.Request, Code: code, Text: text})
		return
	}
	stats, subscription := con.handle.Stats()
	c.send(wire.TypeConsumerStatsAnswer, &wire.ConsumerStatsAnswer{
		Request:           r.Request,
		Name:              &stats.Name,
		Address:           &stats.Address,
		ConnectedSince:    new(stats.Since.Format(time.RFC3339Nano)),
		Sharing:           &subscription.Type,
		MessagesPerSecond: &stats.Out.MessageRate,
		BytesPerSecond:    &stats.Out.ByteRate,
		Permits:           new(uint64(max(stats.Permits, 0))),
		Unacked:           new(uint64(stats.Unacked)),
		Blocked:           new(stats.Stall == dispatcher.StallUnackedCap),
		Backlog:           new(uint64(subscription.Backlog)),
	})
}
