package nats_test

import (
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/gate"
)

func TestClientsShareTheLinksBetweenNodes(t *testing.T) {
	brokertest.Slow(t, "connects 900 clients")
	const clientsPerNode, streams = 300, 12
	cluster := brokertest.StartCluster(t, 3, func(n *brokertest.Node) {
		n.Hooks.Limits = func(limits *gate.Limits) { *limits = gate.LimitsFor(1024) }
	})
	r := connect(t, cluster[0].NATSURL())
	for i := range streams {
		r.stream(fmt.Sprint("s", i), streamConfig{})
		cluster[i%3].Own(string(topicOf(fmt.Sprint("s", i))))
	}
	var group errgroup.Group
	for i := range 3 * clientsPerNode {
		client := connect(t, cluster[i%3].NATSURL())
		group.Go(func() (err error) {
			for s := 0; s < streams && err == nil; s++ {
				_, err = client.js.Publish(brokertest.Context(t), fmt.Sprint("s", s, ".a"), nil)
			}
			return err
		})
	}
	r.ok(group.Wait())
	for i := range streams {
		r.equal("stored", must(r.js.Stream(r.Context(), fmt.Sprint("s", i))).CachedInfo().State.Msgs, 3*clientsPerNode)
	}
	for i, node := range cluster {
		// There is one link to each other node and one from it. The first node has one more client.
		r.eventually("sockets beside the clients'", func() any { return node.Sockets.Open() - clientsPerNode },
			[]int{5, 4, 4}[i])
	}
}
