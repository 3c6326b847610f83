package frompulsar

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/internal/mirror"
	"github.com/weir/weir/cmd/internal/wire"
)

// The commands that only a reader of Pulsar needs.
const (
	partitions            wire.Kind = 21
	partitionsResponse    wire.Kind = 22
	consumerStats         wire.Kind = 25
	consumerStatsResponse wire.Kind = 26
	seek                  wire.Kind = 28
	lastID                wire.Kind = 29
	lastIDResponse        wire.Kind = 30
	listTopics            wire.Kind = 32
	listTopicsResponse    wire.Kind = 33
	getSchema             wire.Kind = 34
	getSchemaResponse     wire.Kind = 35
)

// The codes of a refusal.
const (
	consumerBusy  = 5
	topicNotFound = 11
)

const (
	// window is how many messages a reader asks for ahead. What bounds its memory is the socket.
	window = 50_000
	// patience is how long an entry that is known to exist may take.
	patience = 20 * time.Second
)

func hasCode(err error, code uint64) bool {
	refusal, ok := errors.AsType[*wire.Refusal](err)
	return ok && refusal.Code == code
}

// position is the id of an entry. With a negative entry it is a place before any.
type position struct{ ledger, entry int64 }

var earliest = position{-1, -1}

func positionIn(id wire.Fields) position { return position{int64(id.Number(1)), int64(id.Number(2))} }

func parsePosition(text string) (p position, err error) {
	if _, err := fmt.Sscanf(text, "%d:%d", &p.ledger, &p.entry); err != nil {
		return p, fmt.Errorf("%q is not the id of an entry", text)
	}
	return p, nil
}

func (p position) String() string { return fmt.Sprint(p.ledger, ":", p.entry) }
func (p position) exists() bool   { return p.entry >= 0 }

func (p position) before(other position) bool {
	return cmp.Or(cmp.Compare(p.ledger, other.ledger), cmp.Compare(p.entry, other.entry)) < 0
}

func (p position) body() wire.Body {
	return wire.Body{}.Number(1, uint64(p.ledger)).Number(2, uint64(p.entry))
}

// subscription says what a consumer attaches to.
type subscription struct {
	topic mirror.Topic
	// name is empty for a reader, which starts at from.
	name                      string
	from                      position
	shared, compacted, create bool
}

// consumer has a connection to itself, so that unread entries never hold up an answer.
type consumer struct {
	*wire.Conn
	// permits is how many messages the broker may still send.
	permits int
}

func attach(ctx context.Context, server endpoint.Endpoint, s subscription) (*consumer, error) {
	conn, err := wire.Dial(ctx, server, s.topic.Full())
	if err != nil {
		return nil, err
	}
	const kind, durable, start, compacted, initialPosition, mayCreate = 3, 8, 9, 11, 13, 15
	request := wire.Body{}.Text(1, s.topic.Full()).Text(2, cmp.Or(s.name, holdPrefix+"-reader-"+rand.Text())).
		Number(kind, protowire.EncodeBool(s.shared)).Number(4, 0).Number(5, 0).Text(6, holdPrefix).
		Number(durable, protowire.EncodeBool(s.name != "")).Number(compacted, protowire.EncodeBool(s.compacted)).
		Number(initialPosition, 1).Number(mayCreate, protowire.EncodeBool(s.create))
	if id := s.from.body(); s.name == "" && s.from.exists() {
		// With a batch index, Pulsar starts at the entry and not after it.
		request = request.Bytes(start, id.Number(4, 0))
	} else if s.name == "" {
		request = request.Bytes(start, earliest.body())
	}
	if _, err := conn.Ask(wire.Subscribe, request, wire.Success); err != nil {
		conn.Close()
		return nil, fmt.Errorf("subscribe to %s: %w", s.topic, err)
	}
	return &consumer{Conn: conn}, nil
}

// bounds returns the last entry that can be delivered, and the last of those acknowledged from the start.
// It passes over any entries that are on their way.
func (c *consumer) bounds() (last, acked position, err error) {
	answer, err := c.Ask(lastID, wire.Body{}.Number(1, 0).Number(2, 0), lastIDResponse)
	if acked = earliest; answer.Bytes(3) != nil {
		acked = positionIn(answer.Bytes(3))
	}
	return positionIn(answer.Bytes(1)), acked, err
}

// backlog counts entries at Pulsar, and messages at Weir.
func (c *consumer) backlog() (int64, error) {
	answer, err := c.Ask(consumerStats, wire.Body{}.Number(1, 0).Number(4, 0), consumerStatsResponse)
	return int64(answer.Number(15)), err
}

func (c *consumer) ackThrough(p position) error {
	const cumulative = 1
	return c.Write(wire.Ack, wire.Body{}.Number(1, 0).Number(2, cumulative).Bytes(3, p.body()))
}

// next waits for an entry. It first asks for that many messages ahead, if half of them have come.
func (c *consumer) next(ahead int) (*entry, error) {
	if c.permits <= ahead/2 {
		if err := c.Write(wire.Flow, wire.Body{}.Number(1, 0).Number(2, uint64(ahead-c.permits))); err != nil {
			return nil, err
		}
		c.permits = ahead
	}
	for {
		switch f, err := c.Read(); {
		case err != nil:
			return nil, err
		case f.Kind == wire.CloseConsumer:
			return nil, errors.New("the broker closed the reader, as it does when a topic moves")
		case f.Kind == wire.Message:
			e, err := parseEntry(f)
			if err == nil {
				c.permits -= e.count
			}
			return e, err
		}
	}
}

// nextStored is next for an entry that is known to be there.
func (c *consumer) nextStored(ahead int) (*entry, error) {
	defer time.AfterFunc(patience, c.Close).Stop()
	return c.next(ahead)
}
