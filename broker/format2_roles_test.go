package broker_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/message/field"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// This file has deduplication by role in the format 2 fixture. Its producers attach inside the node: with
// authentication on, the fixture could have no producer without a role.

// receipts is a producer's client that only waits for its receipts.
type receipts chan struct{}

func (receipts) Closed(metadata.Node)               {}
func (receipts) Alive(context.Context) bool         { return true }
func (receipts) Replaces(topic.ProducerClient) bool { return false }
func (receipts) Replaced()                          {}
func (r receipts) Stored(topic.Tag, topic.ID)       { r <- struct{}{} }

func frameOf(producer string, id uint64, payload string) []byte {
	const producerName, sequenceID, publishTime = 1, 2, 3
	head := field.AppendBytes(nil, producerName<<3|field.Delimited, producer)
	head = field.AppendNumber(head, sequenceID<<3|field.Varint, id)
	head = field.AppendNumber(head, publishTime<<3|field.Varint, 1)
	frame := binary.BigEndian.AppendUint32(make([]byte, message.ChecksumSize), uint32(len(head)))
	frame = slices.Concat(frame, head, []byte(payload))
	message.Seal(frame)
	return frame
}

// sendIDsAs uses one producer name for every role.
func (f fixture) sendIDsAs(role, name string, ids ...uint64) {
	ctx, client := brokertest.Context(f), make(receipts, 1)
	loaded := must(f.node.Topics.Open(ctx, naming.Topic(inDefault+name), false))
	producer := must(loaded.AddProducer(ctx, topic.ProducerOptions{Name: "till", Role: role}, client))
	defer producer.Close(nil)
	for _, id := range ids {
		frame := frameOf("till", id, fmt.Sprint(role, id))
		e := entry.New(1, frame)
		f.node.Memory.Publishes.Force(int64(len(e)))
		producer.Publish(e, must(message.Check(frame)), topic.Tag{})
		select {
		case <-client:
		case <-ctx.Done():
			f.Fatalf("%s got no receipt for id %d", role, id)
		}
	}
}

// A clean stop leaves the roles in a snapshot. A crash leaves a claim for each, which tells the replay whose the
// following messages are.
func storeRoles(f fixture, name string) {
	f.createTopic(name, metadata.Policies{Deduplication: new(true)})
	f.sendIDsAs("shop", name, 1, 2)
	f.sendIDsAs("depot", name, 2, 3)
}

func checkRoles(f fixture, name string) {
	f.sendIDsAs("shop", name, 1, 2, 3)
	f.sendIDsAs("depot", name, 1, 2, 3)
	f.equal("messages", f.read(name, false), "[shop1 shop2 depot2 depot3 shop3 depot1]")
}
