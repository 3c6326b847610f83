package bare

import (
	"bytes"
	"fmt"
	"time"

	"github.com/weir/weir/cmd/internal/wire"
)

// Consumers behave as the Java and Go clients do. They acknowledge each entry by its id, in groups, and give
// permits back when half are used.
const (
	ackGroupEntries = 1000
	ackGroupTime    = 100 * time.Millisecond
	// A consumer's permits are its share of queueBytes, within these bounds.
	queueBytes             = 64 << 20
	minPermits, maxPermits = 1000, 10_000
)

// consumer is the state of one subscription. Its index in the lane is its id.
type consumer struct {
	received      int64
	ledger, entry uint64 // of the latest delivery
	usedPermits   int
	acks          wire.Body // the ids of the deliveries that aren't acknowledged yet
	grouped       int       // how many they are
}

func (l *lane) consumers() int { return len(l.topics) * l.options.Subscriptions }

func (l *lane) attach() error {
	const exclusive, earliest = 0, 1
	return l.consuming.ask(l.consumers(), wire.Subscribe, func(i int) wire.Body {
		return wire.Body{}.Text(1, l.topics[i%len(l.topics)]).Text(2, fmt.Sprint("bare-", i/len(l.topics))).
			Number(3, exclusive).Number(4, uint64(i)).Number(5, uint64(i)).Number(13, earliest)
	}, wire.Success, nil)
}

// detach also shows that the server has read every acknowledgement before it.
func (l *lane) detach() error {
	request := func(i int) wire.Body { return wire.Body{}.Number(1, uint64(i)).Number(2, uint64(i)) }
	return l.consuming.ask(l.consumers(), wire.CloseConsumer, request, wire.Success, nil)
}

// consume reads until every subscription has had all the entries that the lane sends, and then detaches.
func (l *lane) consume() error {
	c, consumers := l.consuming, make([]consumer, l.consumers())
	permits := min(max(queueBytes/len(consumers)/l.options.Size, minPermits), maxPermits)
	var replies []byte
	for id := range consumers {
		replies = appendFlow(replies, id, permits)
	}
	flushed := time.Now()
	for delivered := int64(0); delivered != l.total.Load()*int64(l.options.Subscriptions); {
		if !c.buffered() {
			if time.Since(flushed) >= ackGroupTime {
				replies, flushed = appendAllAcks(replies, consumers), time.Now()
			}
			l.report(&l.delivered, delivered)
			if len(replies) > 0 {
				if err := c.write(replies); err != nil {
					return err
				}
				replies = replies[:0]
			}
		}
		got, err := c.next(wire.Message)
		if got {
			replies, err = l.receive(replies, consumers, permits)
			delivered++
			if l.onDelivery != nil {
				l.onDelivery()
			}
		}
		if err != nil {
			return fmt.Errorf("after %d deliveries: %w", delivered, err)
		}
	}
	if err := c.write(appendAllAcks(replies, consumers)); err != nil {
		return err
	}
	topics := int64(len(l.topics))
	for id, s := range consumers {
		topic := int64(id) % topics
		if want := (l.total.Load() - topic + topics - 1) / topics; s.received != want {
			return fmt.Errorf("a subscription of %s got %d entries of %d", l.topics[topic], s.received, want)
		}
	}
	return l.detach()
}

// receive checks the delivery that was just read, and appends what the consumer has to say after it.
func (l *lane) receive(replies []byte, consumers []consumer, permits int) ([]byte, error) {
	c := l.consuming
	var position fields
	if c.fields[1].number >= uint64(len(consumers)) || !position.parse(c.fields[2].bytes) {
		return nil, errGarbled
	}
	if len(c.payload) != len(l.entry) || !bytes.Equal(c.payload[:checksumBytes], l.entry[:checksumBytes]) {
		return nil, fmt.Errorf("a delivery of %d bytes isn't the entry that was published", len(c.payload))
	}
	id, ledger, entry := int(c.fields[1].number), position[1].number, position[2].number
	s := &consumers[id]
	if s.received > 0 && (ledger < s.ledger || ledger == s.ledger && entry <= s.entry) {
		return nil, fmt.Errorf("entry %d:%d came after %d:%d", ledger, entry, s.ledger, s.entry)
	}
	s.received, s.ledger, s.entry = s.received+1, ledger, entry

	if s.grouped == 0 {
		const individual = 0
		s.acks = s.acks[:0].Number(1, uint64(id)).Number(2, individual)
	}
	s.acks = s.acks.Bytes(3, c.fields[2].bytes)
	if s.grouped++; s.grouped == ackGroupEntries {
		replies, s.grouped = wire.AppendFrame(replies, wire.Ack, s.acks, 0), 0
	}
	if s.usedPermits += l.options.Batch; s.usedPermits >= permits/2 {
		replies, s.usedPermits = appendFlow(replies, id, s.usedPermits), 0
	}
	return replies, nil
}

func appendFlow(frames []byte, id, permits int) []byte {
	var room [24]byte
	request := wire.Body(room[:0]).Number(1, uint64(id)).Number(2, uint64(permits))
	return wire.AppendFrame(frames, wire.Flow, request, 0)
}

func appendAllAcks(frames []byte, consumers []consumer) []byte {
	for i := range consumers {
		if s := &consumers[i]; s.grouped > 0 {
			frames, s.grouped = wire.AppendFrame(frames, wire.Ack, s.acks, 0), 0
		}
	}
	return frames
}
