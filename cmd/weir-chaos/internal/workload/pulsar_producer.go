package workload

import (
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	keyCount  = 64
	maxDelay  = 3 * time.Second
	longDelay = 8 * time.Second
	// chunkBytes cuts most payloads into a few chunks.
	chunkBytes = 128
	// maxPending has room for the chunks of every sender's largest message. The client reserves room for one chunk
	// at a time, so with less room the senders could deadlock.
	maxPending = 5000
	// A sender that resends does so after one in resendEvery messages, and picks one of its last resendReach.
	resendEvery, resendReach = 9, 12
	partitionProperty        = "partition"
)

// sequenceID returns the id of a producer's nth message, or nil to leave it to the client library.
func (n numbering) sequenceID(nth int64) *int64 {
	switch n {
	case dense:
		return &nth
	case sparse:
		return new(1<<40 + nth*1000 + nth*nth%997)
	case shuffled:
		return new(nth ^ 11)
	}
	return nil
}

func (s *session) produce(t topic, p producer, generation int) error {
	client := s.pulsar.eager
	if p.patient {
		client = s.pulsar.patient
	}
	options := pulsar.ProducerOptions{
		// A producer may write to the next generation of its topic before it is closed, but not to the
		// one after that, where its name is free again.
		Topic: t.name, Name: fmt.Sprint(t.name, ".", p.name, generation%2),
		SendTimeout: -1, MaxPendingMessages: maxPending, BackOffPolicyFunc: newBackoff,
		DisableBatching: !p.batches(), CompressionType: p.compression,
		MessageRouter: func(m *pulsar.ProducerMessage, _ pulsar.TopicMetadata) int {
			partition, _ := strconv.Atoi(m.Properties[partitionProperty]) // 0 without partitions
			return partition
		},
	}
	switch p.packing {
	case keyBatched:
		options.BatcherBuilderType = pulsar.KeyBasedBatchBuilder
	case chunked:
		options.EnableChunking, options.ChunkMaxMessageSize = true, chunkBytes
	}
	if t.schema {
		options.Schema = pulsar.NewStringSchema(nil)
	}
	opened, err := client.CreateProducer(options)
	if err != nil {
		return err
	}
	senders, count := make([]*sender, p.senders), new(atomic.Int64)
	for i := range senders {
		name := fmt.Sprintf("%s.%d.%s%d", t.name, generation, p.name, i)
		senders[i] = &sender{session: s, topic: t, plan: p, producer: opened, name: name, count: count}
	}
	// The senders start each burst together, so that they race even at a low rate.
	s.pace(t.rate/float64(len(t.producers)*p.senders*p.burst), func(round int) {
		var sending sync.WaitGroup
		for _, sender := range senders {
			sending.Go(func() {
				for i := range p.burst {
					sender.send(round*p.burst + i)
				}
			})
		}
		sending.Wait()
	})
	return nil
}

// sender is one of the goroutines that share a producer.
type sender struct {
	session  *session
	topic    topic
	plan     producer
	producer pulsar.Producer
	name     string
	count    *atomic.Int64 // of the messages of all the producer's senders
	recent   [resendReach]outgoing
}

// outgoing is a message, with what the history needs to know of it.
type outgoing struct {
	record    history.Publish
	message   pulsar.ProducerMessage
	partition int
	// refused says that it has a used sequence id, so that the broker must drop it, after a failover too.
	refused bool
}

func (s *sender) send(number int) {
	s.recent[number%resendReach] = s.compose(number)
	s.submit(s.recent[number%resendReach])
	if s.plan.resends && number >= resendReach && number%resendEvery == 0 {
		// The first send may be answered by now, or be in flight, or even be in the same batch.
		again := s.recent[number/resendEvery%resendReach]
		again.record.Resend = true
		s.submit(again)
	}
}

func (s *sender) compose(number int) outgoing {
	p, nth := s.plan, s.count.Add(1)-1
	message := history.Message{Producer: s.name, Number: number}
	o := outgoing{record: history.Publish{Topic: s.topic.name, Message: message}}
	o.message.Payload = payload(o.record.Message)
	o.refused = p.reuses && number%refuseEvery == refuseEvery-1
	if o.refused {
		nth--
	}
	o.message.SequenceID = p.ids.sequenceID(nth)
	key := number * number / 7 % keyCount
	if p.packing == keyBatched {
		key %= 4 // few, so that their batches interleave
	}
	if p.keyed {
		o.record.Key = fmt.Sprint("key-", key)
		o.message.Key = o.record.Key
	}
	if p.delayEvery > 0 && number%p.delayEvery == p.delayEvery-1 {
		delay := time.Duration(number*397) * time.Millisecond % maxDelay
		if p.longDelays && number%10 == 0 {
			delay = longDelay
		}
		o.record.Due = s.session.Recorder.Now() + delay
		// The protocol counts whole milliseconds, so this rounds up.
		o.message.DeliverAt = time.Now().Add(delay + time.Millisecond)
	}
	if s.topic.partitions > 0 {
		o.partition = key % s.topic.partitions
		o.message.Properties = map[string]string{partitionProperty: strconv.Itoa(o.partition)}
	}
	o.record.Lane = p.lane(o)
	return o
}

// lane says which of a sender's messages keep their order with this one. The client sends a delayed
// message at once, ahead of the batch that is still open, and it has a batch open for each key.
func (p producer) lane(o outgoing) string {
	var lane traits
	lane.add(o.partition > 0, "partition %d", o.partition)
	delayed := !o.message.DeliverAt.IsZero()
	lane.add(p.batches() && delayed, "delayed")
	lane.add(p.packing == keyBatched && !delayed, "%s", o.record.Key)
	return lane.String()
}

func (s *sender) submit(o outgoing) {
	answer := s.session.Recorder.Publish(o.record)
	s.producer.SendAsync(s.session.ctx, &o.message, func(id pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
		switch {
		case o.refused:
			answer(history.Refused, nil, err)
		case err != nil:
			answer(history.Unknown, nil, err)
		case id.EntryID() < 0: // the receipt of a resend that was stored before
			answer(history.Acknowledged, nil, nil)
		default:
			answer(history.Acknowledged, new(idOf(id, o.partition)), nil)
		}
	})
}
