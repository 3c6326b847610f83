package pulsar_test

import (
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// lossyLinks stand between clients and nodes, and can lose what the nodes answer. That makes a
// stock client send again what is stored already.
type lossyLinks struct {
	losing atomic.Bool

	mu      sync.Mutex
	sockets []net.Conn
}

// inFrontOf returns the option that makes a node advertise a link of its own.
func (l *lossyLinks) inFrontOf(t *testing.T) brokertest.Option {
	return func(n *brokertest.Node) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		t.Cleanup(func() { listener.Close(); l.cut() })
		n.Config.AdvertisePulsar = listener.Addr().String()
		go func(addr string) {
			for {
				client, err := listener.Accept()
				if err != nil {
					return
				}
				go l.carry(client, addr)
			}
		}(n.Config.PulsarAddr)
	}
}

func (l *lossyLinks) carry(client net.Conn, addr string) {
	defer client.Close()
	node, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer node.Close()
	l.mu.Lock()
	l.sockets = append(l.sockets, client)
	l.mu.Unlock()
	go func() {
		_, _ = io.Copy(node, client)
		node.Close()
	}()
	for buffer, lost := make([]byte, 64<<10), false; ; {
		n, err := node.Read(buffer)
		lost = lost || l.losing.Load()
		if !lost {
			_, _ = client.Write(buffer[:n])
		}
		if err != nil {
			return
		}
	}
}

// cut breaks every connection, and lets new ones work.
func (l *lossyLinks) cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.losing.Store(false)
	for _, socket := range l.sockets {
		socket.Close()
	}
	l.sockets = nil
}

func setDeduplication(t *testing.T, n *brokertest.Node, on bool) {
	t.Helper()
	must(t, n.Group.Propose(brokertest.Context(t),
		metadata.UpdatePolicies{Target: metadata.DefaultNamespace, Set: metadata.Policies{Deduplication: &on}}))
}

// ownedTopic returns a topic from whichever running node serves it.
func ownedTopic(t *testing.T, nodes brokertest.Cluster, text string) (*topic.Topic, *brokertest.Node) {
	t.Helper()
	name, err := naming.ParseTopic(text)
	must(t, err)
	for deadline := time.Now().Add(brokertest.Timeout); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		for _, n := range nodes {
			if loaded, err := n.Topics.Open(brokertest.Context(t), name, false); err == nil {
				return loaded, n
			}
		}
	}
	t.Fatalf("no node serves topic %s", name)
	return nil, nil
}

// sentMessages sends through a stock producer, and keeps the receipts.
type sentMessages struct {
	t        *testing.T
	producer pulsar.Producer
	waiting  atomic.Int64

	mu       sync.Mutex
	receipts map[string][]pulsar.MessageID // by payload
}

func newSentMessages(t *testing.T, producer pulsar.Producer) *sentMessages {
	return &sentMessages{t: t, producer: producer, receipts: map[string][]pulsar.MessageID{}}
}

func (s *sentMessages) send(m *pulsar.ProducerMessage) {
	s.waiting.Add(1)
	s.producer.SendAsync(s.t.Context(), m, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if err != nil {
			id = nil
		}
		s.receipts[string(m.Payload)] = append(s.receipts[string(m.Payload)], id)
		s.waiting.Add(-1)
	})
}

func (s *sentMessages) waitForReceipts() {
	s.t.Helper()
	brokertest.Eventually(s.t, "every message to "+s.producer.Topic()+" has a receipt",
		func() bool { return s.waiting.Load() == 0 })
}

// expectEachOnce reads the topic to its end. Each payload must be there once, and a receipt must
// name that message or none.
func (s *sentMessages) expectEachOnce(client pulsar.Client, decryption *pulsar.MessageDecryptionInfo) {
	t, name := s.t, s.producer.Topic()
	t.Helper()
	send(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: name}),
		&pulsar.ProducerMessage{Payload: []byte("end")})
	consumer := brokertest.Consumer(t, client,
		pulsar.ConsumerOptions{Topic: name, SubscriptionName: "check", Decryption: decryption})
	defer consumer.Close()
	place := func(id pulsar.MessageID) int64 { return id.EntryID() + int64(max(id.BatchIdx(), 0)) }
	stored, copies := map[string]bool{}, 0
	for m := receive(t, consumer); string(m.Payload()) != "end"; m = receive(t, consumer) {
		payload := string(m.Payload())
		stored[payload] = true
		copies++
		for _, id := range s.receipts[payload] {
			if id == nil || id.EntryID() >= 0 && place(id) != place(m.ID()) {
				t.Fatalf("%s: message %.20q has the id %v and the receipt %v", name, payload, m.ID(), id)
			}
		}
	}
	for payload := range stored {
		if s.receipts[payload] == nil {
			t.Errorf("%s: message %.20q was never sent", name, payload)
		}
	}
	if len(stored) != len(s.receipts) || copies != len(stored) {
		t.Errorf("%s: %d messages have receipts; %d of them are stored, in %d copies",
			name, len(s.receipts), len(stored), copies)
	}
}

// sendIDs sends one batch, or single messages, through a new producer named p.
func sendIDs(t *testing.T, client pulsar.Client, options pulsar.ProducerOptions, text string, ids ...int64) {
	t.Helper()
	options.Topic, options.Name, options.BatchingMaxPublishDelay = "t", "p", time.Hour
	sent := newSentMessages(t, brokertest.Producer(t, client, options))
	defer sent.producer.Close()
	for _, id := range ids {
		sent.send(&pulsar.ProducerMessage{Payload: fmt.Append(nil, text, id), SequenceID: new(id)})
	}
	must(t, sent.producer.FlushWithCtx(brokertest.Context(t)))
	sent.waitForReceipts()
}

func expectStored(t *testing.T, n *brokertest.Node, want int64) {
	t.Helper()
	if _, end := openTopic(t, n, "t").View().Bounds(); end != want {
		t.Fatalf("the topic has had %d messages, want %d", end, want)
	}
}
