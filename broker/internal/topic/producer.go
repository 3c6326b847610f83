package topic

import (
	"context"
	"crypto/rand"
	"slices"
	"time"

	"github.com/weir/weir/broker/internal/topic/dedup"
	"github.com/weir/weir/metadata"
)

const (
	// admissionPoll is how often a held producer looks again, since stores and quotas send no signal.
	admissionPoll = 100 * time.Millisecond
	// maxQuotaHold is how long a producer is held for a backlog quota before it is told why.
	// It is below the clients' request timeout, which would hide the cause.
	maxQuotaHold = 5 * time.Second
	// A producer with a name of its user's gives way to a twin for twinWindow after it has
	// reconnected, which outlasts the Go client's longest pause, and only after twinSilence.
	twinWindow, twinSilence = 90 * time.Second, time.Second
)

// Access says whether a producer shares its topic.
type Access int

// The access modes of a producer.
const (
	SharedAccess Access = iota
	// ExclusiveAccess fails if there is another producer.
	ExclusiveAccess
	// WaitForExclusive waits until there is no other producer.
	WaitForExclusive
	// ExclusiveWithFencing evicts the other producers.
	ExclusiveWithFencing
)

// Client is a door's side of a producer or a consumer.
type Client interface {
	// Closed says that the broker has detached the client, which should attach again: at next, or
	// after a lookup if next is zero. It is the last call.
	Closed(next metadata.Node)
	// Alive probes the connection, and waits a short while for an answer. Unlike the other
	// methods it is called with no lock held.
	Alive(ctx context.Context) bool
}

// ProducerClient is a door's side of a producer.
type ProducerClient interface {
	Client
	// Stored gives the receipt for a publish. The id is Earliest for a duplicate, and for a batch
	// from which duplicates were cut.
	Stored(tag Tag, id ID)
	// Superseded says that the producer is detached because its client seems to have attached it
	// again. Unlike after Closed, the client must not be told, or it would attach yet again.
	Superseded()
}

// ClientInfo describes a producer or a consumer in stats.
type ClientInfo struct {
	Address, Version string
	Properties       map[string]string
}

// ProducerOptions describes a producer.
type ProducerOptions struct {
	// Name and Role key deduplication. If Name is empty the broker makes one up. Role is who the
	// client has proved to be, and is empty while authentication is off.
	Name, Role string
	// MaxFrameSize is the largest frame that consumers take. It bounds a batch that is cut and
	// compressed again. Zero stands for the size of the original.
	MaxFrameSize int
	// NameIsGenerated says that Name was made up for this same producer, which is reconnecting.
	NameIsGenerated bool
	// Attempt rises each time the client reconnects this producer.
	Attempt uint64
	// Recounts says that the client, if it reconnects before its first receipt, counts on from
	// LastSequenceID again, though the publishes that it is about to resend have those ids too.
	// Such a client gives itself away by resending id 0.
	Recounts bool
	// RelayedID is the client's own number for the producer, if the client has several ways to
	// this node and so may reconnect on one connection while another lives.
	RelayedID *uint64
	Access    Access
	// TopicEpoch is what an exclusive producer was given before it lost its connection, or nil.
	TopicEpoch *uint64
	// OnWait, if set, is called once, with no lock held, if WaitForExclusive has to wait.
	OnWait func(name string)
	// InitialSubscription, if set, is created at the earliest message unless it exists.
	InitialSubscription string
	Info                ClientInfo
}

// Producer publishes to one topic.
type Producer struct {
	topic          *Topic
	client         ProducerClient
	options        ProducerOptions
	since          time.Time
	topicEpoch     uint64
	lastSequenceID int64

	// Guarded by topic.mu.
	detached   bool // publishes are dropped; receipts for earlier ones still go out
	in         meter
	ids        *dedup.Producer // nil while deduplication is off
	claimed    bool            // its claim to the name may not be durable yet
	mayRecount bool            // see ProducerOptions.Recounts
	// lastPublish is zero before the first.
	lastPublish time.Time
}

// Name returns the producer's name, given or made up.
func (p *Producer) Name() string { return p.options.Name }

// LastSequenceID returns the highest sequence id stored under the producer's name and role, or -1
// if there is none or deduplication is off.
func (p *Producer) LastSequenceID() int64 { return p.lastSequenceID }

// TopicEpoch returns the epoch of an exclusive producer.
func (p *Producer) TopicEpoch() (epoch uint64, exclusive bool) {
	return p.topicEpoch, p.options.Access != SharedAccess
}

// AddProducer attaches a producer. It holds the request, until ctx ends, while the topic can't
// take publishes or the access mode says to wait. Once it has succeeded, and possibly just
// before it returns, the client may be told that it is closed.
func (t *Topic) AddProducer(ctx context.Context, options ProducerOptions, client ProducerClient) (*Producer, error) {
	if options.Name == "" {
		options.Name, options.NameIsGenerated = "weir-"+rand.Text()[:16], true
	}
	if err := checkName(InvalidRequest, "producer", options.Name); err != nil {
		return nil, err
	}
	if err := checkProperties(options.Info.Properties); err != nil {
		return nil, err
	}
	if options.InitialSubscription != "" && t.name.Persistent() {
		if _, err := t.NextUnacked(options.InitialSubscription, 0); err != nil &&
			!valueOr(t.service.state.PoliciesOf(string(t.name)).SubscriptionCreation, true) {
			return nil, errorf(InvalidRequest, "%v, and doesn't create them on first use", err)
		}
		err := t.CreateSubscription(ctx, options.InitialSubscription, Position{ID: Earliest}, nil)
		if err != nil && KindOf(err) != Conflict {
			return nil, err
		}
	}
	t.mu.Lock()
	overQuota := t.overQuota != nil
	t.mu.Unlock()
	if overQuota {
		t.limitBacklogNow(ctx) // the backlog may have just been cleared, or the quota lifted
	}
	p := &Producer{topic: t, client: client, options: options, since: time.Now(), lastSequenceID: -1}
	p.mayRecount = options.Recounts && options.Attempt > 0
	if err := t.admit(ctx, p); err != nil {
		return nil, err
	}
	err := t.await(ctx, p.findLastSequenceID)
	if err == nil && options.Access != SharedAccess {
		err = t.await(ctx, t.state.whenDurable)
	}
	if err != nil {
		p.Close(nil)
		return nil, err
	}
	return p, nil
}

// admit waits for the producer's turn, and attaches it.
func (t *Topic) admit(ctx context.Context, p *Producer) error {
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.waitingProducers = slices.DeleteFunc(t.waitingProducers, func(w *Producer) bool { return w == p })
	}()
	contested := false
	for onWait := p.options.OnWait; ; {
		t.mu.Lock()
		rival, queued, err := t.attachProducer(p)
		t.mu.Unlock()
		switch kind := KindOf(err); {
		case err == nil:
			return nil
		case rival != nil && !contested:
			// What is in the way may be this same client, behind a connection that has died.
			if contested = rival.client.Alive(ctx) || ctx.Err() != nil; !contested {
				t.mu.Lock()
				rival.evict()
				t.mu.Unlock()
			}
			continue
		case queued && onWait != nil:
			onWait(p.Name())
			onWait = nil
		case queued, kind == Unavailable, kind == QuotaHeld && time.Since(p.since) < maxQuotaHold:
		default:
			return err
		}
		select {
		case <-time.After(admissionPoll):
		case <-ctx.Done():
			return err
		}
	}
}

// attachProducer makes one attempt. On failure it may name a producer that is in the way, or
// have queued this one.
func (t *Topic) attachProducer(p *Producer) (rival *Producer, queued bool, err error) {
	options := p.options
	if t.stopped != nil {
		return nil, false, t.stopped
	}
	if options.Access != SharedAccess && options.TopicEpoch != nil && *options.TopicEpoch < t.facts.ProducerEpoch {
		return nil, false, errorf(ProducerFenced, "another producer has had exclusive access to topic %s since", t.name)
	}
	if err := t.publishBlocker(time.Now()); err != nil {
		return nil, false, err
	}
	if namesake := t.producers[options.Name]; namesake != nil {
		switch {
		case p.succeeds(namesake):
			namesake.detach()
			namesake.client.Superseded()
		case options.Access == ExclusiveWithFencing:
			namesake.evict()
		default:
			return namesake, false, errorf(ProducerBusy, "a producer named %q is connected to topic %s", options.Name, t.name)
		}
	}
	if rival, queued, err = t.checkAccess(p); err != nil {
		return rival, queued, err
	}
	if options.Access != SharedAccess {
		if options.TopicEpoch == nil || *options.TopicEpoch != t.facts.ProducerEpoch {
			t.facts.ProducerEpoch++
			t.state.factsChanged()
		}
		p.topicEpoch = t.facts.ProducerEpoch
	}
	p.attachDedup()
	if t.producers == nil {
		t.producers = map[string]*Producer{}
	}
	t.producers[options.Name] = p
	t.resting.Store(false)
	return nil, false, nil
}

// succeeds reports whether p is its namesake, reconnecting. A name that the broker made up proves
// it. With a user's name it is a guess, for one case: if a connection breaks while a producer
// attaches, the Go client reconnects twice, and never uses the first attachment again.
func (p *Producer) succeeds(namesake *Producer) bool {
	now, before := p.options, namesake.options
	if now.Attempt <= before.Attempt {
		return false
	}
	sameID := now.RelayedID != nil && before.RelayedID != nil && *now.RelayedID == *before.RelayedID
	return now.NameIsGenerated ||
		sameID && before.Attempt > 0 && time.Since(namesake.since) < twinWindow && time.Since(namesake.lastPublish) >= twinSilence
}

// checkAccess applies the access mode.
func (t *Topic) checkAccess(p *Producer) (rival *Producer, queued bool, err error) {
	rival = t.anyProducer()
	switch p.options.Access {
	case SharedAccess:
		if rival != nil && rival.options.Access != SharedAccess || len(t.waitingProducers) > 0 {
			return rival, false, errorf(ProducerBusy, "topic %s has an exclusive producer", t.name)
		}
	case ExclusiveAccess:
		if rival != nil || len(t.waitingProducers) > 0 {
			return rival, false, errorf(ProducerFenced, "topic %s has another producer", t.name)
		}
	case WaitForExclusive:
		if !slices.Contains(t.waitingProducers, p) {
			t.waitingProducers = append(t.waitingProducers, p)
		}
		if rival != nil || t.waitingProducers[0] != p {
			return nil, true, errorf(ProducerBusy, "topic %s has another producer", t.name)
		}
	case ExclusiveWithFencing:
		t.evictProducers()
	}
	return nil, false, nil
}

// anyProducer returns one of the producers, or nil. Any will do to learn the access mode, since
// an exclusive producer is alone.
func (t *Topic) anyProducer() *Producer {
	for _, p := range t.producers {
		return p
	}
	return nil
}

// Close detaches the producer. If done is not nil it is called, with the topic's lock held,
// after the receipts for all that the producer has published.
func (p *Producer) Close(done func()) {
	p.topic.mu.Lock()
	defer p.topic.mu.Unlock()
	p.detach()
	if done != nil {
		p.topic.afterAppends(func(error) { done() })
	}
}

func (p *Producer) detach() {
	if p.detached {
		return
	}
	t := p.topic
	p.detached = true
	p.detachDedup()
	delete(t.producers, p.Name())
	if len(t.producers) == 0 {
		t.producers = nil // an emptied map keeps its memory
	}
}

// evict detaches the producer, and tells it so after the receipts that it is owed. So the client
// sends again exactly what was dropped, and nothing is stored twice.
func (p *Producer) evict() {
	if !p.detached {
		p.detach()
		p.topic.afterAppends(func(error) { p.client.Closed(metadata.Node{}) })
	}
}

func (t *Topic) evictProducers() {
	for _, p := range t.producers {
		p.evict()
	}
}
