package experiments

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/metrics"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/vfs"
	"github.com/weir/weir/metadata"
)

// ownerFirst returns the nodes with a topic's owner in front.
func ownerFirst(t *testing.T, cluster brokertest.Cluster, topic string) brokertest.Cluster {
	owner, err := cluster[0].Balancer.Owner(brokertest.Context(t), topic)
	must(t, err)
	i := slices.IndexFunc(cluster, func(n *brokertest.Node) bool { return n.Config.NodeID == owner.Node.Name })
	return slices.Concat(cluster[i:], cluster[:i])
}

// slowDisk writes 10 MB a second while it is slow.
type slowDisk struct {
	vfs.OS
	slow atomic.Bool
}

func (d *slowDisk) Create(path string) (vfs.File, error) {
	file, err := d.OS.Create(path)
	return slowFile{file, d}, err
}

func (d *slowDisk) Edit(path string) (vfs.File, error) {
	file, err := d.OS.Edit(path)
	return slowFile{file, d}, err
}

type slowFile struct {
	vfs.File
	disk *slowDisk
}

func (f slowFile) Write(offset int64, buffers ...[]byte) error {
	for _, b := range buffers {
		if f.disk.slow.Load() {
			time.Sleep(time.Duration(len(b)) * 100 * time.Nanosecond)
		}
	}
	return f.File.Write(offset, buffers...)
}

// TestSlowReplica floods a topic at 3/3/2 from a producer that has no window of its own.
func TestSlowReplica(t *testing.T) {
	r := begin(t, "Bounds", "Confirmed", "Peak of publishes in flight", "Peak heap of the three nodes")
	length, name, payload := shrunk(4*time.Second), topicName(defaultNamespace, 0), batch(64, kiB)
	heap := &panel{title: "Heap of the three nodes, MiB", xLabel: "seconds", ticks: timeTicks(length.Seconds())}
	for _, bounds := range []string{"buffer and lag", "buffer only", "neither"} {
		t.Run(bounds, func(t *testing.T) {
			disks := map[*brokertest.Node]*slowDisk{}
			cluster := ownerFirst(t, brokertest.StartCluster(t, 3, withoutBalancing, func(n *brokertest.Node) {
				disks[n], n.Config.MemoryLimit = &slowDisk{}, 64*miB
				n.Hooks.Store = func(c *store.Config) { c.FS = disks[n] }
				n.Hooks.Ledger = func(c *ledger.Config) {
					c.UnboundedLag = bounds != "buffer and lag"
					if bounds == "neither" {
						c.Memory.Publishes = budget.NewShare(2 << 30) // not unbounded, which would harm the machine
					}
				}
			}), name)
			owner, slow := cluster[0], &disks[cluster[2]].slow
			producer := mustProduce(t, owner.Config.PulsarAddr, name)
			slow.Store(true)
			defer slow.Store(false)
			runtime.GC()

			var confirmed, inFlight atomic.Int64
			var stopped atomic.Bool
			go func() {
				for !stopped.Load() {
					producer.publish(payload, func(error) { confirmed.Add(int64(len(payload))) })
				}
			}()
			defer every(5*time.Millisecond, func() {
				inFlight.Store(max(inFlight.Load(), owner.Memory.Publishes.Used()))
			})()
			peak, started, sample := 0.0, time.Now(), []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
			for i := range 41 {
				time.Sleep(time.Until(started.Add(length * time.Duration(i) / 40)))
				metrics.Read(sample)
				size := float64(sample[0].Value.Uint64()) / miB
				heap.add(bounds, size)
				peak = max(peak, size)
			}
			stopped.Store(true)
			select {
			case <-producer.ended:
				t.Fatalf("the flood was cut short: %v", producer.err)
			default:
			}
			r.row("%s | %.0f MB/s | %d MiB | %.0f MiB",
				bounds, float64(confirmed.Load())/1e6/time.Since(started).Seconds(), inFlight.Load()/miB, peak)
		})
	}
	plot(t, "slow-replica", heap)
}

// TestStriping writes the same amount before, during and after the outage of a node that holds the topic.
func TestStriping(t *testing.T) {
	r := begin(t, "Replication", "Phase", "Owner", "Node that fails", "Third node", "Longest publish")
	name, payload := topicName(defaultNamespace, 0), batch(100, 1000)
	for _, ensemble := range []int{3, 2} {
		policy := metadata.Replication{Ensemble: ensemble, WriteQuorum: 2, AckQuorum: 2}
		t.Run(fmt.Sprint(ensemble), func(t *testing.T) {
			withPolicy := func(n *brokertest.Node) { n.Config.Replication = policy }
			cluster := ownerFirst(t, brokertest.StartCluster(t, 3, withoutBalancing, withPolicy), name)
			owner := cluster[0]
			producer := mustProduce(t, owner.Config.PulsarAddr, name)
			must(t, producer.fill(1, payload))
			openStores := func() []string {
				ledgers := owner.Group.State().Topic(name).Messages.Ledgers
				return ledgers[len(ledgers)-1].Stores
			}
			if !slices.Contains(openStores(), cluster[1].Store.Identity()) {
				cluster[1], cluster[2] = cluster[2], cluster[1]
			}
			write := func(phase string) {
				var before []uint64
				for _, n := range cluster {
					before = append(before, n.Store.Stats().AddedBytes)
				}
				var times timings
				for range shrunk(900) {
					sent := time.Now()
					must(t, producer.fill(1, payload))
					times.add(time.Since(sent))
				}
				var cells []string
				for i, n := range cluster {
					cells = append(cells, fmt.Sprintf("%.0f MB", float64(n.Store.Stats().AddedBytes-before[i])/1e6))
				}
				r.row("%s | %s | %s | %.0f ms", policy, phase, strings.Join(cells, " | "), times.percentile(100))
			}
			write("all up")
			cluster[1].Kill()
			write("one down")
			cluster[1].Restart()
			brokertest.Eventually(t, "the ledger is as wide as its policy", func() bool {
				must(t, producer.fill(1, batch(1, 1)))
				return len(openStores()) == ensemble
			})
			write("back up")
		})
	}
}

// flakyLink fails what is sent to one node's store for the first 50 ms of every 300.
type flakyLink struct {
	ledger.Stores
	node  string
	since *atomic.Pointer[time.Time]
}

func (l flakyLink) Do(node string, request store.Request, done func(store.Response)) {
	since := l.since.Load()
	if node == l.node && since != nil && time.Since(*since)%(300*time.Millisecond) < 50*time.Millisecond {
		go done(store.Response{Status: store.Failed, Err: errors.New("the experiment failed this request")})
		return
	}
	l.Stores.Do(node, request, done)
}

// TestQuarantine has four nodes write at 5/2/2 while the fifth's store keeps failing and coming back.
func TestQuarantine(t *testing.T) {
	r := begin(t, "Ratio", "Nodes that quarantined", "Ledgers opened", "Publish p99", "Clients disconnected")
	const topics, flaky = 48, "n5"
	length := shrunk(8 * time.Second)
	load := &panel{title: "Writes a second to the failing store", xLabel: "seconds", ticks: timeTicks(length.Seconds())}
	rolls := &panel{title: "Ledgers opened, in all", xLabel: "seconds", ticks: load.ticks}
	for _, ratio := range []float64{1, 0.25, 0} {
		label := fmt.Sprint("ratio ", ratio)
		t.Run(label, func(t *testing.T) {
			var since atomic.Pointer[time.Time]
			cluster := brokertest.StartCluster(t, 5, withoutBalancing, func(n *brokertest.Node) {
				n.Config.Replication = metadata.Replication{Ensemble: 5, WriteQuorum: 2, AckQuorum: 2}
				n.Hooks.Ledger = func(c *ledger.Config) {
					c.Stores, c.QuarantineRatio = flakyLink{c.Stores, flaky, &since}, ratio
					if ratio == 0 {
						c.QuarantineRatio = -1
					}
				}
			})
			for i, bundle := range cluster[0].Group.State().Namespace(defaultNamespace).Bundles {
				owner := cluster[i].Config.NodeID
				must(t, cluster[0].Balancer.Unload(brokertest.Context(t), defaultNamespace, bundle.Lower, owner))
			}
			var times timings
			client := brokertest.PulsarClient(t, cluster.PulsarURL())
			defer publishSteadily(t, client, defaultNamespace, topics, 25, func(_ int, sent time.Time) {
				if since.Load() != nil {
					times.add(time.Since(sent))
				}
			})()
			total := func() (opened, quarantines uint64) {
				for _, n := range cluster {
					stats := n.Ledgers.Stats()
					opened, quarantines = opened+stats.OpenedLedgers, quarantines+stats.Quarantines
				}
				return opened, quarantines
			}
			brokertest.Eventually(t, "every topic has a ledger", func() bool {
				opened, _ := total()
				return opened >= topics
			})
			before, _ := total()
			started, adds := time.Now(), cluster[4].Store.Stats().Adds
			since.Store(&started)
			for range 16 {
				time.Sleep(length / 16)
				now := cluster[4].Store.Stats().Adds
				opened, _ := total()
				load.add(label, float64(now-adds)/(length/16).Seconds())
				rolls.add(label, float64(opened-before))
				adds = now
			}
			opened, quarantines := total()
			r.row("%v | %d of 4 | %d | %.1f ms | %d of %d", ratio, quarantines, opened-before, times.percentile(99),
				topics-connectedSince(cluster, started), topics)
		})
	}
	plot(t, "quarantine", load, rolls)
}
