package pulsar

import (
	"context"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/metadata"
)

func (c *conn) partitions(r *wire.Partitions, size int) {
	c.background(size, lookupTimeout, func(ctx context.Context) {
		count := 0
		name, err := c.topicName(ctx, r.GetTopic(), auth.Lookup)
		if err == nil {
			count, err = c.server.config.Catalog.Partitions(ctx, name, r.GetMayCreate())
		}
		answer := &wire.PartitionsAnswer{Request: r.Request, Count: new(uint32(count)), Failed: new(err != nil)}
		if err != nil {
			answer.Code, answer.Text = explainLookup(err)
		}
		c.send(wire.TypePartitionsAnswer, answer)
	})
}

// lookup names the owner itself and never redirects, since every node knows it.
func (c *conn) lookup(r *wire.Lookup, size int) {
	c.background(size, lookupTimeout, func(ctx context.Context) {
		answer := &wire.LookupAnswer{Request: r.Request, Outcome: wire.LookupAnswer_Found.Enum()}
		if owner, err := c.owner(ctx, r.GetTopic()); err != nil {
			answer.Outcome = wire.LookupAnswer_Failed.Enum()
			answer.Code, answer.Text = explainLookup(err)
		} else {
			address := owner.PulsarAddr
			if c.relaying() {
				address = relayLabel(owner.Name)
			}
			answer.Url, answer.TlsUrl = serviceURLs(address, owner.TLS)
			answer.Authoritative, answer.ThroughServiceUrl = new(true), new(c.relaying())
		}
		c.send(wire.TypeLookupAnswer, answer)
	})
}

func (c *conn) owner(ctx context.Context, text string) (metadata.Node, error) {
	name, err := c.topicName(ctx, text, auth.Lookup)
	if err != nil {
		return metadata.Node{}, err
	}
	ownership, err := c.server.config.Topics.Lookup(ctx, name)
	return ownership.Node, err
}

// serviceURLs returns the URLs of a client port. The plain one is always set, since Java reads it regardless.
func serviceURLs(address string, tls bool) (plain, secure *string) {
	if tls {
		secure = new("pulsar+ssl://" + address)
	}
	return new("pulsar://" + address), secure
}

// listTopics leaves the pattern to the client, which applies it in any case.
func (c *conn) listTopics(r *wire.ListTopics, size int) {
	c.background(size, requestTimeout, func(ctx context.Context) {
		var names []naming.Topic
		err := naming.CheckNamespace(r.GetNamespace())
		if err == nil {
			err = c.access.Check(ctx, auth.Lookup, r.GetNamespace())
		}
		if err == nil {
			names, err = c.server.config.Catalog.List(ctx, r.GetNamespace())
		}
		if err != nil && errkind.Of(err) != errkind.NotFound { // A pattern may wait for its namespace.
			c.answer(r.GetRequest(), err)
			return
		}
		answer := &wire.ListTopicsAnswer{Request: r.Request}
		for _, name := range names {
			if kinds := r.GetKinds(); kinds == wire.ListTopics_Both || name.Persistent() == (kinds == wire.ListTopics_Persistent) {
				answer.Topics = append(answer.Topics, string(name))
			}
		}
		frame := wire.Encode(wire.TypeListTopicsAnswer, answer)
		if limit := c.server.config.MaxMessageSize; len(frame) > limit+wire.Padding { // The client would drop the connection.
			c.answer(r.GetRequest(), refuse(wire.Code_NotAllowed, "the names of the %d topics in %s take more than --max-message-size, %d",
				len(answer.Topics), r.GetNamespace(), limit))
			return
		}
		c.out.Send(frame)
	})
}
