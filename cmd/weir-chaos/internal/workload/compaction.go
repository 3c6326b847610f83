package workload

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/backoff"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	// Most writes go to one of hotKeys. One in coldEvery has a key that is never written again, so its loss would last.
	hotKeys, coldEvery = 50, 20
	tombstoneEvery     = 8
	// The table is read after each tablePause. A read that takes over tableTimeout is given up.
	tablePause, tableTimeout = time.Second, 5 * time.Second
)

func (d drawing) compaction() []topic {
	if d.Version1 {
		return nil
	}
	return []topic{{name: "compacted", compacted: true, deduplicated: true}}
}

// startCompacted starts the writer and the reader of a topic that keeps nothing but the last message of each key.
func (l *Load) startCompacted(t topic) error {
	err := l.askAnyNode(func(ctx context.Context, a cluster.Admin) error {
		return a.SetPolicy(ctx, t.name, cluster.CompactionThreshold(64<<10))
	})
	if err != nil {
		return err
	}
	writer, err := l.pulsar.eager.CreateProducer(pulsar.ProducerOptions{
		Topic: t.name, Name: t.name, SendTimeout: -1, MaxPendingMessages: maxPending, BackOffPolicyFunc: newBackoff,
	})
	if err != nil {
		return err
	}
	// The values are large, so that there are soon enough dead bytes for a rewrite. Each starts with its number.
	size := max(int(min(jobBytes/t.rate, maxJobSize)), 8)
	l.pace(t.rate, func(number int) { l.writeKey(t, writer, number, size) })
	l.operators.Go(func() {
		for pause(l.producing, tablePause) {
			ctx, cancel := context.WithTimeout(l.producing, tableTimeout)
			if err := l.readTable(ctx, t, false); err != nil {
				l.Log.Warn("a table can't be read", "topic", t.name, "error", err)
			}
			cancel()
		}
	})
	return nil
}

func (l *Load) writeKey(t topic, writer pulsar.Producer, number, size int) {
	p := history.Publish{Topic: t.name, Message: history.Message{Producer: t.name, Number: number}}
	if number%coldEvery == 0 {
		p.Key, size = fmt.Sprint("cold-", number), 8
	} else {
		p.Key, p.Tombstone = fmt.Sprint("hot-", rand.IntN(hotKeys)), rand.IntN(tombstoneEvery) == 0
	}
	m := &pulsar.ProducerMessage{Key: p.Key, Payload: []byte{}}
	if !p.Tombstone {
		m.Payload = make([]byte, size)
		binary.BigEndian.PutUint64(m.Payload, uint64(number))
	}
	answer := l.Recorder.Publish(p)
	writer.SendAsync(l.ctx, m, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		if err != nil {
			answer(history.Unknown, nil, err)
		} else {
			answer(history.Acknowledged, nil, nil)
		}
	})
}

// readFinalTable compacts all of a topic, and reads it.
func (l *Load) readFinalTable(ctx context.Context, t topic) error {
	for _, step := range []func(cluster.Admin, context.Context, string) error{
		cluster.Admin.Compact, cluster.Admin.Compacted,
	} {
		request := func(ctx context.Context, a cluster.Admin) error { return step(a, ctx, t.name) }
		if err := retry(ctx, func() error { return l.askAnyNode(request) }); err != nil {
			return err
		}
	}
	return l.readTable(ctx, t, true)
}

// readTable records a table, unless it fails. It gives up when ctx ends, even if the client still waits.
func (l *Load) readTable(ctx context.Context, t topic, final bool) error {
	table := history.Table{Topic: t.name, From: l.Recorder.Now(), Values: map[string]int{}, Final: final}
	var err error
	if !runUntil(ctx, func() { err = l.fillTable(ctx, &table) }) {
		return errors.New("the reader doesn't get the last id of " + t.name)
	}
	if table.To = l.Recorder.Now(); err == nil {
		l.Recorder.Table(table)
	}
	return err
}

// reconnectWatch is a backoff that notes a reconnect, after which the client resets it.
type reconnectWatch struct {
	steadyBackoff
	reconnected atomic.Bool
}

func (w *reconnectWatch) Reset() { w.reconnected.Store(true) }

// fillTable reads until the last id stays the same. HasNext won't do, since it takes a failure for the end.
func (l *Load) fillTable(ctx context.Context, table *history.Table) error {
	watch := new(reconnectWatch)
	reader, err := l.pulsar.patient.CreateReader(pulsar.ReaderOptions{
		Topic: table.Topic, StartMessageID: pulsar.EarliestMessageID(), ReadCompacted: true,
		BackoffPolicyFunc: func() backoff.Policy { return watch },
	})
	if err != nil {
		return err
	}
	defer reader.Close()
	sequenceOf := func(id pulsar.MessageID) int64 { return id.EntryID() + int64(max(id.BatchIdx(), 0)) }
	for read := int64(-1); ; {
		last, err := reader.GetLastMessageID()
		if watch.reconnected.Load() {
			return errors.New("the reader has reconnected, at which the Go client may skip an entry")
		}
		if err != nil || sequenceOf(last) <= read {
			return err
		}
		for read < sequenceOf(last) {
			m, err := reader.Next(ctx)
			if err != nil {
				return err
			}
			read, table.Messages = sequenceOf(m.ID()), table.Messages+1
			if len(m.Payload()) == 0 {
				delete(table.Values, m.Key())
			} else {
				table.Values[m.Key()] = int(binary.BigEndian.Uint64(m.Payload()))
			}
		}
	}
}
