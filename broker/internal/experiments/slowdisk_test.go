package experiments

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
)

// TestSlowDisk floods a topic at 3/3/2 while each sync of some nodes is delayed, of the store and of Raft's log alike.
func TestSlowDisk(t *testing.T) {
	r := begin(t, "Slow disk", "Delay of each sync", "Longest gap between receipts", "Confirmed",
		"Changes of leader", "Reconnections")
	// The nodes are the Raft leader and its two followers, in that order.
	for _, test := range []struct {
		name, label string
		slow        []int
		owner       int
		delay       time.Duration
	}{
		{"none", "none", nil, 1, 0},
		{"leader", "the leader's", []int{0}, 1, time.Second},
		{"mild", "the leader's", []int{0}, 1, 200 * time.Millisecond},
		{"stall", "the leader's", []int{0}, 1, time.Hour},
		{"follower", "a follower's", []int{2}, 1, time.Second},
		{"owning-leader", "the leader's, which owns the topic", []int{0}, 0, time.Second},
		{"owning-follower", "a follower's, which owns the topic", []int{1}, 1, time.Second},
		{"all", "all three", []int{0, 1, 2}, 1, time.Second},
	} {
		t.Run(test.name, func(t *testing.T) {
			cluster, disks := brokertest.StartClusterOnSlowDisks(t, 3, withoutBalancing)
			first := slices.IndexFunc(cluster, func(n *brokertest.Node) bool { return n.Group.IsLeader() })
			cluster = slices.Concat(cluster[first:], cluster[:first])
			name, payload, owner := topicName(defaultNamespace, 0), batch(64, kiB), cluster[test.owner]
			owner.Own(name)
			producer := mustProduce(t, owner.Config.PulsarAddr, name)
			must(t, producer.fill(1, payload))
			for _, i := range test.slow {
				disks[cluster[i]].Delay(test.delay)
			}

			started := time.Now()
			var confirmed, lastAt, longest atomic.Int64
			note := func() {
				now := int64(time.Since(started))
				longest.Store(max(longest.Load(), now-lastAt.Swap(now)))
			}
			var stopped atomic.Bool
			var moves atomic.Int64
			receipt := func(err error) {
				if err == nil && !stopped.Load() {
					confirmed.Add(int64(len(payload)))
					note()
				}
			}
			go func() {
				for !stopped.Load() {
					select {
					case <-producer.ended: // The topic has moved off the slow node. Follow it, as a stock client would.
						if next, err := produceAtOwner(t, cluster[2], name); err == nil {
							producer = next
							moves.Add(1)
						} else {
							time.Sleep(100 * time.Millisecond)
						}
					default:
						producer.publish(payload, receipt)
					}
				}
			}()
			leader, changes := cluster[0].Config.NodeID, 0
			stop := every(20*time.Millisecond, func() {
				if now := cluster[2].Group.Leader(); now != "" && now != leader {
					leader, changes = now, changes+1
				}
			})
			time.Sleep(shrunk(45 * time.Second)) // longer than a ledger's roll can be postponed
			stopped.Store(true)
			note()
			stop()
			gap, rate := time.Duration(longest.Load()), float64(confirmed.Load())/1e6/time.Since(started).Seconds()
			r.row("%s | %v | %.2f s | %.0f MB/s | %d | %d",
				test.label, test.delay, gap.Seconds(), rate, changes, moves.Load())
		})
	}
}

func produceAtOwner(t *testing.T, ask *brokertest.Node, topic string) (session, error) {
	owner, err := ask.Balancer.Owner(t.Context(), topic)
	if err != nil {
		return session{}, err
	}
	c, err := dial(t, owner.Node.PulsarAddr)
	if err != nil {
		return session{}, err
	}
	return c.producer(topic)
}
