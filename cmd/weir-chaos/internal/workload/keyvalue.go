package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	// A bucket has busyKeys keys in use at a time, and new ones after each keysLast, which keeps the checker's search
	// for an order short.
	busyKeys, keysLast = 3, 10 * time.Second
	// writersPerNode share a connection that begins at each node.
	writersPerNode = 2
	// getTimeout is short, so that a frozen node wakes to gets that were sent after it had lost the bucket.
	getTimeout = 500 * time.Millisecond
	// A key with a TTL is written ttlRate times a second. Every other one outlasts any run.
	ttlRate           = 4
	shortTTL, longTTL = 2 * time.Second, 10 * 365 * 24 * time.Hour
)

// bucket is the clients of a key-value bucket.
type bucket struct {
	name    string
	history uint8

	lastValue atomic.Int64
	mu        sync.Mutex
	// expiring has the TTL of each key that was stored with one.
	expiring map[string]time.Duration
}

func (d drawing) keyValue() []topic {
	if d.Version1 {
		return nil
	}
	b := &bucket{name: d.Prefix + "bucket", history: pick[uint8](d, 1, 1, 5), expiring: map[string]time.Duration{}}
	return []topic{{name: "bucket", bucket: b}}
}

func (b *bucket) stream() string { return "KV_" + b.name }

func (b *bucket) subject(key string) string { return "$KV." + b.name + "." + key }

// create gives the bucket a window for message ids that outlasts any fault, so that a put can be repeated.
func (b *bucket) create(ctx context.Context, client jetstream.JetStream) error {
	config := jetstream.KeyValueConfig{Bucket: b.name, History: b.history, LimitMarkerTTL: time.Second}
	if _, err := client.CreateKeyValue(ctx, config); err != nil {
		return err
	}
	stream, err := client.Stream(ctx, b.stream())
	if err == nil {
		longer := stream.CachedInfo().Config
		longer.Duplicates = time.Hour
		_, err = client.UpdateStream(ctx, longer)
	}
	return err
}

// startBucket starts writers, which leave a node that fails, and for each node a reader, which stays with it.
func (l *Load) startBucket(t topic) error {
	b := t.bucket
	if err := l.manageStreams(b.create); err != nil {
		return err
	}
	clients, err := l.connectToEachNode()
	if err != nil {
		return err
	}
	rate := t.rate / 2 / float64(len(l.Nodes))
	for i, client := range clients {
		for range writersPerNode {
			w, err := l.newKeyClient(b, client)
			if err != nil {
				return err
			}
			l.pace(rate/writersPerNode, func(int) { w.write(l.pickKey()) })
		}
		if i == 0 {
			l.pace(ttlRate, func(number int) { l.writeExpiring(b, client, number) })
		}
		if err := l.startKeyReader(b, l.Nodes[i], rate); err != nil {
			return err
		}
	}
	return nil
}

func (l *Load) startKeyReader(b *bucket, node cluster.Node, rate float64) error {
	client, err := l.connectNATS([]cluster.Node{node}, nats.IgnoreDiscoveredServers(), nats.PingInterval(time.Minute))
	if err != nil {
		return err
	}
	r, err := l.newKeyClient(b, client)
	if err == nil {
		l.pace(rate, func(int) { r.get(l.pickKey()) })
	}
	return err
}

// pickKey returns a busy key, or now and then an earlier one.
func (s *session) pickKey() string {
	period := int(s.Recorder.Now() / keysLast)
	if rand.IntN(20) == 0 {
		period = rand.IntN(period + 1)
	}
	return fmt.Sprintf("%d.%d", period, rand.IntN(busyKeys))
}

// keyClient makes one operation at a time.
type keyClient struct {
	*session
	bucket *bucket
	client jetstream.JetStream
	keys   jetstream.KeyValue
	// legacy gets a message with STREAM.MSG.GET, though the bucket has direct gets.
	legacy nats.JetStreamContext
}

func (s *session) newKeyClient(b *bucket, client jetstream.JetStream) (c *keyClient, err error) {
	c = &keyClient{session: s, bucket: b, client: client}
	if c.legacy, err = client.Conn().JetStream(); err == nil {
		c.keys, err = client.KeyValue(s.ctx, b.name)
	}
	return c, err
}

// get reads a key and records that. The value is 0 if there is none, or no answer.
func (c *keyClient) get(key string) history.KeyOperation {
	o := history.KeyOperation{Key: c.bucket.subject(key), Verb: history.Get, Outcome: history.Acknowledged}
	ended := c.Recorder.KeyOperation(o)
	ctx, cancel := context.WithTimeout(c.ctx, getTimeout)
	defer cancel()
	value, revision, err := c.read(ctx, key)
	switch {
	case errors.Is(err, jetstream.ErrKeyNotFound), errors.Is(err, nats.ErrMsgNotFound):
	case err != nil:
		c.Log.Warn("a get failed", "key", key, "error", err)
		return o
	case len(value) > 0:
		o.Revision = revision
		if o.Value, err = strconv.ParseInt(string(value), 10, 64); err != nil {
			o.Value = -1 // which nobody has written
		}
	}
	ended(o)
	return o
}

// read makes a direct get, or one time in four a STREAM.MSG.GET.
func (c *keyClient) read(ctx context.Context, key string) (value []byte, revision uint64, err error) {
	if rand.IntN(4) == 0 {
		m, err := c.legacy.GetLastMsg(c.bucket.stream(), c.bucket.subject(key), nats.Context(ctx))
		if err != nil {
			return nil, 0, err
		}
		return m.Data, m.Sequence, nil
	}
	e, err := c.keys.Get(ctx, key)
	if err != nil {
		return nil, 0, err
	}
	return e.Value(), e.Revision(), nil
}

// write sends what the client library would for a put, a delete, a purge or an update. It adds a message id, so that
// it can repeat the write until it has an answer.
func (c *keyClient) write(key string) {
	m := nats.NewMsg(c.bucket.subject(key))
	o := history.KeyOperation{Key: m.Subject, Verb: history.Put, Value: c.bucket.lastValue.Add(1)}
	m.Data = strconv.AppendInt(nil, o.Value, 10)
	m.Header.Set(jetstream.MsgIDHeader, string(m.Data))
	switch choice := rand.IntN(20); {
	case choice == 0:
		o.Value, m.Data = 0, nil
		m.Header.Set("KV-Operation", "DEL")
	case choice == 1:
		o.Value, m.Data = 0, nil
		m.Header.Set("KV-Operation", "PURGE")
		m.Header.Set(jetstream.MsgRollup, jetstream.MsgRollupSubject)
	case choice < 12:
		if seen := c.get(key); seen.Value != 0 {
			o.Verb, o.Expected = history.CompareAndSet, seen.Value
			m.Header.Set(jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(seen.Revision, 10))
		}
	}
	ended := c.Recorder.KeyOperation(o)
	if o.Outcome, o.Revision = c.store(c.client, m); o.Outcome != history.Unanswered {
		ended(o)
	}
}

// store repeats a publish until it has an answer. A refusal that follows a failed try has the outcome Unknown, since
// the earlier try may have been stored.
func (s *session) store(client jetstream.JetStream, m *nats.Msg) (_ history.Outcome, revision uint64) {
	for refused := history.Refused; ; refused = history.Unknown {
		ctx, cancel := context.WithTimeout(s.ctx, requestTimeout)
		ack, err := client.PublishMsg(ctx, m)
		cancel()
		if err == nil {
			return history.Acknowledged, ack.Sequence
		}
		if isWrongSequence(err) {
			return refused, 0
		}
		s.Log.Warn("a write failed", "key", m.Subject, "error", err)
		if !pause(s.ctx, retryPause) {
			return history.Unanswered, 0
		}
	}
}

func (s *session) writeExpiring(b *bucket, client jetstream.JetStream, number int) {
	key, ttl := fmt.Sprint("ttl.", number), []time.Duration{shortTTL, longTTL}[number%2]
	m := &nats.Msg{Subject: b.subject(key), Data: []byte(key), Header: nats.Header{}}
	m.Header.Set(jetstream.MsgTTLHeader, ttl.String())
	if outcome, _ := s.store(client, m); outcome == history.Acknowledged {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.expiring[key] = ttl
	}
}

// readBucket reads every key once more, and waits until those with a short TTL are gone or ctx ends.
func (l *Load) readBucket(ctx context.Context, b *bucket) error {
	client, err := l.connectNATS(l.Nodes)
	if err != nil {
		return err
	}
	c, err := l.newKeyClient(b, client)
	if err != nil {
		return err
	}
	for i := range (int(l.Recorder.Now()/keysLast) + 1) * busyKeys {
		c.get(fmt.Sprintf("%d.%d", i/busyKeys, i%busyKeys))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for key, ttl := range b.expiring {
		e := history.Expiry{Key: b.subject(key), Due: ttl == shortTTL}
		for {
			asking, cancel := context.WithTimeout(l.ctx, requestTimeout)
			_, err = c.keys.Get(asking, key)
			cancel()
			if e.Found = err == nil; errors.Is(err, jetstream.ErrKeyNotFound) {
				err = nil
			}
			if err == nil && (!e.Due || !e.Found) || !pause(ctx, retryPause) {
				break
			}
		}
		if err != nil {
			return fmt.Errorf("read %s: %w", e.Key, err)
		}
		l.Recorder.Expiry(e)
	}
	return nil
}
