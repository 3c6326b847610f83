package pulsar

import (
	"context"
	"math"
	"time"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/dispatcher"
)

// lastMillis is the end of the times that fit in Unix nanoseconds.
const lastMillis = math.MaxInt64 / int64(time.Millisecond)

var subscriptionTypes = map[wire.Subscribe_Sharing]dispatcher.Type{
	wire.Subscribe_Exclusive: dispatcher.Exclusive,
	wire.Subscribe_Shared:    dispatcher.Shared,
	wire.Subscribe_Failover:  dispatcher.Failover,
	wire.Subscribe_KeyShared: dispatcher.KeyShared,
}

func (c *conn) subscribe(r *wire.Subscribe, size int) {
	options, err := c.subscribeOptions(r)
	if err != nil {
		c.answer(r.GetRequest(), err)
		return
	}
	c.open(&c.consumers, r.GetConsumer(), r.GetRequest(), r.GetTopic(), size, func(ctx context.Context, s *session, _ func()) (attachment, error) {
		t, err := c.server.config.Topics.Open(ctx, s.topic, r.GetMayCreate())
		if err != nil {
			return nil, err
		}
		key := twinKey{s.topic, options.Subscription, r.GetName(), s.id}
		sole := options.Type == dispatcher.Exclusive || options.Consumer.Ranges != nil
		hasTwin := c.server.twins.meet(key, c, sole)
		con := &consumer{session: s, partition: int32(s.topic.Partition())}
		con.handle, err = t.Subscribe(ctx, options, con)
		switch kind := errkind.Of(err); {
		case err == nil && c.relaying() && key.name != "":
			c.server.twins.note(key, con)
		case hasTwin && (kind == errkind.ConsumerBusy || kind == errkind.RangeConflict): // the Go client would give up for good
			err = refuse(wire.Code_NotReady, "subscription %q has just got a consumer of this name and id on another connection", options.Subscription)
		}
		return con, err
	})
}

func (c *conn) subscribeOptions(r *wire.Subscribe) (topic.SubscribeOptions, error) {
	kind, known := subscriptionTypes[r.GetSharing()]
	if !known {
		return topic.SubscribeOptions{}, refuse(wire.Code_NotAllowed, "unknown subscription type %d", r.GetSharing())
	}
	ranges, err := slotRanges(r.Keys)
	return topic.SubscribeOptions{
		Subscription: r.GetSubscription(),
		Type:         kind,
		Durable:      r.GetDurable(),
		Start:        startPosition(r, c.server.config.Topics.Env().Clock.Now()),
		Properties:   toMap(r.SubscriptionProperties),
		Epoch:        r.Epoch,
		Info:         c.info(r.Properties),
		Consumer: dispatcher.ConsumerOptions{
			Name: r.GetName(), Priority: int(r.GetPriority()), Ranges: ranges, AllowOutOfOrder: r.Keys.GetAnyOrder(),
		},
	}, err
}

func slotRanges(keys *wire.Subscribe_Keys) ([]dispatcher.SlotRange, error) {
	if !keys.GetSticky() {
		return nil, nil
	}
	if len(keys.Slots) == 0 {
		return nil, refuse(wire.Code_RangesOverlap, "a sticky consumer must claim a range of keys")
	}
	ranges := make([]dispatcher.SlotRange, len(keys.Slots))
	for i, slots := range keys.Slots {
		first, last := slots.GetFirst(), slots.GetLast()
		if min(first, last) < 0 || max(first, last) > math.MaxUint16 {
			return nil, refuse(wire.Code_RangesOverlap, "key range [%d, %d] is outside [0, %d]", first, last, math.MaxUint16)
		}
		ranges[i] = dispatcher.SlotRange{First: uint16(first), Last: uint16(last)}
	}
	return ranges, nil
}

// startPosition always starts a reader at the very entry that it names: whether that one is
// wanted isn't on the wire, and clients filter.
func startPosition(r *wire.Subscribe, now time.Time) topic.Position {
	switch {
	case r.GetRewindSeconds() > 0:
		return topic.Position{Time: now.Add(-time.Duration(min(r.GetRewindSeconds(), uint64(now.Unix()))) * time.Second)}
	case !r.GetDurable() && r.Start != nil && r.Start.GetLedger() != topic.Latest.Ledger:
		return topic.Position{ID: toID(r.Start)}
	case r.GetFromEarliest():
		return topic.Position{ID: topic.Earliest}
	}
	return topic.Position{ID: topic.Latest}
}

func seekPosition(r *wire.Seek) (topic.Position, error) {
	switch {
	case r.Position != nil:
		return topic.Position{ID: toID(r.Position), Unacked: r.Position.Unacked}, nil
	case r.UnixMillis != nil:
		return topic.Position{Time: time.UnixMilli(min(max(r.GetUnixMillis(), 0), lastMillis))}, nil
	}
	return topic.Position{}, refuse(wire.Code_NotAllowed, "a seek needs a message id or a time")
}

func toID(p *wire.Position) topic.ID { return topic.ID{Ledger: p.GetLedger(), Entry: p.GetEntry()} }
