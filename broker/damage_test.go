package broker_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/store"
)

const victim = "the message whose bit is flipped"

// findVictim returns the first of a node's files that holds the victim, the place in it, and its content.
func findVictim(t *testing.T, n *brokertest.Node, pattern string) (path string, at int, content []byte) {
	t.Helper()
	for _, path := range must(filepath.Glob(filepath.Join(n.Config.DataDir, pattern))) {
		content := must(os.ReadFile(path))
		if at := bytes.Index(content, []byte(victim)); at >= 0 {
			return path, at, content
		}
	}
	t.Fatalf("no file %s of %s has the message", pattern, n.Config.NodeID)
	return "", 0, nil
}

// crashAndDamageLastWrite stops a node and leaves its journal as a crash right after the victim's
// receipt would have, with one bit of the victim flipped.
func crashAndDamageLastWrite(t *testing.T, n *brokertest.Node) {
	t.Helper()
	n.Kill()
	path, at, content := findVictim(t, n, "journal/journal-?")
	content[at] ^= 1
	clear(content[(at/4096+1)*4096:]) // The victim's group is one block.
	succeeds(t, "damage", os.WriteFile(path, content, 0o600))
}

func smallJournal(n *brokertest.Node) {
	n.Hooks.Store = func(c *store.Config) { c.JournalFileBytes, c.ScrubRest = 512<<10, 100*time.Millisecond }
}

func sendText(t *testing.T, producer pulsar.Producer, text string) pulsar.MessageID {
	t.Helper()
	return must(producer.Send(brokertest.Context(t), &pulsar.ProducerMessage{Payload: []byte(text)}))
}

func requireNoDamage(t *testing.T, n *brokertest.Node) {
	t.Helper()
	brokertest.Eventually(t, "the store has checked all that was in doubt", func() bool {
		s := n.Store.Stats()
		return s.TornLedgers == 0 && s.DamagedSegments == 0 && !n.Store.Health().InDoubt
	})
	succeeds(t, "close", n.Close())
	if found := must(broker.Inspect(n.Config)); len(found.Damage) > 0 {
		t.Errorf("the inspection found %+v", found.Damage)
	}
}

func TestDamagedLastWriteIsReportedAndItsIDIsNotReused(t *testing.T) {
	for _, before := range []int{0, 5} {
		t.Run(fmt.Sprint("after ", before, " messages"), func(t *testing.T) {
			t.Parallel()
			n := brokertest.Start(t, smallJournal)
			options := pulsar.ConsumerOptions{Topic: durableTopic, SubscriptionName: "s", AckWithResponse: true}
			client := brokertest.PulsarClient(t, n.PulsarURL())
			brokertest.Consumer(t, client, options).Close()
			producer := brokertest.Producer(t, client,
				pulsar.ProducerOptions{Topic: durableTopic, DisableBatching: true})
			brokertest.Publish(t, producer, 0, before)
			lost := sendText(t, producer, victim)
			client.Close()
			crashAndDamageLastWrite(t, n)

			found := must(broker.Inspect(n.Config))
			if len(found.Damage) != 1 || !slices.Equal(found.Damage[0].Topics, []string{durableTopic}) {
				t.Fatalf("the inspection found %+v", found)
			}
			n.Restart()
			client = brokertest.PulsarClient(t, n.PulsarURL())
			producer = brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic})
			if id := sendText(t, producer, brokertest.Payload(before)); id.EntryID() <= lost.EntryID() {
				t.Errorf("the next message has id %v, and the lost one had %v", id, lost)
			}
			for _, text := range []string{"last write is torn or damaged", "sequences are skipped"} {
				if n.Logs.FilterMessageSnippet(text).Len() != 1 {
					t.Errorf("the log doesn't say %q once", text)
				}
			}

			backlog := func() int64 { return durableStats(t, n).Subscriptions[0].Backlog }
			if stats := durableStats(t, n); stats.Messages != int64(before+1) || backlog() != int64(before+1) {
				t.Errorf("the topic has %d messages and a backlog of %d, want %d", stats.Messages, backlog(), before+1)
			}
			consumer := brokertest.Consumer(t, client, options)
			for _, message := range brokertest.Expect(t, consumer, 0, before+1) {
				succeeds(t, "ack", consumer.Ack(message))
			}
			if backlog() != 0 {
				t.Errorf("a backlog of %d is left", backlog())
			}
			client.Close()
			requireNoDamage(t, n)
		})
	}
}

func TestStreamGoesOnAfterADamagedLastWrite(t *testing.T) {
	for _, before := range []int{0, 3} {
		t.Run(fmt.Sprint("after ", before, " messages"), func(t *testing.T) {
			t.Parallel()
			n, ctx := brokertest.Start(t, smallJournal), brokertest.Context(t)
			js := fixtureJetStream(t, n)
			publish := func(from, to int) {
				for i := from; i < to; i++ {
					must(js.Publish(ctx, "events", []byte(brokertest.Payload(i))))
				}
			}
			stream := must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "events", MaxMsgs: 5}))
			must(stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "worker"}))
			publish(0, before)
			lost := must(js.Publish(ctx, "events", []byte(victim))).Sequence
			crashAndDamageLastWrite(t, n)
			n.Restart()

			js = fixtureJetStream(t, n)
			publish(before, 5)
			stream = must(js.Stream(ctx, "events"))
			worker := must(stream.Consumer(ctx, "worker"))
			held, pending := stream.CachedInfo().State.Msgs, worker.CachedInfo().NumPending
			if held != 5 || pending != 5 {
				t.Errorf("the stream has %d messages, and %d are pending; want 5", held, pending)
			}
			for i := range 5 {
				message := must(worker.Next(jetstream.FetchMaxWait(brokertest.Timeout)))
				sequence := must(message.Metadata()).Sequence.Stream
				if string(message.Data()) != brokertest.Payload(i) || sequence == lost {
					t.Fatalf("message %d is %q, at sequence %d", i, message.Data(), sequence)
				}
				succeeds(t, "ack", message.DoubleAck(ctx))
			}
			publish(5, 9) // The limit moves the start of the stream across the gap.
			state := must(stream.Info(ctx)).State
			first := must(stream.GetMsg(ctx, state.FirstSeq))
			if state.Msgs != 5 || string(first.Data) != brokertest.Payload(4) {
				t.Errorf("the stream has %d messages, from %q on", state.Msgs, first.Data)
			}
		})
	}
}

func TestDamagedLastWriteIsReportedAtVersion1(t *testing.T) {
	n := brokertest.Start(t, brokertest.AtVersion1, smallJournal)
	client := brokertest.PulsarClient(t, n.PulsarURL())
	sendText(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic}), victim)
	client.Close()
	crashAndDamageLastWrite(t, n)
	if found := must(broker.Inspect(n.Config)); len(found.Damage) != 1 || found.StoreFormat != 1 {
		t.Fatalf("the inspection found %+v", found)
	}
	n.Restart()
	if n.Logs.FilterMessageSnippet("last write is torn or damaged").Len() != 1 ||
		n.Store.Stats().Format != store.Format1 {
		t.Errorf("nothing was logged, or the store writes format %d", n.Store.Stats().Format)
	}
}

// damageASegment publishes until the victim is in a segment of a running node, and flips a bit of it there.
func damageASegment(t *testing.T, url string, n *brokertest.Node) {
	client := brokertest.PulsarClient(t, url)
	defer client.Close()
	brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: durableTopic, SubscriptionName: "s"}).Close()
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic})
	sendText(t, producer, victim)
	brokertest.Eventually(t, "a segment is written", func() bool {
		sendText(t, producer, strings.Repeat("x", 100<<10))
		return n.Store.Stats().Segments > 0
	})
	path, at, content := findVictim(t, n, "segments/*.seg")
	f := must(os.OpenFile(path, os.O_WRONLY, 0))
	defer f.Close()
	must(f.WriteAt([]byte{content[at] ^ 1}, int64(at)))
}

func fetchPage(t *testing.T, n *brokertest.Node, path string) string {
	response, err := http.Get(n.HTTPURL() + path)
	succeeds(t, "get "+path, err)
	defer response.Body.Close()
	return string(must(io.ReadAll(response.Body)))
}

func TestScrubMendsABitThatNobodyReads(t *testing.T) {
	brokertest.Slow(t, "it starts several clusters")
	for name, options := range map[string][]brokertest.Option{
		"version 1": {brokertest.AtVersion1, smallJournal}, "version 2": {smallJournal},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := brokertest.StartCluster(t, 3, options...)
			damageASegment(t, c.PulsarURL(), c[1])
			brokertest.Eventually(t, "the segment is mended", func() bool {
				return strings.Contains(fetchPage(t, c[1], "/metrics"), "weir_store_mended_segments_total 1\n")
			})
			if c[1].Logs.FilterMessageSnippet("in doubt").Len() == 0 {
				t.Error("the damage wasn't logged")
			}
			requireNoDamage(t, c[1])
			findVictim(t, c[1], "*/*") // The node has a good copy again.
		})
	}
}

func TestScrubOfASingleNodeReportsWhatItCannotMend(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	n := brokertest.Start(t, smallJournal)
	damageASegment(t, n.PulsarURL(), n)
	brokertest.Eventually(t, "health names the topic", func() bool {
		lost := n.Ledgers.Health().Lost
		return len(lost) == 1 && lost[0].Topic == durableTopic
	})
	brokertest.Eventually(t, "the cluster's problems include it", func() bool {
		page := fetchPage(t, n, "/weir/v1/cluster")
		return strings.Contains(page, "is damaged") && strings.Contains(page, durableTopic)
	})
}
