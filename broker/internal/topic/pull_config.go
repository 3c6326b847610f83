package topic

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// The defaults of JetStream.
const (
	defaultAckWait       = 30 * time.Second
	defaultMaxAckPending = 1000
	defaultMaxWaiting    = 512
	defaultIdleLimit     = 5 * time.Second
)

// The deliver policies.
const (
	deliverAll          = "all"
	deliverLast         = "last"
	deliverNew          = "new"
	deliverFromSequence = "by_start_sequence"
	deliverFromTime     = "by_start_time"
)

var ackPolicies = map[string]dispatcher.AckPolicy{"explicit": dispatcher.AckExplicit, "all": dispatcher.AckAll, "none": dispatcher.AckNone}

// PullConfig is what a user sets for a pull consumer, under JetStream's names.
type PullConfig struct {
	Name        string            `json:"name"`
	Durable     string            `json:"durable_name,omitempty"`
	Description string            `json:"description,omitempty"`
	Metadata    map[string]string `json:"metadata,omitempty"`

	DeliverPolicy string `json:"deliver_policy"`
	// StartSequence counts from 1.
	StartSequence uint64    `json:"opt_start_seq,omitempty"`
	StartTime     time.Time `json:"opt_start_time,omitzero"`
	Filter        string    `json:"filter_subject,omitempty"`
	Filters       []string  `json:"filter_subjects,omitempty"`
	ReplayPolicy  string    `json:"replay_policy"`

	AckPolicy     string        `json:"ack_policy"`
	AckWait       time.Duration `json:"ack_wait,omitempty"`
	MaxDeliver    int           `json:"max_deliver"`
	MaxAckPending int           `json:"max_ack_pending,omitempty"`

	// These limit pulls.
	MaxWaiting int           `json:"max_waiting"`
	MaxBatch   int           `json:"max_batch,omitempty"`
	MaxExpires time.Duration `json:"max_expires,omitempty"`
	MaxBytes   int64         `json:"max_bytes,omitempty"`

	// IdleLimit is how long it may go unused before it is deleted, or 0 for ever.
	IdleLimit time.Duration `json:"inactive_threshold,omitempty"`
	Replicas  int           `json:"num_replicas"`
	InMemory  bool          `json:"mem_storage,omitempty"`
}

// pullSettings are what the state log keeps of a pull consumer besides its cursor.
type pullSettings struct {
	Config  PullConfig `json:"config"`
	Created time.Time  `json:"created"`
	// Mark is stored from version 2 on.
	Mark Mark `json:"mark,omitempty"`
}

func (c *PullConfig) filters() []string {
	if c.Filter != "" {
		return []string{c.Filter}
	}
	return c.Filters
}

func (c *PullConfig) forDispatcher() dispatcher.PullConfig {
	return dispatcher.PullConfig{AckPolicy: ackPolicies[c.AckPolicy], AckWait: c.AckWait, MaxDeliver: c.MaxDeliver, MaxAckPending: c.MaxAckPending}
}

// complete fills in the defaults and checks the result.
func (c *PullConfig) complete() error {
	c.Name = cmp.Or(c.Name, c.Durable, rand.Text()[:16])
	c.DeliverPolicy, c.ReplayPolicy = cmp.Or(c.DeliverPolicy, deliverAll), cmp.Or(c.ReplayPolicy, "instant")
	c.AckPolicy, c.StartTime = cmp.Or(c.AckPolicy, "none"), c.StartTime.UTC()
	c.MaxDeliver, c.MaxWaiting = limitOrNone(c.MaxDeliver), cmp.Or(c.MaxWaiting, defaultMaxWaiting)
	policy, knownPolicy := ackPolicies[c.AckPolicy]
	if policy != dispatcher.AckNone {
		c.AckWait, c.MaxAckPending = cmp.Or(c.AckWait, defaultAckWait), cmp.Or(c.MaxAckPending, defaultMaxAckPending)
	}
	if c.Durable == "" {
		c.IdleLimit = cmp.Or(c.IdleLimit, defaultIdleLimit)
	}
	if len(c.Metadata) == 0 {
		c.Metadata = nil
	}
	if len(c.Filters) == 0 {
		c.Filters = nil
	}
	switch {
	case c.Durable != "" && c.Durable != c.Name:
		return Refusef(BadConsumerConfig, "consumer durable and name have to be equal if both are provided")
	case !slices.Contains([]string{deliverAll, deliverLast, deliverNew, deliverFromSequence, deliverFromTime}, c.DeliverPolicy):
		return Refusef(Unsupported, "deliver_policy %.100q is not supported", c.DeliverPolicy)
	case c.ReplayPolicy != "instant":
		return Refusef(Unsupported, "replay_policy %.100q is not supported", c.ReplayPolicy)
	case !knownPolicy:
		return Refusef(Unsupported, "ack_policy %.100q is not supported", c.AckPolicy)
	case (c.DeliverPolicy == deliverFromSequence) != (c.StartSequence > 0), (c.DeliverPolicy == deliverFromTime) == c.StartTime.IsZero():
		return Refusef(BadConsumerConfig, "opt_start_seq goes with deliver_policy by_start_sequence, and opt_start_time with by_start_time")
	case policy == dispatcher.AckNone && c.MaxAckPending > 0:
		return Refusef(BadConsumerConfig, "max_ack_pending needs an ack_policy other than none")
	case min(c.AckWait, c.MaxExpires, c.IdleLimit) < 0 || min(c.MaxWaiting, c.MaxBatch, c.Replicas) < 0 || c.MaxBytes < 0:
		return Refusef(BadConsumerConfig, "of a consumer's numbers, only max_deliver and max_ack_pending can be negative")
	case c.Filter != "" && len(c.Filters) > 0:
		return Refusef(TwoFilterForms, "consumer cannot have both FilterSubject and FilterSubjects specified")
	case slices.Contains(c.Filters, ""):
		return Refusef(EmptyFilter, "consumer filter in FilterSubjects cannot be empty")
	}
	return cmp.Or(checkStreamName(BadConsumerConfig, "consumer", c.Name), checkNotes(BadConsumerConfig, c.Description, c.Metadata),
		checkFilters(BadConsumerConfig, OverlappingFilters, c.filters()))
}

// PutMode says whether a consumer may or must exist already.
type PutMode string

// The modes, by JetStream's names.
const (
	CreateOrUpdate PutMode = ""
	// CreateOnly also succeeds if the consumer exists with the same configuration.
	CreateOnly PutMode = "create"
	UpdateOnly PutMode = "update"
)

// PutPullConsumer creates or updates a pull consumer, durably, and returns its name.
func (t *Topic) PutPullConsumer(ctx context.Context, config PullConfig, mode PutMode) (name string, err error) {
	if err := cmp.Or(config.complete(), t.service.checkReplicas(t.name, config.Replicas)); err != nil {
		return "", err
	}
	if err := t.catchUp(ctx); err != nil {
		return "", err
	}
	start, err := t.pullStart(ctx, &config)
	if err != nil {
		return "", err
	}
	return config.Name, t.await(ctx, func(answer func(error)) {
		if s, err := t.putPullConsumer(config, mode, start); err != nil {
			answer(err)
		} else {
			s.whenDurable(answer)
		}
	})
}

// pullStart returns the sequence at which a new consumer would start.
func (t *Topic) pullStart(ctx context.Context, config *PullConfig) (int64, error) {
	_, end := t.Bounds()
	switch config.DeliverPolicy {
	case deliverNew:
		return end, nil
	case deliverFromSequence:
		return int64(min(config.StartSequence, math.MaxInt64/2)) - 1, nil
	case deliverFromTime:
		return t.log.FindTime(ctx, config.StartTime)
	case deliverLast:
		m, err := t.LastMessage(ctx, config.filters()...)
		if errors.Is(err, errNoMessage) {
			return end, nil
		}
		return m.Sequence, err
	}
	return 0, nil
}

func (t *Topic) putPullConsumer(config PullConfig, mode PutMode, start int64) (*subscription, error) {
	if err := t.streamErr(); err != nil {
		return nil, err
	}
	s := t.subscriptions[config.Name]
	switch {
	case s != nil && s.pull == nil:
		return nil, Refusef(BadConsumerConfig, "topic %s has a Pulsar subscription named %q", t.name, config.Name)
	case s != nil && reflect.DeepEqual(s.settings.Pull.Config, config):
		return s, nil
	case s != nil && mode == CreateOnly:
		return nil, Refusef(ConsumerExists, "consumer already exists")
	case s == nil && mode == UpdateOnly:
		return nil, Refusef(NoConsumerToUpdate, "consumer does not exist")
	case s == nil && t.stream.MaxConsumers > 0 && len(t.pullConsumers()) >= t.stream.MaxConsumers:
		return nil, Refusef(TooManyConsumers, "maximum consumers limit reached")
	}
	if err := t.checkQueueConsumer(&config); err != nil {
		return nil, err
	}
	if s != nil {
		return s, s.pull.reconfigure(config)
	}
	// An ephemeral consumer is stored too, so that it survives a move, unless it asks not to be and
	// no message depends on it. Ordered consumers ask, and recreate themselves.
	stored := config.Durable != "" || !config.InMemory || t.stream.Retention != metadata.KeepWithinLimits
	settings := subscriptionSettings{Stream: t.stream.ID, Pull: &pullSettings{Config: config, Created: t.service.Now().UTC()}}
	s, err := t.createSubscription(config.Name, settings, start, stored)
	if err != nil {
		return nil, Refusef(TooManyConsumers, "%v", err)
	}
	s.servePulls().takeMark()
	return s, nil
}

// checkQueueConsumer sees to it that a message of a work queue has one consumer at most.
func (t *Topic) checkQueueConsumer(config *PullConfig) error {
	switch {
	case t.stream.Retention != metadata.KeepUntilDone:
		return nil
	case ackPolicies[config.AckPolicy] != dispatcher.AckExplicit:
		return Refusef(QueueNeedsAcks, "workqueue stream requires explicit ack")
	case config.DeliverPolicy != deliverAll:
		return Refusef(QueueNeedsAll, "consumer must be deliver all on workqueue stream")
	}
	for _, other := range t.pullConsumers() {
		switch taken := other.filters; {
		case other.name == config.Name:
		case len(config.filters()) == 0:
			return Refusef(QueueHasConsumer, "multiple non-filtered consumers not allowed on workqueue stream")
		case len(taken) == 0 || slices.ContainsFunc(config.filters(), func(filter string) bool { return overlaps(taken, filter) }):
			return Refusef(QueueFilterTaken, "filtered consumer not unique on workqueue stream")
		}
	}
	return nil
}

func (p *pullConsumer) reconfigure(config PullConfig) error {
	old := p.config()
	if old.Durable != config.Durable || old.InMemory != config.InMemory || old.AckPolicy != config.AckPolicy ||
		old.DeliverPolicy != config.DeliverPolicy || old.StartSequence != config.StartSequence || !old.StartTime.Equal(config.StartTime) {
		return Refusef(BadConsumerConfig, "a consumer's durability, storage, ack policy, deliver policy and start can not be updated")
	}
	p.settings.Pull = &pullSettings{Config: config, Created: p.settings.Pull.Created, Mark: p.settings.Pull.Mark}
	p.dispatcher.SetPullConfig(config.forDispatcher())
	p.filters, p.ahead, p.saved = config.filters(), nil, false
	p.acked()
	return nil
}

// DeletePullConsumer deletes a pull consumer, durably.
func (t *Topic) DeletePullConsumer(ctx context.Context, name string) error {
	return t.await(ctx, func(answer func(error)) {
		p, err := t.findPullConsumer(name)
		if err != nil {
			answer(err)
			return
		}
		p.remove()
		p.whenDurable(answer)
	})
}
