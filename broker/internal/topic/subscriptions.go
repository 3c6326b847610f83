package topic

import (
	"maps"
	"slices"

	"github.com/tidwall/btree"
	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/statelog"
	"github.com/weir/weir/broker/internal/topic/throttle"
	"github.com/weir/weir/cursor"
)

// maxSubscriptions bounds the subscriptions of a topic, readers included.
const maxSubscriptions = 10_000

// Subscriptions are the subscriptions of a topic, and the section of the state log that keeps the durable ones.
type Subscriptions struct {
	topic  *Locked
	byName btree.Map[string, *Subscription]

	// changed and removed go into the next commit.
	changed []*Subscription
	removed []string
	// unsavedRemovals counts those that are gone from memory but could return after a crash.
	unsavedRemovals int

	// restored has what the state log has given, until the topic adopts it. afterLoss says that commits have been
	// lost since the last snapshot.
	restored  map[string]*restoredSubscription
	afterLoss bool
}

// subscriptionSettings are what the state log keeps of a subscription besides its cursor.
type subscriptionSettings struct {
	Properties map[string]string `json:"properties,omitempty"`
}

type restoredSubscription struct {
	settings    subscriptionSettings
	extra       statelog.Extra
	hasSettings bool
	cursor      *cursor.Cursor
	// predatesLoss says that it existed before commits were lost, with floorBeforeLoss.
	predatesLoss    bool
	floorBeforeLoss int64
}

// Get returns the subscription of that name, or nil.
func (ss *Subscriptions) Get(name string) *Subscription {
	s, _ := ss.byName.Get(name)
	return s
}

// All yields the subscriptions in the order of their names. None may be added or removed meanwhile.
func (ss *Subscriptions) All(yield func(*Subscription) bool) {
	ss.byName.Scan(func(_ string, s *Subscription) bool { return yield(s) })
}

func (ss *Subscriptions) find(name string) (*Subscription, error) {
	if s := ss.Get(name); s != nil {
		return s, nil
	}
	return nil, errkind.SubscriptionNotFound.Errorf("topic %s has no subscription %q", ss.topic.topic.name, name)
}

// permit asks the extensions whether a subscription may be used in some way.
func (ss *Subscriptions) permit(name string, use Use) error {
	for _, x := range ss.topic.topic.extensions {
		if err := x.Permit(ss.topic, name, use); err != nil {
			return err
		}
	}
	return nil
}

// Create makes a subscription that a client has asked for, under a name that is free.
func (ss *Subscriptions) Create(
	name string, properties map[string]string, start int64, durable bool,
) (*Subscription, error) {
	if err := naming.Check(errkind.InvalidRequest, "subscription", name); err != nil {
		return nil, err
	}
	if err := ss.permit(name, Create); err != nil {
		return nil, err
	}
	if err := naming.CheckProperties(properties); err != nil {
		return nil, err
	}
	if ss.byName.Len() >= maxSubscriptions {
		return nil, errkind.InvalidRequest.Errorf("topic %s has the most subscriptions allowed, %d",
			ss.topic.topic.name, maxSubscriptions)
	}
	s := ss.Add(name, start, durable)
	s.settings.Properties = properties
	return s, nil
}

// Add is Create without its checks. The subscription starts at a sequence, or at the first that is kept.
func (ss *Subscriptions) Add(name string, start int64, durable bool) *Subscription {
	first, _ := ss.topic.topic.View().Bounds()
	s := ss.insert(name, cursor.New(max(start, first)), durable)
	s.markChanged()
	return s
}

func (ss *Subscriptions) insert(name string, c *cursor.Cursor, durable bool) *Subscription {
	rate := throttle.Retune(nil, ss.topic.policies.SubscriptionRate)
	s := &Subscription{topic: ss.topic, name: name, cursor: c, durable: durable, durableFloor: c.Floor(), rate: rate}
	ss.byName.Set(name, s)
	return s
}

func (ss *Subscriptions) drop(s *Subscription) {
	if ss.Get(s.name) != s {
		return
	}
	ss.byName.Delete(s.name)
	if s.durable {
		ss.unsavedRemovals++
		ss.removed = append(ss.removed, s.name)
		ss.topic.State.Changed()
	}
}

// BacklogFloor returns the first sequence that a durable subscription has yet to acknowledge, or else the end.
func (ss *Subscriptions) BacklogFloor() int64 {
	first, floor := ss.topic.topic.View().Bounds()
	for s := range ss.All {
		if s.durable {
			floor = min(floor, s.nextUnacked(0))
		}
	}
	return max(first, floor)
}

// DurableFloor returns the lowest sequence that a durable subscription needs, now or after a
// crash, and whether there is such a subscription.
func (ss *Subscriptions) DurableFloor() (floor int64, subscribed bool) {
	first, floor := ss.topic.topic.log.Bounds()
	if ss.unsavedRemovals > 0 {
		return first, true
	}
	for s := range ss.All {
		if s.durable {
			floor, subscribed = min(floor, s.durableFloor, s.cursor.Floor()), true
		}
	}
	return floor, subscribed
}

// Encode implements statelog.Section.
func (ss *Subscriptions) Encode(c *statelog.Commit, snapshot bool) func() {
	changed, removals := ss.changed, len(ss.removed)
	// Removals come first, since a name may have been taken again.
	for _, name := range ss.removed {
		c.Add(RemovalRecord, name, nil)
	}
	ss.changed, ss.removed = nil, nil
	if snapshot {
		changed = slices.DeleteFunc(ss.byName.Values(), func(s *Subscription) bool { return !s.durable })
	}
	floors := make([]int64, len(changed))
	for i, s := range changed {
		floors[i], s.changed = s.cursor.Floor(), false
		switch delta := s.cursor.TakeDelta(); {
		case ss.Get(s.name) != s:
		case snapshot || !s.saved:
			c.Add(SubscriptionRecord, s.name, s.Extra.EncodeWith(s.settings))
			c.Add(CursorRecord, s.name, s.cursor.Snapshot())
			s.saved = true
		case delta != nil:
			c.Add(CursorRecord, s.name, delta)
		}
	}
	// Once the commit is durable, trimming may go up to what it says.
	return func() {
		ss.unsavedRemovals -= removals
		for i, s := range changed {
			s.durableFloor = floors[i]
		}
	}
}

// Apply implements statelog.Section.
func (ss *Subscriptions) Apply(kind statelog.Kind, name string, data []byte) error {
	switch kind {
	case SubscriptionRecord:
		s := ss.restoredAs(name)
		s.settings, s.hasSettings = subscriptionSettings{}, true
		return s.extra.DecodeWith(data, &s.settings, "properties")
	case CursorRecord:
		return ss.restoredAs(name).cursor.Apply(data)
	case RemovalRecord:
		delete(ss.restored, name)
		return nil
	}
	return statelog.ErrUnknownKind
}

// restoredAs makes up a subscription that it hasn't met. Trimming drops whole ledgers, so a log may
// begin with deltas from before its snapshot.
func (ss *Subscriptions) restoredAs(name string) *restoredSubscription {
	if ss.restored == nil {
		ss.restored = map[string]*restoredSubscription{}
	}
	if ss.restored[name] == nil {
		ss.restored[name] = &restoredSubscription{cursor: cursor.New(0)}
	}
	return ss.restored[name]
}

// Reset implements statelog.Section.
func (ss *Subscriptions) Reset() { ss.restored, ss.afterLoss = nil, false }

// Lost implements statelog.Section. The lost commits may have rewound a subscription, or deleted it and made another
// of its name. So no acknowledgement from before them is kept. Each later record of a cursor has its whole floor,
// and a cursor without one goes back to the first message.
func (ss *Subscriptions) Lost() {
	ss.afterLoss = true
	for _, s := range ss.restored {
		s.predatesLoss, s.floorBeforeLoss = true, max(s.floorBeforeLoss, s.cursor.Floor())
		s.cursor = cursor.New(0)
	}
}

func (ss *Subscriptions) adoptRestored() {
	t := ss.topic.topic
	first, _ := t.View().Bounds()
	for _, name := range slices.Sorted(maps.Keys(ss.restored)) {
		r := ss.restored[name]
		switch {
		case ss.afterLoss && !r.hasSettings:
			t.Logger().Warn("a subscription's settings are lost, so it is a Pulsar subscription without properties; "+
				"if it was another protocol's consumer, delete the subscription and create the consumer again",
				zap.String("subscription", name))
		case r.predatesLoss:
			t.Logger().Warn("a subscription may have lost a change of its settings, "+
				"and may get acknowledged messages again", zap.String("subscription", name),
				zap.Int64("floorBeforeLoss", r.floorBeforeLoss), zap.Int64("floor", r.cursor.Floor()))
		}
		// A stored cursor may lie below the log, if a recovery skipped sequences or a loss rewound it.
		r.cursor.AckBelow(first)
		s := ss.insert(name, r.cursor, true)
		s.settings, s.Extra, s.saved = r.settings, r.extra, true
	}
	ss.Reset()
}
