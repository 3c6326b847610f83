package workload

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	// operationTimeouts is how many times Config.Timeout an operation may take, faults included.
	operationTimeouts = 3
	policyInterval    = 800 * time.Millisecond
	// linger is how long old clients go on after their topic is deleted, and again after it is made anew.
	linger = 300 * time.Millisecond
)

var errNotSent = errors.New("the request was not sent")

// requestContext lets a request wait for its answer through any fault. If it were abandoned, a paused node could carry
// it out later, against the next generation of its topic. Relayed nodes get a shorter wait: they are containers,
// which may come back from a partition at another address and never answer.
func (l *Load) requestContext() (context.Context, context.CancelFunc) {
	if l.Relayed {
		return context.WithTimeout(l.ctx, l.Timeout/2)
	}
	return context.WithTimeout(l.ctx, operationTimeouts*l.Timeout)
}

// askAnyNode sends a request to a random node if that node is alive, whether or not it can reach the others.
func (l *Load) askAnyNode(request func(context.Context, cluster.Admin) error) error {
	admin := l.Admins[rand.IntN(len(l.Admins))]
	if err := admin.Alive(l.ctx); err != nil {
		return errors.Join(errNotSent, err)
	}
	ctx, cancel := l.requestContext()
	defer cancel()
	return request(ctx, admin)
}

// operate tries until it succeeds, and reports whether it did. It records the operation, whose
// failure fails the run.
func (l *Load) operate(kind, detail string, try func() error) bool {
	record := history.Fault{Kind: kind, Detail: detail, Operation: true, From: l.Recorder.Now()}
	for err := try(); err != nil; err = try() {
		l.Log.Warn("an operation failed", "kind", kind, "detail", detail, "error", err)
		if l.Recorder.Now()-record.From > operationTimeouts*l.Timeout {
			record.Error = err.Error()
			break
		}
		if !pause(l.ctx, retryPause) {
			return false
		}
	}
	record.To = l.Recorder.Now()
	l.Recorder.Fault(record)
	return record.Error == ""
}

// changePolicies makes a topic's changes, which come in pairs, and stops only after a whole pair.
func (l *Load) changePolicies(t topic) {
	turnedOn := func() {}
	for i := 0; pause(l.producing, policyInterval) || i%2 == 1; i++ {
		change := t.changes[i%len(t.changes)]
		on, isDeduplication := change.Value.(bool)
		if isDeduplication && !on {
			turnedOn = l.Recorder.Undeduplicate(t.name)
		}
		done := l.operate("policy", t.name+": "+change.String(), func() error {
			err := l.askAnyNode(func(ctx context.Context, a cluster.Admin) error {
				return a.SetPolicy(ctx, t.name, change)
			})
			if err != nil && isDeduplication && !on && !errors.Is(err, errNotSent) {
				// This request may yet be carried out, even after the one that turns deduplication on.
				turnedOn = func() {}
			}
			return err
		})
		if !done {
			return
		}
		if isDeduplication && on {
			turnedOn()
		}
	}
}

func (l *Load) startRecreating(i *incarnation) error {
	if err := l.openIncarnation(i); err != nil {
		return err
	}
	l.operators.Go(func() {
		for again := true; again; {
			again = pause(l.producing, i.lifetime) && l.recreate(i)
		}
		i.clients.stopProducing()
		i.clients.producers.Wait()
	})
	l.onClose(func() { l.operators.Wait(); l.closeIncarnation(i) })
	return nil
}

func (l *Load) openIncarnation(i *incarnation) error {
	i.clients = newSession(l.ctx, l.Config)
	err := i.clients.open(i.topic, i.generation)
	if err != nil {
		l.closeIncarnation(i)
	}
	return err
}

func (l *Load) closeIncarnation(i *incarnation) {
	ctx, cancel := context.WithTimeout(context.Background(), l.Timeout)
	defer cancel()
	i.clients.close(ctx)
	// The Go client calls nobody back for a message that was in an open batch.
	l.Recorder.Abandon(i.name)
}

// recreate deletes a topic and makes it again, and reports whether it did. Unless they are closed
// first, the old clients go on sending meanwhile, and may make the topic again by reconnecting.
func (l *Load) recreate(i *incarnation) bool {
	if i.closesFirst {
		i.clients.stopProducing()
		i.clients.producers.Wait()
	}
	// Waiting here is what keeps the deletion from hiding an earlier loss.
	for before := l.Recorder.Now(); l.Recorder.TopicCaughtUp(i.name, before) != nil; {
		if !pause(l.producing, tick) {
			return false
		}
	}
	if i.closesFirst {
		l.closeIncarnation(i)
	}
	deduplicated := func() {}
	if !i.stream {
		deduplicated = l.Recorder.Undeduplicate(i.name) // the new topic knows no ids, and at first has no policies
	}
	if !l.delete(i.topic) {
		return false
	}
	pause(l.ctx, linger)
	i.generation++
	if !l.operate("create", i.name, func() error { return l.create(i.topic, i.generation) }) {
		return false
	}
	deduplicated()
	pause(l.ctx, linger)
	l.closeIncarnation(i)
	return l.operate("open", i.name, func() error { return l.openIncarnation(i) })
}

func (l *Load) delete(t topic) bool {
	answered, tried := l.Recorder.Delete(t.name), false
	deleted := l.operate("delete", t.name, func() (err error) {
		if t.stream {
			err = l.manageStreams(func(ctx context.Context, client jetstream.JetStream) error {
				return client.DeleteStream(ctx, t.name)
			})
		} else {
			err = l.askAnyNode(func(ctx context.Context, a cluster.Admin) error {
				return a.DeleteTopic(ctx, t.name, t.partitions > 0)
			})
		}
		if errors.Is(err, jetstream.ErrStreamNotFound) || endpoint.HasStatus(err, http.StatusNotFound) {
			if tried {
				return nil // an attempt that had no answer was carried out
			}
			return err
		}
		tried = tried || !errors.Is(err, errNotSent)
		return err
	})
	if deleted {
		answered()
	}
	return deleted
}
