package topic_test

import (
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// silentClient takes messages and acknowledges none. It passes on the end of each pull.
type silentClient chan topic.PullEnd

func (silentClient) Size(*message.Message) int { return 0 }
func (silentClient) Deliver(topic.Run) bool    { return true }
func (silentClient) Heartbeat()                {}
func (c silentClient) End(end topic.PullEnd)   { c <- end }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// No acknowledgement follows a message whose time runs out, so nothing else would save the cursor.
func TestWhatMaxDeliverGaveUpStaysGivenUp(t *testing.T) {
	t.Parallel()
	const name = "persistent://public/default/s"
	for noticedBy, pullsAgain := range map[string]bool{"a pull": true, "a request for info": false} {
		t.Run(noticedBy, func(t *testing.T) {
			t.Parallel()
			topics, ctx := brokertest.Start(t).Topics, brokertest.Context(t)
			check(t, topics.CreateStream(ctx, metadata.StreamConfig{Name: "s"}))
			stream, err := topics.OpenStream(ctx, name)
			check(t, err)
			_, err = stream.Store(ctx, topic.StreamBatch{Publications: make([]topic.Publication, 1), Outcomes: make([]topic.Outcome, 1), Done: func(error) {}})
			check(t, err)
			config := topic.PullConfig{Durable: "c", AckPolicy: "explicit", AckWait: time.Millisecond, MaxDeliver: 1}
			_, err = stream.PutPullConsumer(ctx, config, topic.CreateOnly)
			check(t, err)

			client := make(silentClient, 1)
			pull := func() {
				check(t, stream.StartPull("c", &topic.Pull{PullRequest: topic.PullRequest{Batch: 1}, Client: client}))
			}
			pull()
			<-client
			if pullsAgain {
				pull()
			}
			brokertest.Eventually(t, "the message is given up", func() bool {
				if !pullsAgain {
					_, err := stream.PullConsumers()
					check(t, err)
				}
				return stream.Stats().Subscriptions[0].Backlog == 0
			})

			stream.Unload(ctx)
			stream, err = topics.OpenStream(ctx, name)
			check(t, err)
			if backlog := stream.Stats().Subscriptions[0].Backlog; backlog != 0 {
				t.Errorf("after a load the backlog is %d", backlog)
			}
		})
	}
}
