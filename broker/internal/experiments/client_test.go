package experiments

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/message/field"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// client is a bare Pulsar connection. A stock client uses more CPU than the broker, and hides permits and windows.
// So it could neither load a node with 100,000 topics nor show a delivery beyond the permits.
type client struct {
	socket  net.Conn
	sharing wire.CommandSubscribe_SubType // of the subscriptions that it makes; Exclusive unless set
	ids     atomic.Uint64                 // of producers, consumers, requests and publishes alike
	ended   chan struct{}
	err     error // why it ended

	mu        sync.Mutex
	answers   map[uint64]func(error)
	consumers map[uint64]func(id []byte)
}

// dial returns a client that closes with the test.
func dial(t *testing.T, addr string) (*client, error) {
	socket, err := net.Dial("tcp", addr)
	if err != nil {
		return nil, err
	}
	c := &client{
		socket: socket, ended: make(chan struct{}), answers: map[uint64]func(error){},
		consumers: map[uint64]func([]byte){},
	}
	t.Cleanup(c.close)
	go func() {
		c.err = c.read()
		socket.Close()
		close(c.ended)
	}()
	connect := &wire.CommandConnect{ClientVersion: new("experiment"), ProtocolVersion: new(int32(21))}
	return c, c.call(0, wire.Encode(wire.TypeConnect, connect))
}

func mustDial(t *testing.T, addr string) *client {
	t.Helper()
	c, err := dial(t, addr)
	must(t, err)
	return c
}

func (c *client) close() {
	c.socket.Close()
	<-c.ended
}

func (c *client) read() error {
	for in := wire.NewReader(c.socket); ; {
		frame, err := in.Next(16 * miB)
		if err != nil {
			return err
		}
		var fields [4]struct {
			number uint64
			bytes  []byte
		}
		for f := field.Scan(frame.Body); f.Next(); {
			if n := f.Tag >> 3; n < uint64(len(fields)) {
				fields[n].number, fields[n].bytes = f.Number, f.Bytes
			}
		}
		switch frame.Type {
		case wire.TypeConnected:
			c.answer(0, nil)
		case wire.TypeSuccess, wire.TypeProducerSuccess:
			c.answer(fields[1].number, nil)
		case wire.TypeError:
			c.answer(fields[1].number, errors.New(string(fields[3].bytes)))
		case wire.TypeSendReceipt:
			c.answer(fields[2].number, nil)
		case wire.TypeMessage:
			c.mu.Lock()
			deliver := c.consumers[fields[1].number]
			c.mu.Unlock()
			deliver(fields[2].bytes)
		case wire.TypePing:
			c.write(wire.Encode(wire.TypePong, &wire.CommandPong{}))
		case wire.TypePong: // A broker that has stopped reading sends these unasked.
		default:
			return fmt.Errorf("the broker sent a command of type %d: %q", frame.Type, frame.Body)
		}
		if err := in.Discard(frame.PayloadSize); err != nil {
			return err
		}
	}
}

func (c *client) answer(id uint64, err error) {
	c.mu.Lock()
	done := c.answers[id]
	delete(c.answers, id)
	c.mu.Unlock()
	done(err)
}

// write ignores errors, because the connection's reader sees the same failure and reports it.
func (c *client) write(buffers ...[]byte) { _, _ = (*net.Buffers)(&buffers).WriteTo(c.socket) }

func (c *client) send(id uint64, done func(error), buffers ...[]byte) {
	c.mu.Lock()
	c.answers[id] = done
	c.mu.Unlock()
	c.write(buffers...)
}

func (c *client) call(id uint64, buffers ...[]byte) error {
	result := make(chan error, 1)
	c.send(id, func(err error) { result <- err }, buffers...)
	return c.waitForResult(result)
}

// waitForResult returns the value sent on result. It fails if the connection ends first, or after a timeout.
func (c *client) waitForResult(result <-chan error) error {
	select {
	case err := <-result:
		return err
	case <-c.ended:
		return c.err
	case <-time.After(brokertest.Timeout):
		return errors.New("the broker doesn't answer")
	}
}

func numbers(values ...uint64) (body []byte) {
	for i, value := range values {
		body = field.AppendNumber(body, uint64(i+1)<<3|field.Varint, value)
	}
	return body
}

// session is a producer or a consumer.
type session struct {
	*client
	id        uint64
	closeType wire.Type
}

func (s session) leave() error {
	request := s.ids.Add(1)
	// CommandCloseProducer and CommandCloseConsumer both start with these two fields.
	return s.call(request, wire.AppendFrame(nil, s.closeType, numbers(s.id, request), 0))
}

func (c *client) producer(topic string) (session, error) {
	id := c.ids.Add(1)
	open := &wire.CommandProducer{Topic: &topic, ProducerId: &id, RequestId: &id}
	return session{c, id, wire.TypeCloseProducer}, c.call(id, wire.Encode(wire.TypeProducer, open))
}

func mustProduce(t *testing.T, addr, topic string) session {
	t.Helper()
	producer, err := mustDial(t, addr).producer(topic)
	must(t, err)
	return producer
}

// batch returns the payload of a publish that holds count messages of size bytes.
func batch(count, size int) []byte {
	var b message.Builder
	for range count {
		b.Add(message.Message{Payload: make([]byte, size)})
	}
	return b.Finish("experiment", 0, time.Now()).Body()
}

// publish sends a payload, and calls done on the connection's reader with the receipt.
func (s session) publish(payload []byte, done func(error)) {
	id := s.ids.Add(1)
	s.send(id, done, wire.AppendFrame(nil, wire.TypeSend, numbers(s.id, id), len(payload)), payload)
}

// fill publishes count copies as fast as the broker reads them, and waits for the last receipt.
// Receipts come in order, and a publish that fails ends the connection.
func (s session) fill(count int, payload []byte) error {
	for range count - 1 {
		s.publish(payload, func(error) {})
	}
	result := make(chan error, 1)
	s.publish(payload, func(err error) { result <- err })
	return s.waitForResult(result)
}

// subscribe attaches to a durable subscription, and grants no permits. Deliver runs on the
// connection's reader, for each entry.
func (c *client) subscribe(topic, name string, earliest bool, deliver func(s session, id []byte)) (session, error) {
	s := session{c, c.ids.Add(1), wire.TypeCloseConsumer}
	c.mu.Lock()
	c.consumers[s.id] = func(id []byte) { deliver(s, id) }
	c.mu.Unlock()
	position := wire.CommandSubscribe_Latest
	if earliest {
		position = wire.CommandSubscribe_Earliest
	}
	return s, c.call(s.id, wire.Encode(wire.TypeSubscribe, &wire.CommandSubscribe{
		Topic: &topic, Subscription: &name, SubType: &c.sharing, ConsumerId: &s.id, RequestId: &s.id,
		InitialPosition: &position,
	}))
}

func (s session) flowFrame(permits int) []byte {
	return wire.AppendFrame(nil, wire.TypeFlow, numbers(s.id, uint64(permits)), 0)
}

func (s session) flow(permits int) { s.write(s.flowFrame(permits)) }

// consumed acknowledges an entry and gives its permits back.
func (s session) consumed(id []byte, messages int) {
	ack := field.AppendBytes(numbers(s.id, 0), 3<<3|field.Delimited, id)
	s.write(wire.AppendFrame(s.flowFrame(messages), wire.TypeAck, ack, 0))
}
