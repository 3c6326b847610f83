package broker_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/naming"
)

func leastMemory(n *brokertest.Node) { n.Config.MemoryLimit = 16 << 20 }

// watchPeak samples a share until the function that it returns is called.
func watchPeak(share *budget.Share) (peak func() int64) {
	stop, result := make(chan struct{}), make(chan int64)
	go func() {
		for most := int64(0); ; most = max(most, share.Used()) {
			select {
			case <-stop:
				result <- most
				return
			case <-time.After(100 * time.Microsecond):
			}
		}
	}()
	return func() int64 {
		close(stop)
		return <-result
	}
}

func awaitEmptyShares(t *testing.T, n *brokertest.Node) {
	for i, share := range n.Memory.Shares() {
		brokertest.Eventually(t, fmt.Sprint("share ", i, " is empty"), func() bool { return share.Used() == 0 })
	}
}

func httpBody(method, url string, body []byte) (status int, answer []byte, err error) {
	request, err := http.NewRequest(method, url, bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	answer, err = io.ReadAll(response.Body)
	return response.StatusCode, answer, err
}

func sendAll(t *testing.T, n *brokertest.Node, options pulsar.ProducerOptions, count, size int) {
	producer := brokertest.Producer(t, brokertest.PulsarClient(t, n.PulsarURL()), options)
	for range count {
		_, err := producer.Send(brokertest.Context(t), &pulsar.ProducerMessage{Payload: make([]byte, size)})
		if err != nil {
			t.Fatal(err)
		}
	}
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestTinyPublishesInFlightCountForWhatTheyTake(t *testing.T) {
	const count = 20_000
	cluster, disks := brokertest.StartClusterOnSlowDisks(t, 1)
	n, share := cluster[0], cluster[0].Memory.Publishes
	sendAll(t, n, pulsar.ProducerOptions{Topic: "t"}, 1, 1) // This opens a ledger.
	loaded, err := n.Topics.Open(brokertest.Context(t), "persistent://public/default/t", false)
	if err != nil {
		t.Fatal(err)
	}
	disks[n].Delay(brokertest.Timeout)
	before, l := liveHeap(), loaded.Lock()
	var b message.Builder
	for range count {
		b.Add(message.Message{})
		e := b.Finish("p", 0, time.Now())
		share.Force(int64(len(e)))
		l.Appends.Add(e, func(error) {})
	}
	l.Unlock()
	if live, counted := liveHeap()-before, share.Used(); live > counted*3/2 {
		t.Errorf("a publish takes %d bytes, and counts as %d", live/count, counted/count)
	}
	disks[n].Delay(0)
	awaitEmptyShares(t, n)
}

func TestLargeMessagesToManyReadersWaitForMemory(t *testing.T) {
	t.Parallel()
	const readers, count, size = 16, 3, 2 << 20
	n := brokertest.Start(t, leastMemory)
	client := brokertest.PulsarClient(t, n.PulsarURL())
	var consumers []pulsar.Consumer
	for i := range readers {
		options := pulsar.ConsumerOptions{Topic: "t", SubscriptionName: fmt.Sprint("s", i)}
		consumers = append(consumers, brokertest.Consumer(t, client, options))
	}
	peak := watchPeak(n.Memory.Reads)
	sendAll(t, n, pulsar.ProducerOptions{Topic: "t", DisableBatching: true}, count, size)
	for _, consumer := range consumers {
		for range count {
			if m, err := consumer.Receive(brokertest.Context(t)); err != nil || len(m.Payload()) != size {
				t.Fatal(err)
			}
		}
	}
	// An entry counts twice for a moment: as a read, and as a delivery.
	if got := peak(); got < size || got > n.Memory.Reads.Limit()+5*size/2 {
		t.Errorf("reads held %d bytes of a share of %d", got, n.Memory.Reads.Limit())
	}
	awaitEmptyShares(t, n)
}

func TestCompressedBatchesForManyReadersAreUnpackedInTurn(t *testing.T) {
	t.Parallel()
	const readers, count, size = 6, 2, 900 << 10
	n, ctx := brokertest.Start(t, leastMemory), brokertest.Context(t)
	conn, err := nats.Connect(n.NATSURL())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	js, _ := jetstream.New(conn)
	stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "s"})
	if err != nil {
		t.Fatal(err)
	}
	sendAll(t, n, pulsar.ProducerOptions{Topic: "s", CompressionType: pulsar.ZSTD}, count, size)

	ways := map[string]func(i int) (int, error){
		"pull": func(i int) (int, error) {
			config := jetstream.ConsumerConfig{FilterSubject: []string{"", "s"}[i%2]}
			consumer, err := stream.CreateConsumer(ctx, config)
			if err != nil {
				return 0, err
			}
			m, err := consumer.Next(jetstream.FetchMaxWait(brokertest.Timeout))
			if err != nil {
				return 0, err
			}
			return len(m.Data()), nil
		},
		"get": func(i int) (int, error) {
			m, err := stream.GetLastMsgForSubject(ctx, "s")
			if err != nil {
				return 0, err
			}
			return len(m.Data), nil
		},
		"listing": func(i int) (int, error) {
			var list []struct{ Payload []byte }
			const path = "/weir/v1/topics/persistent/public/default/s/messages?count=1&from="
			_, body, err := httpBody(http.MethodGet, fmt.Sprint(n.HTTPURL(), path, i%count), nil)
			if err != nil || json.Unmarshal(body, &list) != nil {
				return 0, fmt.Errorf("%.100s: %w", body, err)
			}
			return len(list[0].Payload), nil
		},
	}
	unpacking, answers := watchPeak(n.Memory.Unpacking), watchPeak(n.Memory.HTTP)
	var running sync.WaitGroup
	for name, read := range ways {
		for i := range readers {
			running.Go(func() {
				if got, err := read(i); got != size {
					t.Errorf("a %s gives %d bytes: %v", name, got, err)
				}
			})
		}
	}
	running.Wait()
	if got := unpacking(); got < size || got >= 2*size {
		t.Errorf("unpacking held %d bytes, and has room for one batch of %d", got, size)
	}
	if got := answers(); got >= 2*size {
		t.Errorf("HTTP answers held %d bytes, and have room for one", got)
	}
	awaitEmptyShares(t, n)
}

func TestLargeNATSMessagesWaitForMemoryAndASlowOneGivesWay(t *testing.T) {
	brokertest.Slow(t, "it takes seconds")
	t.Parallel()
	const size = 1 << 20 // The share has room for one.
	n := brokertest.Start(t, leastMemory)
	conn, err := nats.Connect(n.NATSURL())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	messages, _ := conn.SubscribeSync("s")
	_ = conn.Flush()
	peak := watchPeak(n.Memory.Arrivals)
	payload := bytes.Repeat([]byte("0123456789abcdef"), size/16)
	frame := fmt.Appendf(nil, "CONNECT {\"verbose\":false}\r\nPUB s %d\r\n%s\r\n", size, payload)
	send := func(part []byte) net.Conn {
		socket, err := net.Dial("tcp", n.Config.NATSAddr)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { socket.Close() })
		go socket.Write(part) //nolint:errcheck // A failed write shows as a message that doesn't come.
		return socket
	}
	expect := func(count int) {
		for range count {
			if m, err := messages.NextMsg(brokertest.Timeout); err != nil || !bytes.Equal(m.Data, payload) {
				t.Fatalf("a message is missing or changed: %v", err)
			}
		}
	}
	// The Stalled share has room for one of these, and the others go to the spill file.
	slow := []net.Conn{send(frame[:size/2]), send(frame[:size/2]), send(frame[:size/2])}
	brokertest.Eventually(t, "the slow messages have given way", func() bool {
		return n.Memory.Stalled.Used() >= size && n.Memory.Arrivals.Used() == 0
	})
	for range 2 {
		send(frame)
	}
	expect(2)
	for _, socket := range slow {
		if _, err := socket.Write(frame[size/2:]); err != nil {
			t.Fatal(err)
		}
		expect(1)
	}
	if got := peak(); got < size || got > n.Memory.Arrivals.Limit() {
		t.Errorf("arrivals held %d bytes of a share of %d", got, n.Memory.Arrivals.Limit())
	}
	awaitEmptyShares(t, n)
}

func TestOnlyLargeHTTPBodiesWaitForMemory(t *testing.T) {
	t.Parallel()
	n := brokertest.Start(t, leastMemory)
	sendAll(t, n, pulsar.ProducerOptions{Topic: "t"}, 1, 100<<10)
	share := n.Memory.HTTP
	share.Force(share.Limit())
	listing := n.HTTPURL() + "/weir/v1/topics/persistent/public/default/t/messages?timeout=1"
	status, body, _ := httpBody(http.MethodGet, listing, nil)
	if status != http.StatusServiceUnavailable || !strings.Contains(string(body), "--memory-limit") {
		t.Errorf("a large answer without room gives %d: %.200s", status, body)
	}
	tenant := n.HTTPURL() + "/admin/v2/tenants/"
	if status, body, _ := httpBody(http.MethodPut, tenant+"small", []byte("{}")); status != http.StatusNoContent {
		t.Errorf("a small request gives %d: %s", status, body)
	}
	done := make(chan int)
	go func() {
		status, _, _ := httpBody(http.MethodPut, tenant+"large", []byte("{}"+strings.Repeat(" ", 100<<10)))
		done <- status
	}()
	brokertest.Eventually(t, "the large body waits", func() bool { return !share.TryAcquire(0) })
	share.Release(share.Limit())
	if status := <-done; status != http.StatusNoContent {
		t.Errorf("the large request gives %d", status)
	}
	awaitEmptyShares(t, n)
}

func TestDeduplicationStaysWithinItsShareOfTheNode(t *testing.T) {
	brokertest.Slow(t, "it takes seconds")
	t.Parallel()
	const topics, count = 3, 40_000
	n, ctx := brokertest.Start(t, leastMemory), brokertest.Context(t)
	policy := n.HTTPURL() + "/admin/v2/namespaces/public/default/deduplication"
	if status, body, _ := httpBody(http.MethodPost, policy, []byte("true")); status != http.StatusNoContent {
		t.Fatalf("%d: %s", status, body)
	}
	client, share := brokertest.PulsarClient(t, n.PulsarURL()), n.Memory.SequenceIDs
	for i := range topics {
		producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: fmt.Sprint("t", i), Name: "p"})
		for id := range int64(count) { // Each id leaves a gap, and so takes a run of its own.
			producer.SendAsync(ctx, &pulsar.ProducerMessage{SequenceID: new(2 * id)},
				func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
		}
		resend := &pulsar.ProducerMessage{SequenceID: new(int64(2 * (count - 1000)))}
		if _, err := producer.Send(ctx, resend); err != nil {
			t.Fatal(err)
		}
		producer.Close()
	}
	brokertest.Eventually(t, "the tables are within their share", func() bool { return share.Excess() == 0 })
	totals := n.Dedup.Totals()
	if totals.ForgottenRuns == 0 || totals.SkippedGaps > 0 || totals.Duplicates != topics ||
		share.Used() < share.Limit()/2 {
		t.Errorf("the tables have %d of %d bytes, after %+v", share.Used(), share.Limit(), totals)
	}
	for i := range topics {
		loaded, err := n.Topics.Open(ctx, naming.Topic(fmt.Sprint("persistent://public/default/t", i)), false)
		if err != nil {
			t.Fatal(err)
		}
		loaded.Unload(ctx)
	}
	if share.Used() != 0 {
		t.Errorf("unloaded topics hold %d bytes", share.Used())
	}
}
