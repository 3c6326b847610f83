package nats

import (
	"context"
	"sync"
	"time"

	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/subject"
	"github.com/weir/weir/metadata"
)

const (
	catchUpMethod peer.Method = "nats.catch-up"
	// spreadTimeout is how long a change to a stream waits for the other nodes to learn of it.
	spreadTimeout = time.Second
)

// catalog is the streams as one state of metadata has them. It never changes, so publishes read it
// without a lock. A new one also says that owners may have changed.
type catalog struct {
	revisions metadata.Revisions
	streams   []*metadata.Stream // in the order of their names
	captures  *subject.Tree[*metadata.Stream]
}

// refresh brings the catalog up to the local replica of metadata.
func (d *Door) refresh() *catalog {
	d.refreshing.Lock()
	defer d.refreshing.Unlock()
	state := d.config.Group.State()
	old, next := d.catalog.Load(), &catalog{revisions: state.Revisions()}
	next.revisions.Catalog = 0 // a new topic concerns no stream
	switch {
	case old != nil && old.revisions == next.revisions:
		return old
	case old != nil && old.revisions.Settings == next.revisions.Settings:
		next.streams, next.captures = old.streams, old.captures
	default:
		next.captures = new(subject.Tree[*metadata.Stream])
		for _, record := range state.Streams() {
			next.streams = append(next.streams, record.Stream)
			for _, filter := range record.Stream.Subjects {
				next.captures.Add(filter, record.Stream)
			}
		}
	}
	d.catalog.Store(next)
	return next
}

// catchUp returns a catalog with every change that was committed before the call.
func (d *Door) catchUp(ctx context.Context) (*catalog, error) {
	err := d.config.Group.Sync(ctx)
	return d.refresh(), err
}

// capturing returns the stream that captures a subject, or nil.
func (c *catalog) capturing(s []byte) *metadata.Stream {
	var space [1]*metadata.Stream // subjects don't overlap
	if found := c.captures.AppendMatches(space[:0], s); len(found) > 0 {
		return found[0]
	}
	return nil
}

// spread has every node that answers catch up, so that whoever hears of a change to a stream can
// rely on it at any node.
func (d *Door) spread(ctx context.Context) {
	d.refresh()
	ctx, cancel := context.WithTimeout(ctx, spreadTimeout)
	defer cancel()
	var calls sync.WaitGroup
	for _, node := range d.config.Group.State().Nodes() {
		if node.Name != d.config.Self.Name && d.config.Alive(node.Name) {
			// A node that misses this still gets the change from Raft.
			calls.Go(func() { _ = d.config.Peers.Ask(ctx, node.Name, catchUpMethod, struct{}{}, nil) })
		}
	}
	calls.Wait()
}

func (d *Door) answerPeers() {
	peer.Answer(d.config.Peers, catchUpMethod, func(ctx context.Context, _ string, _ struct{}) (struct{}, error) {
		ctx, cancel := context.WithTimeout(ctx, spreadTimeout)
		defer cancel()
		_, err := d.catchUp(ctx)
		return struct{}{}, err
	})
	peer.Answer(d.config.Peers, describeMethod, func(ctx context.Context, _ string, names []string) (map[string]streamInfo, error) {
		ctx, cancel := context.WithTimeout(ctx, describeTimeout)
		defer cancel()
		return d.describeOwn(ctx, names), nil
	})
}
