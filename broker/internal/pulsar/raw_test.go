package pulsar_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/message/field"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/topic"
)

// raw is a client that sends exactly the frames that a test gives it, and expects an exact order of answers.
type raw struct {
	t      *testing.T
	socket net.Conn
	in     *wire.Reader
}

// request is the id of every request of a raw client, which has one outstanding at a time.
var request = new(uint64(77))

func dial(t *testing.T, n *brokertest.Node) *raw {
	t.Helper()
	socket, err := net.Dial("tcp", n.Config.PulsarAddr)
	must(t, err)
	t.Cleanup(func() { socket.Close() })
	return &raw{t, socket, wire.NewReader(socket)}
}

func connectAs(t *testing.T, n *brokertest.Node, version string) *raw {
	t.Helper()
	return connectWith(t, n, &wire.CommandConnect{ClientVersion: &version, ProtocolVersion: new(int32(21))})
}

func connect(t *testing.T, n *brokertest.Node) *raw { return connectAs(t, n, "raw") }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// resetDeadline gives the next step a deadline of its own. On a closed socket that step fails anyway.
func (r *raw) resetDeadline() { _ = r.socket.SetDeadline(time.Now().Add(brokertest.Timeout)) }

func (r *raw) write(b []byte) {
	r.t.Helper()
	r.resetDeadline()
	_, err := r.socket.Write(b)
	must(r.t, err)
}

func (r *raw) send(t wire.Type, body wire.Body) {
	r.t.Helper()
	r.write(wire.Encode(t, body))
}

// next returns the next frame, which must be of that type, and skips its payload and other pings and pongs.
func (r *raw) next(want wire.Type) wire.Frame {
	r.t.Helper()
	r.resetDeadline()
	for {
		f, err := r.in.Next(256 << 20)
		if err != nil {
			r.t.Fatalf("waiting for a command of type %d: %v", want, err)
		}
		f.Body = append([]byte(nil), f.Body...)
		must(r.t, r.in.Discard(f.PayloadSize))
		if f.Type == want {
			return f
		}
		if f.Type != wire.TypePing && f.Type != wire.TypePong {
			r.t.Fatalf("got a command of type %d, %q; want type %d", f.Type, f.Body, want)
		}
	}
}

func (r *raw) expect(t wire.Type, body wire.Body) {
	r.t.Helper()
	must(r.t, r.next(t).Decode(body))
}

func (r *raw) expectFailure(code wire.ServerError, text string) {
	r.t.Helper()
	var failure wire.CommandError
	r.expect(wire.TypeError, &failure)
	if failure.GetError() != code || !strings.Contains(failure.GetMessage(), text) {
		r.t.Fatalf("got %v, %q; want %v, %q", failure.GetError(), failure.GetMessage(), code, text)
	}
}

// sync returns once the broker has acted on all that was sent, and fails if it has sent anything meanwhile.
func (r *raw) sync() {
	r.t.Helper()
	r.send(wire.TypePing, &wire.CommandPing{})
	r.next(wire.TypePong)
}

func (r *raw) expectEnd() {
	r.t.Helper()
	r.resetDeadline()
	if _, err := io.Copy(io.Discard, r.socket); errors.Is(err, os.ErrDeadlineExceeded) {
		r.t.Fatal("the connection is still open")
	}
}

func producerRequest(name string, id uint64) *wire.CommandProducer {
	return &wire.CommandProducer{Topic: &name, ProducerId: &id, RequestId: request}
}

func (r *raw) openProducer(open *wire.CommandProducer) *wire.CommandProducerSuccess {
	r.t.Helper()
	r.send(wire.TypeProducer, open)
	opened := new(wire.CommandProducerSuccess)
	r.expect(wire.TypeProducerSuccess, opened)
	return opened
}

func (r *raw) closeProducer(id uint64) {
	r.t.Helper()
	r.send(wire.TypeCloseProducer, &wire.CommandCloseProducer{ProducerId: &id, RequestId: request})
}

func stickyRange(start, end int32) *wire.KeySharedMeta {
	return &wire.KeySharedMeta{
		KeySharedMode: wire.KeySharedMode_STICKY.Enum(), HashRanges: []*wire.IntRange{{Start: &start, End: &end}},
	}
}

func subscription(name string, id uint64, sharing wire.CommandSubscribe_SubType) *wire.CommandSubscribe {
	return &wire.CommandSubscribe{
		Topic: &name, Subscription: new("s"), SubType: &sharing, ConsumerId: &id,
		RequestId: request, InitialPosition: wire.CommandSubscribe_Earliest.Enum(),
	}
}

func (r *raw) subscribe(s *wire.CommandSubscribe) {
	r.t.Helper()
	r.send(wire.TypeSubscribe, s)
	r.next(wire.TypeSuccess)
}

func numbers(values ...uint64) (body []byte) {
	for i, value := range values {
		body = field.AppendNumber(body, uint64(i+1)<<3|field.Varint, value)
	}
	return body
}

func (r *raw) flow(consumer, permits uint64) {
	r.t.Helper()
	r.write(wire.AppendFrame(nil, wire.TypeFlow, numbers(consumer, permits), 0))
}

// ack acknowledges one entry, and returns the broker's answer.
func (r *raw) ack(consumer uint64, id *wire.MessageIdData) *wire.CommandAckResponse {
	r.t.Helper()
	encoded, err := id.MarshalVT()
	must(r.t, err)
	body := field.AppendBytes(numbers(consumer, 0), 3<<3|field.Delimited, encoded)
	r.write(wire.AppendFrame(nil, wire.TypeAck, field.AppendNumber(body, 8<<3|field.Varint, *request), 0))
	answer := new(wire.CommandAckResponse)
	r.expect(wire.TypeAckResponse, answer)
	return answer
}

func batch(count, size int) []byte {
	var b message.Builder
	for range count {
		b.Add(message.Message{Payload: make([]byte, size)})
	}
	return b.Finish("raw", 0, time.Now()).Body()
}

func sendFrame(producer, sequenceID uint64, payload []byte) []byte {
	return append(wire.AppendFrame(nil, wire.TypeSend, numbers(producer, sequenceID), len(payload)), payload...)
}

// fill publishes that many copies of a payload through a producer of its own.
func fill(t *testing.T, n *brokertest.Node, name string, entries int, payload []byte) {
	t.Helper()
	r := connect(t, n)
	defer r.socket.Close()
	r.openProducer(producerRequest(name, 0))
	for i := range entries {
		r.write(sendFrame(0, uint64(i), payload))
	}
	for range entries {
		r.next(wire.TypeSendReceipt)
	}
}

type delivery struct {
	id      *wire.MessageIdData
	unacked []uint64
	epoch   *uint64
}

func (r *raw) delivery() (d delivery) {
	r.t.Helper()
	d.id = new(wire.MessageIdData)
	for f := field.Scan(r.next(wire.TypeMessage).Body); f.Next(); {
		switch f.Tag >> 3 {
		case 2:
			must(r.t, d.id.UnmarshalVT(f.Bytes))
		case 4:
			d.unacked = append(d.unacked, f.Number)
		case 5:
			d.epoch = new(f.Number)
		}
	}
	return d
}

func openTopic(t *testing.T, n *brokertest.Node, text string) *topic.Topic {
	t.Helper()
	name, err := naming.ParseTopic(text)
	must(t, err)
	loaded, err := n.Topics.Open(brokertest.Context(t), name, false)
	must(t, err)
	return loaded
}

func waitForLog(t *testing.T, n *brokertest.Node, text string) {
	t.Helper()
	brokertest.Eventually(t, "the log says "+text, func() bool {
		for _, line := range n.Logs.All() {
			if strings.Contains(fmt.Sprint(line.ContextMap()), text) {
				return true
			}
		}
		return false
	})
}

func waitForMemoryRelease(t *testing.T, n *brokertest.Node) {
	t.Helper()
	brokertest.Eventually(t, "all memory is given back", func() bool {
		return n.Memory.Publishes.Used()+n.Memory.Reads.Used()+n.Memory.Stalled.Used() == 0
	})
}
