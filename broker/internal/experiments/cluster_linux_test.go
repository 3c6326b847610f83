package experiments

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
)

// TestFailover kills the owner of all topics, while a stock producer writes to each.
func TestFailover(t *testing.T) {
	r := begin(t, "Topics", "The owner is Raft's", "The service URL names", "Half writable after", "99%", "All")
	weir := weirBinary(t)
	for _, c := range []failure{
		{100, "follower", "the others"}, {1000, "follower", "the others"},
		{100, "leader", "the others"}, {1000, "leader", "the others"}, {1000, "leader", "all three"},
	} {
		t.Run(fmt.Sprint(c.topics, "/", c.role, "/", c.listed), func(t *testing.T) {
			waits := failOver(t, startProcesses(t, weir, 3, "--memory-limit", "256MiB"), c)
			r.row("%d | %s | %s | %.2f s | %.2f s | %.2f s", waits.count(), c.role, c.listed,
				waits.percentile(50)/1000, waits.percentile(99)/1000, waits.percentile(100)/1000)
		})
	}
}

// failure is one case of TestFailover. Listed says which nodes the client's service URL names.
type failure struct {
	topics       int
	role, listed string
}

// failOver returns, for each topic, the time from the kill to the receipt for a publish made after it.
func failOver(t *testing.T, nodes []*process, c failure) *timings {
	const namespace = "public/busy"
	topics, killLeader := shrunk(c.topics), c.role == "leader"
	owner := nodes[slices.IndexFunc(nodes, func(p *process) bool {
		return (p.metric("weir_raft_is_leader") == 1) == killLeader
	})]
	owner.mustRequest(http.MethodPut, "/admin/v2/namespaces/"+namespace, `{"bundles":{"numBundles":1}}`)
	bundle := "/admin/v2/namespaces/" + namespace + "/0x00000000_0xffffffff"
	owner.mustRequest(http.MethodPut, bundle+"/unload?destinationBroker="+owner.name, "")
	var addrs []string
	for _, p := range nodes {
		if p != owner || c.listed == "all three" {
			addrs = append(addrs, p.pulsar)
		}
	}

	var killedAt atomic.Pointer[time.Time]
	var waits timings
	recovered := make([]atomic.Bool, topics)
	client := brokertest.PulsarClient(t, "pulsar://"+strings.Join(addrs, ","))
	stop := publishSteadily(t, client, namespace, topics, 5, func(topic int, sent time.Time) {
		if killed := killedAt.Load(); killed != nil && sent.After(*killed) && !recovered[topic].Swap(true) {
			waits.add(time.Since(*killed))
		}
	})
	defer stop()
	time.Sleep(shrunk(2 * time.Second))
	if owned := owner.metric("weir_topics"); owned != float64(topics) {
		t.Fatalf("%s owns %.0f of the %d topics", owner.name, owned, topics)
	}
	killed := time.Now()
	owner.kill()
	killedAt.Store(&killed)
	brokertest.Eventually(t, "every topic has taken a write", func() bool { return waits.count() == topics })
	return &waits
}

func TestIdleCluster(t *testing.T) {
	r := begin(t, "Nodes", "All ready in", "Idle CPU, median node", "Idle CPU, busiest node", "Resident", "Open files")
	weir := weirBinary(t)
	bySize(t, []int{1, 3, 10, 30}, func(t *testing.T, size int) {
		started := time.Now()
		nodes := startProcesses(t, weir, shrunk(size), "--memory-limit", "256MiB")
		ready := time.Since(started)
		time.Sleep(shrunk(time.Second))
		used := idleCPU(shrunk(3*time.Second), nodes...)
		r.row("%d | %.1f s | %.1f ms/s | %.1f ms/s | %.0f MiB | %.0f", len(nodes), ready.Seconds(),
			used[len(used)/2], slices.Max(used), nodes[0].memory().resident/miB, nodes[0].metric("process_open_fds"))
	})
}
