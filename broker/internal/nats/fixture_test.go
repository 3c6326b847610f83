package nats_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
)

const timeout = brokertest.Timeout

// fixture is a stock client whose helpers fail the test.
type fixture struct {
	*testing.T
	url string
	nc  *nats.Conn
	js  jetstream.JetStream
}

func connect(t *testing.T, url string, options ...nats.Option) *fixture {
	t.Helper()
	options = append([]nats.Option{
		nats.Timeout(timeout), nats.MaxReconnects(-1), nats.ReconnectWait(10 * time.Millisecond),
		nats.ReconnectJitter(0, 0),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}),
	}, options...)
	r := &fixture{T: t, url: url}
	var err error
	r.nc, err = nats.Connect(url, options...)
	r.ok(err)
	t.Cleanup(r.nc.Close)
	r.js, err = jetstream.New(r.nc, jetstream.WithDefaultTimeout(timeout), jetstream.WithPublishAsyncMaxPending(1<<20))
	r.ok(err)
	return r
}

func (r *fixture) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// must unwraps a result. A failure ends the test by a panic, since it has no test at hand.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (r *fixture) equal(what string, got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Fatalf("%s: got %.500s, want %.500s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// eventually waits until a value is as wanted.
func (r *fixture) eventually(what string, get func() any, want any) {
	r.Helper()
	got := get()
	deadline := time.Now().Add(timeout)
	for fmt.Sprint(got) != fmt.Sprint(want) && time.Now().Before(deadline) {
		time.Sleep(5 * time.Millisecond)
		got = get()
	}
	r.equal(what, got, want)
}

func (r *fixture) flush() { r.Helper(); r.ok(r.nc.FlushTimeout(timeout)) }

// stream creates a stream that captures name.>, unless the configuration has subjects.
func (r *fixture) stream(name string, config jetstream.StreamConfig) jetstream.Stream {
	r.Helper()
	config.Name = name
	if config.Subjects == nil {
		config.Subjects = []string{name + ".>"}
	}
	s, err := r.js.CreateStream(r.Context(), config)
	r.ok(err)
	return s
}

func (r *fixture) consumer(s jetstream.Stream, config jetstream.ConsumerConfig) jetstream.Consumer {
	r.Helper()
	c, err := s.CreateOrUpdateConsumer(r.Context(), config)
	r.ok(err)
	return c
}

// publish stores the messages numbered [from, to), and waits for their acknowledgements.
func (r *fixture) publish(subject string, from, to int) {
	r.Helper()
	var answers []jetstream.PubAckFuture
	for i := from; i < to; i++ {
		answers = append(answers, must(r.js.PublishAsync(subject, []byte(brokertest.Payload(i)))))
	}
	for _, answer := range answers {
		_, err := r.ackOf(answer)
		r.ok(err)
	}
}

func (r *fixture) ackOf(answer jetstream.PubAckFuture) (*jetstream.PubAck, error) {
	r.Helper()
	select {
	case ack := <-answer.Ok():
		return ack, nil
	case err := <-answer.Err():
		return nil, err
	case <-time.After(timeout):
		r.Fatal("a publish was never answered")
		return nil, nil
	}
}

func (r *fixture) drain(batch jetstream.MessageBatch, err error) (messages []jetstream.Msg) {
	r.Helper()
	r.ok(err)
	for m := range batch.Messages() {
		messages = append(messages, m)
	}
	r.ok(batch.Error())
	return messages
}

func (r *fixture) fetch(c jetstream.Consumer, count int) []jetstream.Msg {
	r.Helper()
	messages := r.drain(c.Fetch(count, jetstream.FetchMaxWait(timeout)))
	r.equal("messages fetched", len(messages), count)
	return messages
}

func (r *fixture) expectNothing(c jetstream.Consumer) {
	r.Helper()
	r.equal("sequences at hand", sequences(r.drain(c.FetchNoWait(10))), "[]")
}

func (r *fixture) doubleAck(messages ...jetstream.Msg) {
	r.Helper()
	for _, m := range messages {
		r.ok(m.DoubleAck(r.Context()))
	}
}

// state returns a stream's count, first and last sequence.
func (r *fixture) state(s jetstream.Stream) any {
	r.Helper()
	info, err := s.Info(r.Context())
	r.ok(err)
	return fmt.Sprintf("%d in %d..%d", info.State.Msgs, info.State.FirstSeq, info.State.LastSeq)
}

func (r *fixture) waitForState(s jetstream.Stream, want string) {
	r.Helper()
	r.eventually("state", func() any { return r.state(s) }, want)
}

func sequences(messages []jetstream.Msg) []uint64 {
	all := []uint64{}
	for _, m := range messages {
		all = append(all, must(m.Metadata()).Sequence.Stream)
	}
	return all
}

func span(first, last uint64) (all []uint64) {
	for ; first <= last; first++ {
		all = append(all, first)
	}
	return all
}

// code returns JetStream's code for the error among a call's results, or else the error.
func code(results ...any) any {
	err, _ := results[len(results)-1].(error)
	if e, ok := errors.AsType[*jetstream.APIError](err); ok {
		return e.ErrorCode
	}
	return err
}

// raw speaks the protocol by hand.
type raw struct {
	*fixture
	net.Conn
	in *bufio.Reader
}

func dialRaw(t *testing.T, url string) raw {
	t.Helper()
	return dialRawAs(t, url, `{"verbose":false,"headers":true,"no_responders":true}`)
}

func dialRawAs(t *testing.T, url, options string) raw {
	t.Helper()
	socket := must(net.Dial("tcp", strings.TrimPrefix(url, "nats://")))
	t.Cleanup(func() { socket.Close() })
	r := raw{&fixture{T: t}, socket, bufio.NewReader(socket)}
	r.ok(socket.SetDeadline(time.Now().Add(timeout)))
	r.equal("greeting", r.line()[:5], "INFO ")
	r.send("CONNECT " + options)
	return r
}

func (r raw) send(lines ...string) {
	r.Helper()
	_, err := io.WriteString(r.Conn, strings.Join(lines, "\r\n")+"\r\n")
	r.ok(err)
}

func (r raw) line() string {
	r.Helper()
	line, err := r.in.ReadString('\n')
	r.ok(err)
	return strings.TrimSuffix(line, "\r\n")
}

// linesUntil returns what comes ahead of a line.
func (r raw) linesUntil(last string) (lines []string) {
	r.Helper()
	for !slices.Contains(lines, last) {
		lines = append(lines, r.line())
	}
	return lines[:len(lines)-1]
}
