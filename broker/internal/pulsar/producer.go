package pulsar

import (
	"context"
	"strings"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/topic"
)

// cppClient starts the version of the C++ client, on which the Python and Node.js clients are built.
const cppClient = "Pulsar-CPP"

var accessModes = map[wire.OpenProducer_Access]topic.Access{
	wire.OpenProducer_Shared:           topic.SharedAccess,
	wire.OpenProducer_Exclusive:        topic.ExclusiveAccess,
	wire.OpenProducer_WaitForExclusive: topic.WaitForExclusive,
	wire.OpenProducer_Fencing:          topic.ExclusiveWithFencing,
}

// producer joins a client's producer to a topic's.
type producer struct {
	*session
	handle *topic.Producer
	// schemaVersion is empty, and not nil, without a schema: Java needs the field, and Go needs it empty.
	schemaVersion []byte
	// closing says that the notice for a superseded producer is on its way. Only the reader uses it.
	closing bool
}

func (c *conn) openProducer(r *wire.OpenProducer, size int) {
	access, known := accessModes[r.GetAccess()]
	if !known {
		c.answer(r.GetRequest(), refuse(wire.Code_NotAllowed, "unknown producer access mode %d", r.GetAccess()))
		return
	}
	var relayedID *uint64
	if c.relaying() {
		relayedID = new(r.GetProducer())
	}
	c.open(&c.producers, r.GetProducer(), r.GetRequest(), r.GetTopic(), size, func(ctx context.Context, s *session, waitLong func()) (attachment, error) {
		if r.GetInitialSubscription() != "" {
			if err := c.access.Check(ctx, auth.Consume, s.topic.Namespace()); err != nil {
				return nil, err
			}
		}
		t, err := c.server.config.Topics.Open(ctx, s.topic, true)
		if err != nil {
			return nil, err
		}
		p := &producer{session: s}
		if p.schemaVersion, err = c.registerSchema(ctx, s.topic, r.Schema); err != nil {
			return nil, err
		}
		p.handle, err = t.AddProducer(ctx, topic.ProducerOptions{
			Name:                r.GetName(),
			Role:                c.role,
			MaxFrameSize:        c.maxStoredFrame(),
			NameIsGenerated:     !r.GetNamedByUser(),
			Attempt:             r.GetAttempt(),
			Recounts:            strings.HasPrefix(c.clientVersion, cppClient),
			RelayedID:           relayedID,
			Access:              access,
			TopicEpoch:          r.TopicEpoch,
			InitialSubscription: r.GetInitialSubscription(),
			Info:                c.info(r.Properties),
			OnWait: func(name string) {
				waitLong()
				c.send(wire.TypeProducerOpened, &wire.ProducerOpened{Request: r.Request, Name: &name, SchemaVersion: p.schemaVersion, Ready: new(false)})
			},
		}, p)
		return p, err
	})
}

func (c *conn) closeProducer(r *wire.Close, size int) { c.closeSession(&c.producers, r, size) }

func (p *producer) opened(request uint64) []byte {
	answer := &wire.ProducerOpened{
		Request:        &request,
		Name:           new(p.handle.Name()),
		LastSequenceId: new(p.handle.LastSequenceID()),
		SchemaVersion:  p.schemaVersion,
		Ready:          new(true),
	}
	if epoch, exclusive := p.handle.TopicEpoch(); exclusive {
		answer.TopicEpoch = &epoch
	}
	return wire.Encode(wire.TypeProducerOpened, answer)
}

func (p *producer) detach(done func()) { p.handle.Close(done) }

// Superseded implements topic.ProducerClient.
func (p *producer) Superseded() {
	p.conn.mu.Lock()
	defer p.conn.mu.Unlock()
	if p.attachment == nil {
		p.bounced = true
	} else {
		p.superseded.Store(true)
	}
}

// Stored implements topic.ProducerClient.
func (p *producer) Stored(tag topic.Tag, id topic.ID) {
	var room [128]byte
	send := wire.Send{Producer: p.id, SequenceID: tag.SequenceID, HighestSequenceID: tag.HighestSequenceID}
	p.conn.out.Send(wire.AppendReceipt(room[:0], send, wire.ID(id)))
}
