package bare

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/broker"
	"github.com/weir/weir/cmd/internal/wire"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startNode(t *testing.T) (pulsarAddr, httpURL string) {
	t.Parallel()
	node, err := broker.Start(context.Background(), broker.Config{DataDir: t.TempDir()})
	check(t, err)
	t.Cleanup(func() { check(t, node.Close()) })
	return strings.TrimPrefix(node.PulsarURL(), "pulsar://"), node.HTTPURL()
}

// counts is what a node says of some topics together.
type counts struct{ in, out, backlog int }

func count(t *testing.T, httpURL string, topics []string) (sum counts) {
	for _, topic := range topics {
		response, err := http.Get(httpURL + "/admin/v2/" + strings.Replace(topic, "://", "/", 1) + "/stats")
		check(t, err)
		var stats struct {
			MsgInCounter, MsgOutCounter int
			Subscriptions               map[string]struct{ MsgBacklog int }
		}
		check(t, json.NewDecoder(response.Body).Decode(&stats))
		response.Body.Close()
		sum.in, sum.out = sum.in+stats.MsgInCounter, sum.out+stats.MsgOutCounter
		for _, s := range stats.Subscriptions {
			sum.backlog += s.MsgBacklog
		}
	}
	return sum
}

func TestTheNodeCountsWhatTheLoadReports(t *testing.T) {
	addr, httpURL := startNode(t)
	for _, options := range []Options{
		{Topics: 1, Subscriptions: 2, Batch: 1, Size: 16},
		{Topics: 7, Subscriptions: 2, Batch: 100, Size: 200},
	} {
		const messages = 12_000 // more than a window, and than a consumer's permits
		backlog, err := Open(t.Context(), addr, options)
		check(t, err)
		published, err := backlog.Fill(Limit{Messages: messages})
		check(t, err)
		if got := count(t, httpURL, backlog.Topics); published.Messages != messages || got.in != messages ||
			got.backlog == 0 {
			t.Fatalf("%+v: published %d, and the node has %+v", options, published.Messages, got)
		}
		read, err := backlog.Read()
		check(t, err)
		got := count(t, httpURL, backlog.Topics)
		if read.Messages != messages || got != (counts{messages, 2 * messages, 0}) {
			t.Fatalf("%+v: read %d, and the node has %+v", options, read.Messages, got)
		}

		live, err := Open(t.Context(), addr, options)
		check(t, err)
		both, err := live.PublishAndConsume(Limit{Messages: messages, Time: 20 * time.Millisecond})
		check(t, err)
		if got := count(t, httpURL, live.Topics); got != (counts{both.Messages, 2 * both.Messages, 0}) {
			t.Fatalf("%+v: moved %d, and the node has %+v", options, both.Messages, got)
		}
	}
}

// tampered is a socket whose first delivery is replaced.
type tampered struct {
	net.Conn
	replace func(frame []byte) []byte
	pending []byte
}

func (s *tampered) Read(b []byte) (int, error) {
	if len(s.pending) == 0 {
		frame := make([]byte, 4)
		if _, err := io.ReadFull(s.Conn, frame); err != nil {
			return 0, err
		}
		frame = append(frame, make([]byte, binary.BigEndian.Uint32(frame))...)
		if _, err := io.ReadFull(s.Conn, frame[4:]); err != nil {
			return 0, err
		}
		if wire.Kind(frame[9]) == wire.Message && s.replace != nil {
			frame, s.replace = s.replace(frame), nil
		}
		s.pending = frame
	}
	n := copy(b, s.pending)
	s.pending = s.pending[n:]
	return n, nil
}

func TestAWrongDeliveryFailsThePhase(t *testing.T) {
	addr, _ := startNode(t)
	for want, replace := range map[string]func([]byte) []byte{
		"came after": func(frame []byte) []byte { return slices.Repeat(frame, 2) },
		"isn't the entry that was published": func(frame []byte) []byte {
			binary.BigEndian.PutUint32(frame, uint32(len(frame)-5))
			return frame[:len(frame)-1]
		},
	} {
		load, err := Open(t.Context(), addr, Options{Topics: 1, Subscriptions: 1, Batch: 1, Size: 16})
		check(t, err)
		c := load.lanes[0].consuming
		c.socket = &tampered{Conn: c.socket, replace: replace}
		if _, err := load.PublishAndConsume(Limit{Messages: 10}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestEachTimedMessageHasOneLatency(t *testing.T) {
	addr, httpURL := startNode(t)
	for name, phase := range map[string]func(*Load) ([]time.Duration, error){
		"one at a time": func(l *Load) ([]time.Duration, error) { return l.OneAtATime(20 * time.Millisecond) },
		"end to end":    func(l *Load) ([]time.Duration, error) { return l.EndToEnd(5000, 100) },
	} {
		load, err := Open(t.Context(), addr, Options{Topics: 1, Subscriptions: 1, Batch: 1, Size: 16})
		check(t, err)
		latencies, err := phase(load)
		check(t, err)
		got := count(t, httpURL, load.Topics)
		if got.in == 0 || got.in != len(latencies) || slices.Min(latencies) <= 0 {
			t.Errorf("%s: the node has %+v, and the latencies are %v", name, got, latencies)
		}
		load.Close()
	}
}
