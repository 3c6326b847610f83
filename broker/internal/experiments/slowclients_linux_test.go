package experiments

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/brokertest/cable"
)

var natsServerPath = flag.String("nats-server", "",
	"the nats-server binary to compare with; by default the one that sidebyside installs")

// slowLoad is some clients that each read a backlog over a link of their own.
type slowLoad struct{ clients, size, rate int }

// slowReaders counts what the slow clients of one run went through.
type slowReaders struct{ received, closed atomic.Int64 }

// TestSlowClients has slow clients read large messages, while a fast one reads small ones from another stream.
func TestSlowClients(t *testing.T) {
	r := begin(t, "Slow clients", "Server", "Messages read", "Connections closed", "Fetch p50, ms", "Fetch p99, ms",
		"Publish to delivery p50, ms", "Publish to delivery p99, ms", "Peak MiB")
	weir, window := weirBinary(t), shrunk(10*time.Second)
	for _, load := range []slowLoad{{0, miB, 1e6}, {8, 4 * miB, 1e6}, {30, miB, 1e6}, {100, 5e6, 1e6}} {
		for _, server := range []string{"Weir, Pulsar", "Weir, NATS", "nats-server"} {
			if load.clients == 0 && server == "Weir, Pulsar" {
				continue
			}
			t.Run(fmt.Sprintf("%d/%s", load.clients, server), func(t *testing.T) {
				var p *process
				if server == "nats-server" {
					p = startNATSServer(t)
				} else {
					p = startProcesses(t, weir, 1, "--memory-limit", "128MiB")[0]
				}
				var readers slowReaders
				backlog := int(window.Seconds()*float64(load.rate))/load.size + 4
				start := load.prepareNATS
				if server == "Weir, Pulsar" {
					start = load.preparePulsar
				}
				fetches, delays := delaysBeside(t, p.nats, window, start(t, p, backlog, &readers))
				status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.running.Process.Pid))
				must(t, err)
				closed := readers.closed.Load()
				if server != "nats-server" { // A client learns of it only after it has read all that was sent.
					closed = max(closed, int64(p.metric("weir_evicted_connections_total")))
				}
				r.row("%d of %.1f MiB | %s | %d | %d | %.2f | %.1f | %.2f | %.1f | %.0f",
					load.clients, float64(load.size)/miB, server, readers.received.Load(), closed,
					fetches.percentile(50), fetches.percentile(99), delays.percentile(50), delays.percentile(99),
					p.numberAfter(status, "VmHWM:")*kiB/miB)
			})
		}
	}
}

func startNATSServer(t *testing.T) *process {
	path, dir := *natsServerPath, t.TempDir()
	if path == "" {
		cache, err := os.UserCacheDir()
		must(t, err)
		installed, _ := filepath.Glob(filepath.Join(cache, "weir", "nats-server-*", "nats-server"))
		if len(installed) == 0 {
			t.Skip("no nats-server: run sidebyside once, or pass -nats-server")
		}
		path = installed[len(installed)-1]
	}
	p := &process{t: t, name: "nats-server", logPath: filepath.Join(dir, "log"), nats: brokertest.FreeAddr(t)}
	config := filepath.Join(dir, "config")
	text := fmt.Appendf(nil, "listen: %q\nmax_payload: 5MB\njetstream { store_dir: %q }\n", p.nats, dir)
	must(t, os.WriteFile(config, text, 0o644))
	p.command = []string{path, "--config", config}
	p.start()
	t.Cleanup(p.kill)
	brokertest.Eventually(t, "nats-server listens", func() bool {
		socket, err := net.Dial("tcp", p.nats)
		return err == nil && socket.Close() == nil
	})
	return p
}

func dialJetStream(t *testing.T, addr string, options ...nats.Option) jetstream.JetStream {
	conn, err := nats.Connect(addr, options...)
	must(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	must(t, err)
	return js
}

func (l slowLoad) link(t *testing.T, target string) string {
	link := cable.New(t)
	link.Plug(target)
	link.Throttle(l.rate)
	return link.Addr()
}

// prepareNATS stores a backlog and connects the slow clients. They begin to read when start is called.
func (l slowLoad) prepareNATS(t *testing.T, p *process, backlog int, readers *slowReaders) (start func()) {
	js, link := dialJetStream(t, p.nats), l.link(t, p.nats)
	_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "large"})
	must(t, err)
	for range backlog {
		_, err := js.Publish(t.Context(), "large", make([]byte, l.size))
		must(t, err)
	}
	consumers := make([]jetstream.Consumer, l.clients)
	for i := range consumers {
		js := dialJetStream(t, link, nats.DisconnectErrHandler(func(*nats.Conn, error) { readers.closed.Add(1) }))
		consumers[i], err = js.CreateConsumer(t.Context(), "large", jetstream.ConsumerConfig{Durable: fmt.Sprint(i)})
		must(t, err)
	}
	return func() {
		for _, consumer := range consumers {
			reading, err := consumer.Consume(func(m jetstream.Msg) {
				readers.received.Add(1)
				_ = m.Ack() // It fails only on a connection that is counted as closed.
			})
			must(t, err)
			t.Cleanup(reading.Stop)
		}
	}
}

func (l slowLoad) preparePulsar(t *testing.T, p *process, backlog int, readers *slowReaders) (start func()) {
	name, link := topicName(defaultNamespace, 0), l.link(t, p.pulsar)
	sessions := make([]session, l.clients)
	for i := range sessions {
		c := mustDial(t, link)
		var err error
		sessions[i], err = c.subscribe(name, fmt.Sprint(i), true, func(s session, id []byte) {
			readers.received.Add(1)
			s.consumed(id, 1)
		})
		must(t, err)
		go func() {
			<-c.ended
			readers.closed.Add(1)
		}()
	}
	must(t, mustProduce(t, p.pulsar, name).fill(backlog, batch(1, l.size)))
	return func() {
		for _, s := range sessions {
			s.flow(1000)
		}
	}
}

// delaysBeside calls start, and then times a fast client 100 times a second: how long it takes to fetch a stored
// message, and how long a new one takes from its publish to its delivery. On Weir the second includes a sync.
func delaysBeside(t *testing.T, addr string, window time.Duration, start func()) (fetches, delays *timings) {
	const interval = 10 * time.Millisecond
	fetches, delays = new(timings), new(timings)
	js, began := dialJetStream(t, addr), time.Now()
	stored, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "stored"})
	must(t, err)
	each(t, 2*int(window/interval), 64, func(int) error {
		_, err := js.Publish(t.Context(), "stored", make([]byte, 100))
		return err
	})
	fetcher, err := stored.CreateConsumer(t.Context(), jetstream.ConsumerConfig{AckPolicy: jetstream.AckNonePolicy})
	must(t, err)
	stream, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "small"})
	must(t, err)
	consumer, err := stream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{AckPolicy: jetstream.AckNonePolicy})
	must(t, err)
	reading, err := consumer.Consume(func(m jetstream.Msg) {
		delays.add(time.Since(began) - time.Duration(binary.BigEndian.Uint64(m.Data())))
	})
	must(t, err)
	defer reading.Stop()

	start()
	sent := 0
	stop := every(interval, func() {
		sent++
		stamp := binary.BigEndian.AppendUint64(nil, uint64(time.Since(began)))
		err = errors.Join(err, js.Conn().Publish("small", stamp))
	})
	var fetchErr error
	stopFetching := every(interval, func() {
		asked := time.Now()
		_, err := fetcher.Next()
		fetchErr = errors.Join(fetchErr, err)
		fetches.add(time.Since(asked))
	})
	time.Sleep(window)
	stop()
	stopFetching()
	must(t, errors.Join(err, fetchErr))
	brokertest.Eventually(t, "the fast client has all", func() bool { return delays.count() >= sent })
	return fetches, delays
}
