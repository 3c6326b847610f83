package experiments

import (
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/metadata"
)

func withoutBalancing(n *brokertest.Node) {
	n.Hooks.Balance = func(c *balance.Config) { c.Tuning.NoSplitting, c.Tuning.NoShedding = true, true }
}

// connectedSince counts the producers that have kept their connection to their topic since a time.
func connectedSince(cluster brokertest.Cluster, since time.Time) (count int) {
	for _, n := range cluster {
		for _, topic := range n.Topics.Loaded() {
			for _, producer := range topic.Stats().Producers {
				if producer.Since.Before(since) {
					count++
				}
			}
		}
	}
	return count
}

// TestBalancing starts with all topics in one bundle. The nodes share a process, so their load is
// their network traffic and not their CPU.
func TestBalancing(t *testing.T) {
	r := begin(t, "With", "Splits", "Moves", "Busiest node's share at the end", "Clients disconnected",
		"Longest publish")
	const namespace, topics, rate, samples = "public/busy", 48, 50, 24
	length := shrunk(6 * time.Second)
	var panels []*panel
	for _, variant := range []struct {
		name   string
		tuning balance.Tuning
	}{
		{"splitting and shedding", balance.Tuning{}},
		{"splitting only", balance.Tuning{NoShedding: true}},
		{"shedding only", balance.Tuning{NoSplitting: true}},
	} {
		t.Run(variant.name, func(t *testing.T) {
			cluster := brokertest.StartCluster(t, 3, func(n *brokertest.Node) {
				n.Hooks.Balance = func(c *balance.Config) {
					c.Tuning = variant.tuning
					c.Tuning.Round, c.Tuning.CPU = 250*time.Millisecond, func() float64 { return 0 }
					c.Limits.MessageRate, c.NetworkCapacity = topics*rate/8, 1.2*topics*rate*kiB
				}
			})
			create := metadata.CreateNamespace{Name: namespace, Bundles: 1}
			must(t, cluster[0].Group.Propose(brokertest.Context(t), create))
			var times timings
			client := brokertest.PulsarClient(t, cluster.PulsarURL())
			defer publishSteadily(t, client, namespace, topics, rate, func(_ int, sent time.Time) {
				times.add(time.Since(sent))
			})()
			load := &panel{
				title: "Messages a second, " + variant.name, xLabel: "seconds", ticks: timeTicks(length.Seconds()),
			}
			started, counts, latest := time.Now(), make([]int64, len(cluster)), make([]int64, len(cluster))
			for range samples {
				time.Sleep(length / samples)
				for i, n := range cluster {
					count := n.Topics.Env().Counters.In.Count.Load()
					counts[i], latest[i] = count, count-counts[i]
					load.add(n.Config.NodeID, float64(latest[i])/(length/samples).Seconds())
				}
			}
			events := map[string]int{}
			for _, event := range cluster[0].Balancer.Events() {
				events[event.Kind]++
			}
			busiest := 100 * float64(slices.Max(latest)) / float64(latest[0]+latest[1]+latest[2])
			r.row("%s | %d | %d | %.0f%% | %d of %d | %.0f ms", variant.name, events["split"], events["move"],
				busiest, topics-connectedSince(cluster, started), topics, times.percentile(100))
			panels = append(panels, load)
		})
	}
	plot(t, "balancing", panels...)
}
