package topic

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/metadata"
)

// maxParallelDrains is high because draining mostly waits, and Raft batches the seals.
const maxParallelDrains = 1024

// Loads implements balance.Host.
func (s *Service) Loads() []balance.TopicLoad {
	var loads []balance.TopicLoad
	for _, t := range s.awake() {
		t.mu.Lock()
		if sessions := t.sessions(); sessions > 0 || !t.in.idle() || !t.out.idle() {
			loads = append(loads, balance.TopicLoad{
				Name:     string(t.name),
				Sessions: sessions,
				Messages: uint64(t.in.Messages + t.out.Messages),
				BytesIn:  uint64(t.in.Bytes),
				BytesOut: uint64(t.out.Bytes),
			})
		}
		t.mu.Unlock()
	}
	return loads
}

// Release implements balance.Host.
func (s *Service) Release(ctx context.Context, namespace string, b metadata.Bundle) (finish func(next metadata.Node)) {
	var topics []*Topic
	var drains errgroup.Group
	drains.SetLimit(maxParallelDrains)
	for _, t := range s.registered() {
		if t.name.Namespace() == namespace && b.Contains(metadata.Hash(string(t.name))) {
			topics = append(topics, t)
			drains.Go(func() error { t.drain(ctx); return nil })
		}
	}
	_ = drains.Wait() // no drain returns an error
	return func(next metadata.Node) {
		if next.Name == s.config.Self {
			next = metadata.Node{}
		}
		for _, t := range topics {
			t.stop(errMoving(t.name), next)
		}
	}
}

// Isolated implements balance.Host.
func (s *Service) Isolated() {
	s.stopAll(errorf(NotOwner, "node %s is cut off from its cluster", s.config.Self))
}

func (s *Service) stopAll(cause error) {
	for _, t := range s.registered() {
		t.stop(cause, metadata.Node{})
	}
}
