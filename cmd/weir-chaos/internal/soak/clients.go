package soak

import (
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/internal/localcluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// clients are the connections that last for the whole run, and the counts of all jobs.
type clients struct {
	nodes   []cluster.Node
	log     *slog.Logger
	admin   cluster.Admin
	pulsar  pulsar.Client
	streams []jetstream.JetStream // one for each node

	acknowledged, written, checked, repeated atomic.Int64
}

func connect(ctx context.Context, servers localcluster.Cluster, log *slog.Logger) (*clients, error) {
	c := &clients{log: log}
	for _, s := range servers {
		c.nodes = append(c.nodes, nodeOf(s))
	}
	admins, err := cluster.Admins(ctx, c.nodes)
	if err != nil {
		return nil, err
	}
	c.admin = admins[0]
	if c.pulsar, err = c.dialPulsar(0); err != nil {
		return nil, err
	}
	for node := range c.nodes {
		js, err := c.dialNATS(node)
		if err != nil {
			c.close()
			return nil, err
		}
		c.streams = append(c.streams, js)
	}
	return c, nil
}

func (c *clients) dialPulsar(node int) (pulsar.Client, error) {
	return pulsar.NewClient(pulsar.ClientOptions{
		URL: "pulsar://" + c.nodes[node].PulsarAddr, OperationTimeout: stepTimeout,
		Logger: pulsarlog.NewLoggerWithSlog(c.log),
	})
}

func (c *clients) dialNATS(node int) (jetstream.JetStream, error) {
	conn, err := nats.Connect(c.nodes[node].NATSAddr, nats.MaxReconnects(-1))
	if err != nil {
		return nil, err
	}
	return jetstream.New(conn, jetstream.WithPublishAsyncTimeout(stepTimeout))
}

func (c *clients) close() {
	c.pulsar.Close()
	for _, js := range c.streams {
		js.Conn().Close()
	}
}
