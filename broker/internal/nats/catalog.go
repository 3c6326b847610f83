package nats

import (
	"context"
	"time"

	"github.com/weir/weir/broker/internal/cluster"
	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/subject"
	"github.com/weir/weir/metadata"
)

const (
	catchUpMethod peer.Method = "nats.catch-up"
	// syncTimeout is how long a change to a stream waits for the other nodes to learn of it.
	syncTimeout = time.Second
	// informTimeout is how long a node that starts without its cluster holds publishes.
	informTimeout = 30 * time.Second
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

// inform catches up once after the start, for the publishes that streamOf holds until then.
func (d *Door) inform() {
	defer close(d.informed)
	ctx, cancel := context.WithTimeout(d.ctx, informTimeout)
	defer cancel()
	_, _ = d.catchUp(ctx) // after a failure the catalog follows when it can
}

// streamOf returns the stream that captures a subject, or nil. It doubts a miss while the node is
// starting, and if another node, whose replica may be ahead, has found a stream.
func (d *Door) streamOf(s []byte, foundElsewhere bool) *metadata.Stream {
	asked := d.catalog.Load()
	if stream := asked.capturing(s); stream != nil {
		return stream
	}
	<-d.informed
	if foundElsewhere {
		ctx, cancel := context.WithTimeout(d.ctx, holdLimit)
		defer cancel()
		_, _ = d.catchUp(ctx) // after a failure the answer is 503, which is true
	}
	if current := d.catalog.Load(); current != asked {
		return current.capturing(s)
	}
	return nil
}

// capturing returns the stream that captures a subject, or nil.
func (c *catalog) capturing(s []byte) *metadata.Stream {
	var space [1]*metadata.Stream // subjects don't overlap
	if found := c.captures.AppendMatches(space[:0], s); len(found) > 0 {
		return found[0]
	}
	return nil
}

// syncPeers follows a change to a stream, so that every node that answers captures the right subjects.
func (d *Door) syncPeers(ctx context.Context) {
	d.refresh()
	d.syncer.Sync(ctx, d.config.Cluster.Others()...)
}

func (d *Door) answerPeers() {
	peers := d.config.Cluster.Peers
	d.syncer = cluster.NewSyncer(peers, catchUpMethod, syncTimeout, func(ctx context.Context) error {
		_, err := d.catchUp(ctx)
		return err
	})
	peer.Answer(peers, describeMethod, func(ctx context.Context, _ string, names []string) (map[string]streamInfo, error) {
		ctx, cancel := context.WithTimeout(ctx, describeTimeout)
		defer cancel()
		return d.describeOwn(ctx, names), nil
	})
}
