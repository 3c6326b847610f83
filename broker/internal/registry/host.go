package registry

import (
	"context"
	"slices"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// maxParallelDrains is high because draining mostly waits, and Raft batches the seals.
const maxParallelDrains = 1024

// Loads implements balance.Host.
func (r *Registry) Loads() []balance.TopicLoad {
	var loads []balance.TopicLoad
	for _, t := range r.busy() {
		if u := t.Usage(); u.Clients > 0 || u.Flowing {
			loads = append(loads, balance.TopicLoad{
				Name:     string(t.Name()),
				Sessions: u.Clients,
				Messages: uint64(u.In.Messages + u.Out.Messages),
				BytesIn:  uint64(u.In.Bytes),
				BytesOut: uint64(u.Out.Bytes),
			})
		}
	}
	return loads
}

// Release implements balance.Host.
func (r *Registry) Release(ctx context.Context, namespace string, b metadata.Bundle) (finish func(next metadata.Node)) {
	topics := slices.DeleteFunc(r.all(), func(t *topic.Topic) bool {
		return t.Name().Namespace() != namespace || !b.Contains(metadata.Hash(string(t.Name())))
	})
	sched.ForEach(r.env.Sched, topics, maxParallelDrains, func(t *topic.Topic) { t.Drain(ctx) })
	return func(next metadata.Node) {
		if next.Name == r.config.Self {
			next = metadata.Node{}
		}
		for _, t := range topics {
			t.Stop(topic.ErrMoving(t.Name()), next)
		}
	}
}

// Isolated implements balance.Host.
func (r *Registry) Isolated() {
	r.stopAll(errkind.NotOwner.Errorf("node %s is cut off from its cluster", r.config.Self))
}

func (r *Registry) stopAll(cause error) {
	for _, t := range r.all() {
		t.Stop(cause, metadata.Node{})
	}
}

// topicHost is the registry as its topics see it. It implements topic.Host.
type topicHost Registry

func (h *topicHost) Owns(ctx context.Context, t *topic.Topic) (bool, error) {
	owner, err := h.config.Owner(ctx, string(t.Name()))
	return owner.Local && owner.Epoch == t.Epoch(), err
}

func (h *topicHost) Wake(t *topic.Topic) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if e, found := h.topics.Get(t.Name()); found {
		(*Registry)(h).enqueue(e, nextTick)
	}
}

func (h *topicHost) Forget(t *topic.Topic) {
	h.mu.Lock()
	defer h.mu.Unlock()
	e, _ := h.topics.Delete(t.Name())
	(*Registry)(h).dequeue(e)
	e.forgotten = true
	close(e.gone)
}
