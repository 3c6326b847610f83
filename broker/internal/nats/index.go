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
	// startTimeout is how long a node that starts without its cluster holds publishes.
	startTimeout = 30 * time.Second
)

// streamIndex lists the streams in one state of metadata. It never changes, so publishes read it
// without a lock. A new index also tells the stream queues that owners may have changed.
type streamIndex struct {
	revisions metadata.Revisions
	streams   []*metadata.Stream // in the order of their names
	captures  *subject.Tree[*metadata.Stream]
}

// refresh brings the index up to the local replica of metadata.
func (srv *Server) refresh() *streamIndex {
	srv.refreshing.Lock()
	defer srv.refreshing.Unlock()
	state := srv.config.Group.State()
	old, next := srv.index.Load(), &streamIndex{revisions: state.Revisions()}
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
	srv.index.Store(next)
	return next
}

// catchUp returns an index with every change that was committed before the call.
func (srv *Server) catchUp(ctx context.Context) (*streamIndex, error) {
	err := srv.config.Group.Sync(ctx)
	return srv.refresh(), err
}

// catchUpAtStart catches up once after the start, for the publishes that streamOf holds until then.
func (srv *Server) catchUpAtStart() {
	defer close(srv.caughtUp)
	ctx, cancel := context.WithTimeout(srv.ctx, startTimeout)
	defer cancel()
	_, _ = srv.catchUp(ctx) // after a failure the index follows when it can
}

// streamOf returns the stream that captures a subject, or nil. If it finds none, the index may be stale. So it
// waits and looks again while the node is starting, or if another node, whose replica may be ahead, found a stream.
func (srv *Server) streamOf(s []byte, foundElsewhere bool) *metadata.Stream {
	asked := srv.index.Load()
	if stream := asked.capturing(s); stream != nil {
		return stream
	}
	<-srv.caughtUp
	if foundElsewhere {
		ctx, cancel := context.WithTimeout(srv.ctx, holdLimit)
		defer cancel()
		_, _ = srv.catchUp(ctx) // after a failure the answer is 503, which is true
	}
	if current := srv.index.Load(); current != asked {
		return current.capturing(s)
	}
	return nil
}

// capturing returns the stream that captures a subject, or nil.
func (i *streamIndex) capturing(s []byte) *metadata.Stream {
	var space [1]*metadata.Stream // subjects don't overlap
	if found := i.captures.AppendMatches(space[:0], s); len(found) > 0 {
		return found[0]
	}
	return nil
}

// syncPeers follows a change to a stream, so that every node that answers captures the right subjects.
func (srv *Server) syncPeers(ctx context.Context) {
	srv.refresh()
	srv.syncer.Sync(ctx, srv.config.Cluster.Others()...)
}

func (srv *Server) answerPeers() {
	peers := srv.config.Cluster.Peers
	srv.syncer = cluster.NewSyncer(peers, catchUpMethod, syncTimeout, func(ctx context.Context) error {
		_, err := srv.catchUp(ctx)
		return err
	})
	describe := func(ctx context.Context, _ string, names []string) (map[string]streamInfo, error) {
		ctx, cancel := context.WithTimeout(ctx, describeTimeout)
		defer cancel()
		return srv.describeOwn(ctx, names), nil
	}
	peer.Answer(peers, describeMethod, describe)
}
