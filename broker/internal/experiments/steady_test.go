package experiments

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
)

// publishSteadily has one stock producer on each topic send rate unbatched messages a second,
// whether or not they are answered. A publish that fails before stop fails the test.
func publishSteadily(
	t *testing.T, client pulsar.Client, namespace string, topics, rate int, acked func(topic int, sent time.Time),
) (stop func()) {
	producers := make([]pulsar.Producer, topics)
	each(t, topics, 100, func(i int) (err error) {
		producers[i], err = client.CreateProducer(pulsar.ProducerOptions{
			Topic: topicName(namespace, i), DisableBatching: true, SendTimeout: brokertest.Timeout,
			MaxPendingMessages: 60 * rate,
		})
		return err
	})
	var stopped atomic.Bool
	started, sent, payload := time.Now(), 0, make([]byte, kiB)
	stopSending := every(5*time.Millisecond, func() {
		for due := int(time.Since(started).Seconds() * float64(topics*rate)); sent < due; sent++ {
			topic, now := sent%topics, time.Now()
			answered := func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
				if err == nil {
					acked(topic, now)
				} else if !stopped.Swap(true) {
					t.Errorf("publish to topic %d: %v", topic, err)
				}
			}
			producers[topic].SendAsync(t.Context(), &pulsar.ProducerMessage{Payload: payload}, answered)
		}
	})
	return func() {
		stopSending()
		stopped.Store(true)
	}
}
