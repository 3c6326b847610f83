package workload

import (
	"fmt"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	keyCount = 64
	maxDelay = 3 * time.Second
)

// startStreams runs three topics with two producers each. In a pause or a partition one producer
// stays with the old owner while the other finds the new one, so that the two owners are rivals.
func startStreams(l *Load, rate float64) error {
	topics := []struct {
		name      string
		keep      bool
		consumers []consumer
	}{
		{"stream-a", true, []consumer{{name: "exclusive", kind: pulsar.Exclusive, count: 1}, {name: "shared", kind: pulsar.Shared, count: 2}}},
		{"stream-b", true, []consumer{{name: "failover", kind: pulsar.Failover, count: 2}, {name: "plain", kind: pulsar.Shared, count: 1, noReceipts: true}}},
		// Nothing but the slow consumer keeps this one's messages from being trimmed.
		{"trimmed", false, []consumer{{name: "exclusive", kind: pulsar.Exclusive, count: 1}, {name: "slow", kind: pulsar.Exclusive, count: 1, slow: true}}},
	}
	rate /= float64(2 * len(topics))
	for _, t := range topics {
		if err := l.openTopic(t.name, t.keep, t.consumers...); err != nil {
			return err
		}
		for _, p := range []producer{{name: t.name + ".eager", batched: true}, {name: t.name + ".patient", batched: true, patient: true}} {
			if err := l.produce(t.name, rate, p); err != nil {
				return err
			}
		}
	}
	return nil
}

// startKeyShared has consumers come and go, so that keys move while they are unacknowledged.
func startKeyShared(l *Load, rate float64) error {
	const topic = "keyed"
	if err := l.openTopic(topic, true, consumer{name: "key-shared", kind: pulsar.KeyShared, count: 3, restless: true}); err != nil {
		return err
	}
	return l.produce(topic, rate, producer{name: topic, shape: func(p *history.Publish, m *pulsar.ProducerMessage) {
		p.Key = fmt.Sprint("key-", p.Number*p.Number/7%keyCount)
		m.Key = p.Key
	}})
}

func startDelayed(l *Load, rate float64) error {
	const topic = "delayed"
	if err := l.openTopic(topic, true, consumer{name: "shared", kind: pulsar.Shared, count: 2}); err != nil {
		return err
	}
	return l.produce(topic, rate, producer{name: topic, shape: func(p *history.Publish, m *pulsar.ProducerMessage) {
		delay := time.Duration(p.Number*397) * time.Millisecond % maxDelay
		p.Due = l.Recorder.Now() + delay
		// The protocol counts whole milliseconds, so this rounds up.
		m.DeliverAt = time.Now().Add(delay + time.Millisecond)
	}})
}
