package broker_test

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

const slowTopic = "persistent://public/default/slow"

// tinyLedgers makes a roll due every few messages.
func tinyLedgers(n *brokertest.Node) {
	n.Hooks.Ledger = func(c *ledger.Config) { c.MaxLedgerBytes = 2 << 10 }
}

func TestReceiptsKeepComingWhileRaftCannotWrite(t *testing.T) {
	t.Parallel()
	var blocked atomic.Bool
	var disk sync.WaitGroup
	disk.Add(1)
	resume := sync.OnceFunc(disk.Done)
	defer resume()
	cluster := brokertest.StartCluster(t, 3, tinyLedgers, func(n *brokertest.Node) {
		n.Hooks.Group = func(c *metadata.GroupConfig) {
			c.BeforeWrite = func() {
				if blocked.Load() {
					disk.Wait()
				}
			}
		}
	}, brokertest.AtVersion1)
	client := brokertest.PulsarClient(t, cluster.PulsarURL())
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: slowTopic, DisableBatching: true})
	brokertest.Publish(t, producer, 0, 1)
	blocked.Store(true)
	brokertest.Publish(t, producer, 1, 200)
	resume()
	brokertest.Eventually(t, "the ledger is sealed", func() bool {
		ledgers := cluster[0].Group.State().Topic(slowTopic).Messages.Ledgers
		return len(ledgers) > 0 && ledgers[0].Sealed
	})
	consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: slowTopic, SubscriptionName: "s"})
	brokertest.Expect(t, consumer, 0, 200)
}

func TestClusterGoesOnPastALeaderWhoseDiskStalls(t *testing.T) {
	brokertest.Slow(t, "it starts several clusters")
	t.Parallel()
	for name, place := range map[string]int{"another node owns the topic": 1, "the leader owns it": 0} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster, disks := brokertest.StartClusterOnSlowDisks(t, 3, tinyLedgers, brokertest.AtVersion1)
			first := slices.IndexFunc(cluster, func(n *brokertest.Node) bool { return n.Group.IsLeader() })
			cluster = slices.Concat(cluster[first:], cluster[:first])
			stalled, other := cluster[0], cluster[2]
			cluster[place].Own(slowTopic)
			client := brokertest.PulsarClient(t, other.PulsarURL())
			// Batches of one: without batching, the client's sends race with its own reconnection.
			producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: slowTopic, BatchingMaxMessages: 1})
			brokertest.Publish(t, producer, 0, 1)

			disks[stalled].Delay(time.Hour)
			brokertest.Publish(t, producer, 1, 100)
			brokertest.Eventually(t, "the ledger is sealed under another leader", func() bool {
				return other.Group.State().Topic(slowTopic).Messages.Ledgers[0].Sealed
			})
			if stalled.Logs.FilterMessageSnippet("disk is slow").Len() != 1 {
				t.Error("the leader didn't hand over once")
			}
			brokertest.Publish(t, producer, 100, 200)
			consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: slowTopic, SubscriptionName: "s"})
			brokertest.Expect(t, consumer, 0, 200)
		})
	}
}
