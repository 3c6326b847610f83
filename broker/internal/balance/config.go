package balance

import (
	"cmp"
	"context"
	"math"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/clock"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/metadata"
)

// Host is the part of a node that serves topics.
type Host interface {
	// Loads lists the loaded topics that have sessions or had traffic lately.
	Loads() []TopicLoad
	// Release drains the loaded topics of a bundle and seals their ledgers. It gives up when ctx
	// ends. Calling finish tells their clients to go to next, or to look up again if next is zero.
	// Owner holds lookups for the bundle from before Release until just before finish.
	Release(ctx context.Context, namespace string, b metadata.Bundle) (finish func(next metadata.Node))
	// Isolated closes all clients, because this node is cut off from the cluster.
	Isolated()
}

// TopicLoad is the load that one topic puts on its owner. The counters rise for as long as the topic is loaded.
type TopicLoad struct {
	Name              string
	Sessions          int    // producers and consumers
	Messages          uint64 // in and out
	BytesIn, BytesOut uint64
}

// StoreHealth is what a node tells the others about its store and the ledgers that it repairs.
type StoreHealth struct {
	LowDisk         bool `json:"lowDisk,omitempty"`
	InDoubt         bool `json:"inDoubt,omitempty"`
	UnderReplicated int  `json:"underReplicated,omitempty"`
}

// Limits are the loads above which a bundle splits. Zero means the default.
type Limits struct {
	Topics      int     // 1,000
	Sessions    int     // 1,000
	MessageRate float64 // 30,000 a second, in and out
	ByteRate    float64 // 100 MiB a second, in and out
}

// Tuning holds the settings that have no flag. Zero means the default.
type Tuning struct {
	NoSplitting, NoShedding bool
	// Round is the time between load samples, and between decisions to split or shed: 1 s.
	Round time.Duration
	// Silence is how long a peer may leave heartbeats unanswered before it counts as down: 3 s.
	Silence time.Duration
	// CPU replaces the measurement of CPU use as a share of the quota. Nodes that run in one process need it,
	// because they would all measure the same.
	CPU func() float64
}

// Config is what a Balancer needs. Its functions are called from the Balancer's goroutines, and
// not before Start.
type Config struct {
	Self  string // this node's name
	Group *metadata.Group
	Peers *peer.Transport
	Host  Host
	Log   *zap.Logger

	// Clock is the node's time of day, which heartbeats compare with those of its peers.
	Clock *clock.Clock
	// StoreHealth is called several times a second and must not block.
	StoreHealth func() StoreHealth
	// Memory returns the share of the node's memory that is in use, without caches, from 0 to 1.
	Memory func() float64
	// NetworkCapacity is the client traffic, in bytes a second each way, that counts as full use.
	// Zero leaves the network out of usage.
	NetworkCapacity float64
	// Replication is the cluster's setting, or zero if it follows the number of members.
	Replication metadata.Replication

	Limits Limits
	Tuning Tuning
}

func (c Config) withDefaults() Config {
	if c.Clock == nil {
		c.Clock = clock.New(time.Now, c.Log)
	}
	c.NetworkCapacity = cmp.Or(c.NetworkCapacity, math.Inf(1))
	c.Limits.Topics = cmp.Or(c.Limits.Topics, 1000)
	c.Limits.Sessions = cmp.Or(c.Limits.Sessions, 1000)
	c.Limits.MessageRate = cmp.Or(c.Limits.MessageRate, 30_000)
	c.Limits.ByteRate = cmp.Or(c.Limits.ByteRate, 100<<20)
	c.Tuning.Round = cmp.Or(c.Tuning.Round, time.Second)
	c.Tuning.Silence = cmp.Or(c.Tuning.Silence, 3*time.Second)
	return c
}
