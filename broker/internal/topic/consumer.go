package topic

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// Delivery is an entry on its way to a consumer.
type Delivery struct {
	Entry entry.Entry
	ID    ID
	// Unacked is nil unless the entry is partly acknowledged; then it marks what is still wanted.
	Unacked      []uint64
	Redeliveries int
	// Epoch is the consumer's epoch at the time, or nil if it has none.
	Epoch *uint64
}

// ConsumerClient is a door's side of a consumer.
type ConsumerClient interface {
	Client
	// Deliver queues an entry. It is handed len(d.Entry) bytes of the Reads share, to release
	// once the entry is written or dropped. If it reports that the connection is full, the door
	// calls Consumer.Writable when there is room again.
	Deliver(d Delivery) (writable bool)
	// ActiveChanged tells a Failover consumer whether it is the one that gets messages.
	ActiveChanged(active bool)
	// EndOfTopic says that the topic is terminated and all of it acknowledged.
	EndOfTopic()
}

// SubscribeOptions describes a consumer, and the subscription to create for it if there is none.
type SubscribeOptions struct {
	Subscription string
	Type         dispatcher.Type
	// Durable subscriptions outlive their consumers. None on a non-persistent topic is.
	Durable bool
	// Start and Properties count only for a new subscription.
	Start      Position
	Properties map[string]string

	Consumer dispatcher.ConsumerOptions
	// Epoch is stamped on deliveries, for clients that use it to drop those from before a rewind.
	Epoch *uint64
	Info  ClientInfo
}

// Consumer receives messages from one subscription.
type Consumer struct {
	subscription *subscription
	client       ConsumerClient
	id           dispatcher.ConsumerID
	name         string
	info         ClientInfo
	since        time.Time

	// Guarded by the topic's lock.
	detached bool
	toldEnd  bool
	epoch    *uint64
	out      meter
}

var errDetached = errorf(NotOwner, "the consumer is closed")

// Subscribe attaches a consumer, with no permits. The client may be called before it returns.
func (t *Topic) Subscribe(ctx context.Context, options SubscribeOptions, client ConsumerClient) (*Consumer, error) {
	if name := options.Consumer.Name; name != "" {
		if err := checkName(InvalidRequest, "consumer", name); err != nil {
			return nil, err
		}
	}
	if err := checkProperties(options.Info.Properties); err != nil {
		return nil, err
	}
	if !t.name.Persistent() {
		options.Durable, options.Start = false, Position{ID: Latest}
	}
	start, err := t.resolve(ctx, options.Start)
	if err != nil {
		return nil, err
	}
	c := &Consumer{client: client, name: options.Consumer.Name, info: options.Info, since: time.Now(), epoch: options.Epoch}
	t.mu.Lock()
	rival, err := t.attachConsumer(c, options, start)
	t.mu.Unlock()
	// What is in the way may be this same client, behind a connection that has died.
	if rival != nil && !rival.client.Alive(ctx) && ctx.Err() == nil {
		t.mu.Lock()
		rival.evict()
		_, err = t.attachConsumer(c, options, start)
		t.mu.Unlock()
	}
	if err != nil {
		return nil, err
	}
	if options.Durable {
		if err := t.await(ctx, t.state.whenDurable); err != nil {
			c.Close(nil)
			return nil, err
		}
	}
	return c, nil
}

// attachConsumer makes one attempt. On failure it may name a consumer that is in the way.
func (t *Topic) attachConsumer(c *Consumer, options SubscribeOptions, start int64) (rival *Consumer, err error) {
	if t.stopped != nil {
		return nil, t.stopped
	}
	s := t.subscriptions[options.Subscription]
	isNew := s == nil
	switch {
	case isNew && options.Durable && !valueOr(t.policies.SubscriptionCreation, true):
		return nil, errorf(SubscriptionNotFound, "topic %s has no subscription %q, and doesn't create them on first use", t.name, options.Subscription)
	case isNew:
		s, err = t.createSubscription(options.Subscription, subscriptionSettings{Properties: options.Properties}, start, options.Durable)
		if err != nil {
			return nil, err
		}
	case s.settings.Stream != 0:
		return nil, errorf(InvalidRequest, "subscription %q belongs to JetStream; choose another name", s.name)
	case s.durable != options.Durable:
		return nil, errorf(InvalidRequest, "a reader and a durable subscription can't share the name %q", s.name)
	}
	if rival, err = s.attach(c, options); err != nil && isNew {
		s.remove()
	}
	return rival, err
}

func (s *subscription) attach(c *Consumer, options SubscribeOptions) (rival *Consumer, err error) {
	t := s.topic
	for _, other := range s.consumers {
		if rival == nil || other.name == c.name { // a client that reconnects keeps its name
			rival = other
		}
	}
	if s.dispatcher == nil || s.dispatcher.Type() != options.Type {
		if rival != nil {
			return rival, errorf(ConsumerBusy, "subscription %q has consumers of type %s", s.name, s.dispatcher.Type())
		}
		s.dispatcher = dispatcher.New(dispatcher.Config{
			Type: options.Type, Cursor: s.cursor, Partition: t.name.Partition(), ImpreciseReads: t.service.config.ImpreciseReads,
		})
	}
	t.resting.Store(false)
	s.lastID++
	switch err := s.dispatcher.Add(s.lastID, options.Consumer); {
	case errors.Is(err, dispatcher.ErrRanges):
		return rival, errorf(RangeConflict, "subscription %q: %v", s.name, err)
	case err != nil:
		return rival, errorf(ConsumerBusy, "subscription %q: %v", s.name, err)
	}
	if s.consumers == nil {
		s.consumers = map[dispatcher.ConsumerID]*Consumer{}
	}
	c.subscription, c.id = s, s.lastID
	s.consumers[c.id], s.keepUntil = c, time.Time{}
	s.follow()
	s.announceActive(c)
	s.wake()
	return nil, nil
}

// announceActive tells the Failover consumers who is active if that has changed, and tells a
// newcomer in any case.
func (s *subscription) announceActive(newcomer *Consumer) {
	was := s.active
	if s.active = s.dispatcher.Active(); s.dispatcher.Type() != dispatcher.Failover {
		return
	}
	for _, c := range s.consumers {
		if s.active != was || c == newcomer {
			c.client.ActiveChanged(c.id == s.active)
		}
	}
}

func (c *Consumer) detach() {
	if c.detached {
		return
	}
	s := c.subscription
	c.detached = true
	delete(s.consumers, c.id)
	s.dispatcher.Remove(c.id)
	s.announceActive(nil)
	if len(s.consumers) > 0 {
		s.wake()
		return
	}
	s.consumers = nil // an emptied map keeps its memory
	s.rest()
	if !s.durable && s.keepUntil.IsZero() && s.topic.subscriptions[s.name] == s {
		delete(s.topic.subscriptions, s.name)
	}
}

func (c *Consumer) evict() {
	if !c.detached {
		c.detach()
		c.client.Closed(metadata.Node{})
	}
}

// Topic returns the topic that the consumer reads.
func (c *Consumer) Topic() *Topic { return c.subscription.topic }

// steer changes the dispatcher on behalf of a consumer that is still attached.
func (c *Consumer) steer(change func(*dispatcher.Dispatcher)) {
	s := c.subscription
	s.topic.mu.Lock()
	defer s.topic.mu.Unlock()
	if !c.detached {
		change(s.dispatcher)
		s.wake()
	}
}

// Flow grants permits for that many more messages.
func (c *Consumer) Flow(permits int) {
	c.steer(func(d *dispatcher.Dispatcher) { d.Flow(c.id, permits) })
}

// Writable says that the consumer's connection has room again.
func (c *Consumer) Writable() {
	c.steer(func(d *dispatcher.Dispatcher) { d.SetWritable(c.id, true) })
}

// Redeliver sends back the entries with those ids, or all that the consumer holds if there are
// none. An epoch, if given, takes effect in the same step.
func (c *Consumer) Redeliver(ids []ID, epoch *uint64) {
	var firsts []int64
	for _, id := range ids {
		if id.Ledger == int64(c.Topic().incarnation) {
			firsts = append(firsts, id.Entry)
		}
	}
	if len(ids) > 0 && len(firsts) == 0 {
		return
	}
	c.steer(func(d *dispatcher.Dispatcher) {
		if epoch != nil {
			c.epoch = epoch
		}
		d.Redeliver(c.id, firsts)
	})
}

// Seek moves the consumer's subscription, and closes all its consumers, this one included.
func (c *Consumer) Seek(ctx context.Context, to Position) error {
	sequence, err := c.Topic().resolve(ctx, to)
	if err != nil {
		return err
	}
	return c.Topic().update(ctx, func() error {
		if c.detached {
			return errDetached
		}
		c.subscription.seek(sequence)
		return nil
	})
}

// Unsubscribe deletes the consumer's subscription. Without force it refuses while there are
// other consumers. This consumer is detached without being told.
func (c *Consumer) Unsubscribe(ctx context.Context, force bool) error {
	s := c.subscription
	return s.topic.update(ctx, func() error {
		if c.detached {
			return errDetached
		}
		if len(s.consumers) > 1 && !force {
			return errorf(ConsumerBusy, "subscription %q has %d other consumers", s.name, len(s.consumers)-1)
		}
		c.detach()
		s.remove()
		return nil
	})
}

// MarkDeleted returns the id of the last entry before the first that the subscription still needs.
func (c *Consumer) MarkDeleted(ctx context.Context) (ID, error) {
	t := c.Topic()
	t.mu.Lock()
	floor := c.subscription.cursor.Floor()
	t.mu.Unlock()
	return t.IDBefore(ctx, floor)
}

// Close detaches the consumer; what it holds goes to others. If done is not nil it is called,
// with the topic's lock held, once the consumer's acks are durable or can't be made so.
func (c *Consumer) Close(done func()) {
	t := c.Topic()
	t.mu.Lock()
	defer t.mu.Unlock()
	c.detach()
	if done != nil {
		c.subscription.whenDurable(func(error) { done() })
	}
}
