package experiments

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
)

func ignore(session, []byte) {}

// useTopic leaves a topic with one durable subscription, one message and no client.
func useTopic(c *client, topic string, payload []byte) error {
	consumer, err := c.subscribe(topic, "s", true, ignore)
	if err != nil {
		return err
	}
	producer, err := c.producer(topic)
	if err != nil {
		return err
	}
	return errors.Join(producer.fill(1, payload), producer.leave(), consumer.leave())
}

func TestTopics(t *testing.T) {
	r := begin(t, "Topics", "Made in", "CPU a topic", "Live a topic", "Resident a topic", "Idle CPU",
		"Ready after `kill -9`", "First publish")
	weir, payload := weirBinary(t), batch(1, 128)
	bySize(t, []int{10_000, 100_000}, func(t *testing.T, size int) {
		topics, node := shrunk(size), startProcesses(t, weir, 1, "--memory-limit", "256MiB")[0]
		c, empty, count := mustDial(t, node.pulsar), node.memory(), float64(topics)
		profiled := node.profile("create", time.Duration(topics)*250*time.Microsecond)
		started, cpu := time.Now(), node.cpu()
		each(t, topics, 500, func(i int) error { return useTopic(c, topicName(defaultNamespace, i), payload) })
		took, cpu := time.Since(started), node.cpu()-cpu
		profiled()
		time.Sleep(shrunk(2 * time.Second)) // for the last splits and rates
		// The window is as long as the pause between two scans of the ledgers, so that it holds one.
		idle := idleCPU(time.Duration(topics)*250*time.Microsecond+shrunk(500*time.Millisecond), node)[0]
		full := node.memory()
		if loaded := node.metric("weir_topics"); loaded != count {
			t.Fatalf("%.0f topics are loaded, not %d", loaded, topics)
		}
		ready := node.restart()
		started = time.Now()
		must(t, mustProduce(t, node.pulsar, topicName(defaultNamespace, topics-1)).fill(1, payload))
		r.row("%d | %.1f s | %.0f µs | %.1f KiB | %.1f KiB | %.1f ms/s | %.2f s | %.0f ms", topics, took.Seconds(),
			1000*millis(cpu)/count, (full.live-empty.live)/kiB/count, (full.resident-empty.resident)/kiB/count,
			idle, ready.Seconds(), millis(time.Since(started)))
	})
}

// A connector opens connection i, and returns a function that makes one round trip on it.
type connector func(t *testing.T, node *process, i int) (roundTrip func() error, err error)

// connectPulsar has a producer on one of 100 topics, and waits for a receipt.
func connectPulsar(t *testing.T, node *process, i int) (func() error, error) {
	c, err := dial(t, node.pulsar)
	if err != nil {
		return nil, err
	}
	producer, err := c.producer(topicName(defaultNamespace, i%100))
	payload := batch(1, 128)
	return func() error { return producer.fill(1, payload) }, err
}

// connectNATS has a subscription of its own, and waits for what it publishes there.
func connectNATS(t *testing.T, node *process, i int) (func() error, error) {
	socket, err := net.Dial("tcp", node.nats)
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { socket.Close() })
	in, payload := bufio.NewReader(socket), strings.Repeat("x", 128)
	exchange := func(request, answer string) error {
		_ = socket.SetDeadline(time.Now().Add(brokertest.Timeout)) // on a dead socket the write fails too
		_, err := socket.Write([]byte(request))
		for line := ""; err == nil && line != answer; {
			line, err = in.ReadString('\n')
		}
		return err
	}
	return func() error { return exchange(fmt.Sprintf("PUB own.%d 128\r\n%s\r\n", i, payload), payload+"\r\n") },
		exchange(fmt.Sprintf("CONNECT {\"verbose\":false}\r\nSUB own.%d 1\r\nPING\r\n", i), "PONG\r\n")
}

func TestConnections(t *testing.T) {
	r := begin(t, "Protocol", "Connections", "Opened in", "Live each", "Resident each", "Idle CPU", "CPU a round trip")
	weir := weirBinary(t)
	for _, protocol := range []struct {
		name    string
		connect connector
	}{{"Pulsar", connectPulsar}, {"NATS", connectNATS}} {
		t.Run(protocol.name, func(t *testing.T) {
			bySize(t, []int{1000, 10_000}, func(t *testing.T, size int) {
				node := startProcesses(t, weir, 1, "--memory-limit", "256MiB")[0]
				trips, empty, started := make([]func() error, shrunk(size)), node.memory(), time.Now()
				each(t, len(trips), 100, func(i int) (err error) {
					trips[i], err = protocol.connect(t, node, i)
					return err
				})
				took, rounds := time.Since(started), shrunk(100_000)
				profiled, cpu := node.profile("trips", time.Second), node.cpu()
				for range rounds / len(trips) {
					each(t, len(trips), 100, func(i int) error { return trips[i]() })
				}
				cpu = node.cpu() - cpu
				profiled()
				idle := idleCPU(shrunk(2*time.Second), node)[0]
				full, count := node.memory(), float64(len(trips))
				r.row("%s | %d | %.2f s | %.1f KiB | %.1f KiB | %.1f ms/s | %.1f µs", protocol.name, len(trips),
					took.Seconds(), (full.live-empty.live)/kiB/count, (full.resident-empty.resident)/kiB/count,
					idle, 1000*millis(cpu)/float64(rounds))
			})
		})
	}
}

func TestSubscriptions(t *testing.T) {
	r := begin(t, "Subscriptions", "Made in", "Live each", "Entries delivered", "Took", "CPU a delivery",
		"Peak resident")
	const connections, perEntry = 10, 10
	weir, topic, payload, entries := weirBinary(t), topicName(defaultNamespace, 0), batch(perEntry, 128), shrunk(1000)
	bySize(t, []int{100, 1000}, func(t *testing.T, size int) {
		subscriptions, node := shrunk(size), startProcesses(t, weir, 1, "--memory-limit", "256MiB")[0]
		producer, clients := mustProduce(t, node.pulsar, topic), make([]*client, connections)
		for i := range clients {
			clients[i] = mustDial(t, node.pulsar)
		}
		var delivered atomic.Int64
		empty, started := node.memory(), time.Now()
		each(t, subscriptions, 100, func(i int) error {
			c := clients[i%connections]
			consumer, err := c.subscribe(topic, fmt.Sprint("s", i), true, func(s session, id []byte) {
				s.consumed(id, perEntry)
				delivered.Add(1)
			})
			consumer.flow(1000)
			return err
		})
		made, full := time.Since(started), node.memory()
		profiled, started, cpu := node.profile("deliver", time.Second), time.Now(), node.cpu()
		for range entries {
			must(t, producer.fill(1, payload))
		}
		total := entries * subscriptions
		brokertest.Eventually(t, "all is delivered and acknowledged", func() bool {
			return delivered.Load() == int64(total) && node.metric("weir_backlog_messages") == 0
		})
		took, cpu := time.Since(started), node.cpu()-cpu
		profiled()
		r.row("%d | %.0f ms | %.1f KiB | %d | %.1f s | %.1f µs | %.0f MiB", subscriptions, millis(made),
			(full.live-empty.live)/kiB/float64(subscriptions), total, took.Seconds(),
			1000*millis(cpu)/float64(total), node.memory().peak/miB)
	})
}

func TestBacklog(t *testing.T) {
	r := begin(t, "Backlog", "Written at", "Peak resident, writing", "Ready after `kill -9`", "First delivery",
		"Live after the restart", "Read at", "Peak resident, reading")
	const perEntry = 100
	weir, topic, payload := weirBinary(t), topicName(defaultNamespace, 0), batch(perEntry, 1000)
	bySize(t, []int{1, 10}, func(t *testing.T, gigabytes int) {
		entries, node := shrunk(gigabytes*10_000), startProcesses(t, weir, 1, "--memory-limit", "256MiB")[0]
		megabytes := float64(entries) / 10
		producer := mustProduce(t, node.pulsar, topic)
		_, err := producer.subscribe(topic, "s", true, ignore)
		must(t, err)
		started := time.Now()
		must(t, producer.fill(entries, payload))
		writing, written := time.Since(started), node.memory()
		// The kill must find the journal and the write cache in use.
		must(t, producer.fill(shrunk(1000), payload))
		ready := node.restart()

		restarted, delivered, first, all := node.memory(), 0, time.Duration(0), make(chan error, 1)
		started = time.Now()
		consumer, err := mustDial(t, node.pulsar).subscribe(topic, "s", true, func(s session, id []byte) {
			s.consumed(id, perEntry)
			delivered++
			switch delivered {
			case 1:
				first = time.Since(started)
			case entries + shrunk(1000):
				all <- nil
			}
		})
		must(t, err)
		consumer.flow(10_000)
		must(t, consumer.waitForResult(all))
		reading := time.Since(started)
		r.row("%.0f GB | %.0f MB/s | %.0f MiB | %.2f s | %.0f ms | %.0f MiB | %.0f MB/s | %.0f MiB",
			megabytes/1000, megabytes/writing.Seconds(), written.peak/miB, ready.Seconds(), millis(first),
			restarted.live/miB, float64(delivered)/10/reading.Seconds(), node.memory().peak/miB)
	})
}
