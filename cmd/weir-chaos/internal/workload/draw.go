package workload

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/metadata"
)

// Options say what a mix is drawn for.
type Options struct {
	Seed      uint64
	Workloads []string
	Rate      float64 // messages a second, in all
	Nodes     int
	// Version1 restricts the mix to what a cluster at version 1 promises: with deduplication, each producer's ids
	// rise and none is used for a second payload, and a topic's clients are closed before it is deleted.
	Version1 bool
	// WrongClocks adds delays that are longer than the error which a wrong clock may cause.
	WrongClocks bool
	// Prefix starts the name of every topic.
	Prefix string
}

// A workload's weight is its part of the rate, which its topics share evenly.
var workloads = []struct {
	name   string
	weight float64
	draw   func(drawing) []topic
}{
	{"pulsar", 3, drawing.twoProducers},
	{"key-shared", 1, drawing.keyShared},
	{"delayed", 0.5, drawing.delayed},
	{"nats", 1.5, drawing.nats},
	{"mixed", 4, drawing.mixed},
	{"policies", 1, drawing.policies},
	{"deletions", 1, drawing.deletions},
	{Poison, 1, drawing.poison},
	{"compaction", 1, drawing.compaction},
	{"transactions", 0.5, drawing.transactions},
	{"key-value", 1.5, drawing.keyValue},
	{"followers", 0.5, drawing.followers},
	{"schedules", 0.25, drawing.schedules},
	{"objects", 0.25, drawing.objects},
}

// Names lists the workloads.
func Names() (names []string) {
	for _, w := range workloads {
		names = append(names, w.name)
	}
	return names
}

// Draw returns the same mix for the same options. A workload's topics don't depend on which others
// run, apart from their rates and bursts, so a failure can be narrowed down.
func Draw(o Options) (mix Mix) {
	total := 0.0
	for _, w := range workloads {
		if slices.Contains(o.Workloads, w.name) {
			total += w.weight
		}
	}
	for i, w := range workloads {
		if !slices.Contains(o.Workloads, w.name) {
			continue
		}
		d := drawing{Options: o, random: rand.New(rand.NewPCG(o.Seed, uint64(1000+i)))}
		d.Rate *= w.weight / total
		topics := w.draw(d)
		for _, t := range topics {
			t.name, t.rate = o.Prefix+t.name, d.Rate/float64(len(topics))
			for i := range t.producers {
				// At a low rate, long bursts would leave the topic idle for seconds.
				p := &t.producers[i]
				p.burst = min(p.burst, max(2, int(t.rate)/len(t.producers)/p.senders))
			}
			mix = append(mix, t)
		}
	}
	return mix
}

// drawing holds the random state for one workload. Its Rate is that workload's share.
type drawing struct {
	Options
	random *rand.Rand
}

func pick[T any](d drawing, choices ...T) T { return choices[d.random.IntN(len(choices))] }

func (d drawing) oneIn(n int) bool { return d.random.IntN(n) == 0 }

func (d drawing) compression() pulsar.CompressionType {
	return pick(d, pulsar.NoCompression, pulsar.NoCompression, pulsar.LZ4, pulsar.ZLib, pulsar.ZSTD, pulsar.SNAPPY)
}

var (
	exclusive = consumer{name: "exclusive", kind: pulsar.Exclusive, count: 1}
	failover  = consumer{name: "failover", kind: pulsar.Failover, count: 2}
	shared    = consumer{name: "shared", kind: pulsar.Shared, count: 2}
	plain     = consumer{name: "plain", kind: pulsar.Shared, count: 1, noReceipts: true}
	keyShared = consumer{name: "key-shared", kind: pulsar.KeyShared, count: 3, comesAndGoes: true}
	slow      = consumer{name: "slow", kind: pulsar.Exclusive, count: 1, slow: true}
)

// twoProducers has two producers on each topic. In a pause or a partition, one stays with the old owner while the
// other finds the new one, so that both owners try to write.
func (d drawing) twoProducers() []topic {
	topics := []topic{
		{name: "stream-a", keep: true, consumers: []consumer{exclusive, shared}},
		{name: "stream-b", keep: true, consumers: []consumer{failover, plain}},
		// Nothing but the slow consumer keeps this one's messages from being trimmed.
		{name: "trimmed", consumers: []consumer{exclusive, slow}},
	}
	for i := range topics {
		eager := producer{name: "eager", senders: 1, burst: 1, packing: batched, ids: automatic}
		patient := eager
		patient.name, patient.patient, patient.compression = "patient", true, d.compression()
		topics[i].deduplicated, topics[i].producers = true, []producer{eager, patient}
	}
	return topics
}

// keyShared has consumers come and go, so that keys move while they are unacknowledged.
func (d drawing) keyShared() []topic {
	p := producer{name: "keys", senders: 1, burst: 1, packing: unbatched, ids: dense, keyed: true, reuses: !d.Version1}
	return []topic{
		{name: "keyed", deduplicated: true, keep: true, producers: []producer{p}, consumers: []consumer{keyShared}},
	}
}

func (d drawing) delayed() []topic {
	p := producer{
		name: "delays", senders: 1, burst: 1, packing: unbatched, ids: dense,
		delayEvery: 1, longDelays: d.WrongClocks, reuses: !d.Version1,
	}
	return []topic{
		{name: "delayed", deduplicated: true, keep: true, producers: []producer{p}, consumers: []consumer{shared}},
	}
}

func (d drawing) nats() []topic {
	return []topic{{name: "jetstream", stream: true, publishers: 8, deduplicated: true, keep: true}}
}

// mixed has a topic for each kind of subscription that limits what producers may do, and one of any kind
// without deduplication.
func (d drawing) mixed() []topic {
	kinds := []func() topic{d.sharedTopic, d.keyedTopic, d.chunkedTopic}
	var topics []topic
	for i, kind := range append(kinds, pick(d, kinds...)) {
		deduplicated := i < len(kinds)
		t := d.redraw(kind, func(t topic) bool {
			if d.Version1 {
				return !deduplicated || t.idsRise()
			}
			// Every run has ids that overtake each other.
			return i > 0 || slices.ContainsFunc(t.producers, producer.overtakes)
		})
		t.name, t.deduplicated, t.keep = fmt.Sprint("mixed-", i), deduplicated, true
		t.partitions, t.schema = pick(d, 0, 0, 0, 2, 3), d.oneIn(3)
		topics = append(topics, t)
	}
	return topics
}

func (d drawing) redraw(draw func() topic, suits func(topic) bool) topic {
	for {
		if t := draw(); suits(t) {
			return t
		}
	}
}

func (t topic) idsRise() bool {
	return !slices.ContainsFunc(t.producers, func(p producer) bool { return !p.idsRise() })
}

func (d drawing) sharedTopic() topic {
	t := topic{consumers: []consumer{pick(d, exclusive, failover), pick(d, shared, plain)}}
	t.producers = []producer{d.producer("a", batched), d.producer("b", pick(d, unbatched, batched, keyBatched))}
	for i := range t.producers {
		t.producers[i].delayEvery = pick(d, 0, 2, 7)
	}
	return t
}

// keyedTopic has no batch with several keys and no delay, which would both break a key's order.
func (d drawing) keyedTopic() topic {
	t := topic{consumers: []consumer{keyShared, exclusive}}
	t.producers = []producer{d.producer("a", keyBatched), d.producer("b", pick(d, unbatched, keyBatched))}
	if d.Version1 && d.oneIn(2) {
		t.producers[0].packing = unbatched
	}
	for i := range t.producers {
		t.producers[i].keyed = true
	}
	return t
}

// chunkedTopic has only subscriptions that give all chunks of a message to one consumer.
func (d drawing) chunkedTopic() topic {
	return topic{
		consumers: []consumer{exclusive, failover},
		producers: []producer{d.producer("a", chunked), d.producer("b", pick(d, chunked, unbatched, batched))},
	}
}

func (d drawing) producer(name string, packing packing) producer {
	p := producer{
		name: name, senders: pick(d, 1, 1, 2, 4, 8), burst: pick(d, 1, 2, 5), packing: packing,
		compression: d.compression(), ids: pick(d, automatic, automatic, dense, sparse, shuffled),
		keyed: packing == keyBatched, patient: d.oneIn(3),
	}
	if packing == keyBatched {
		p.burst *= 4 // so that a batch gets several messages of a key
	}
	p.resends = p.ids != automatic && d.oneIn(2)
	return p
}

// policies changes each policy of one topic and changes it back, in a drawn order.
func (d drawing) policies() []topic {
	t := d.redraw(d.sharedTopic, func(t topic) bool { return !d.Version1 || t.idsRise() })
	t.name, t.deduplicated = "policies", true
	replications := []metadata.Replication{{Ensemble: 1, WriteQuorum: 1, AckQuorum: 1}}
	if d.Nodes > 1 {
		// Each survives one damaged node, and takes writes while one is down.
		replications = []metadata.Replication{
			{Ensemble: 3, WriteQuorum: 3, AckQuorum: 2},
			{Ensemble: 3, WriteQuorum: 2, AckQuorum: 2},
			{Ensemble: 2, WriteQuorum: 2, AckQuorum: 2},
		}
	}
	limit := max(1, int(d.Rate*2/3))
	publishRate, subscriptionRate := cluster.PublishRate(limit), cluster.SubscriptionRate(limit)
	pairs := [][]cluster.Policy{
		{cluster.Deduplication(false), cluster.Deduplication(true)},
		{cluster.Retention(0, 0), pick(d, cluster.Retention(-1, -1), cluster.Retention(60, 1))},
		{cluster.Replication(pick(d, replications...)), cluster.Replication(pick(d, replications...))},
		{publishRate, publishRate.Removal()},
		{subscriptionRate, subscriptionRate.Removal()},
	}
	if !d.Version1 {
		// No consumer is away for an hour, so a subscription that expires is a loss.
		unacked := cluster.SubscriptionUnacked(500)
		pairs = append(pairs,
			[]cluster.Policy{cluster.SubscriptionExpiry(60), cluster.SubscriptionExpiry(61)},
			[]cluster.Policy{unacked, unacked.Removal()})
	}
	d.random.Shuffle(len(pairs), func(i, j int) { pairs[i], pairs[j] = pairs[j], pairs[i] })
	t.changes = slices.Concat(pairs...)
	return []topic{t}
}

// deletions has one subscription on each topic. It is Exclusive on a Pulsar topic, so what it has seen
// of a deleted topic has no holes, and the checker knows each message's first copy.
func (d drawing) deletions() []topic {
	topics := []topic{
		{name: "deleted"},
		{name: "deleted-parts", partitions: pick(d, 2, 3)},
		{name: "deleted-stream", stream: true, publishers: 2},
	}
	for i := range topics {
		t := &topics[i]
		t.deduplicated, t.keep, t.closesFirst = true, true, d.Version1
		t.lifetime = time.Duration(pick(d, 1500, 2500, 4000)) * time.Millisecond
		if t.stream {
			continue
		}
		// Explicit ids start again in each generation, which shows if a new topic remembers the old one's.
		p := producer{
			name: "a", senders: 1, burst: 1, packing: pick(d, unbatched, batched), compression: d.compression(),
			ids: pick(d, automatic, dense, dense), patient: d.oneIn(2),
		}
		t.producers, t.consumers, t.schema = []producer{p}, []consumer{exclusive}, d.oneIn(2)
	}
	return topics
}
