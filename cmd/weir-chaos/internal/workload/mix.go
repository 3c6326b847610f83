package workload

import (
	"fmt"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// Mix is the topics of a run, with their clients and what is done to them.
type Mix []topic

type topic struct {
	name string
	rate float64 // messages a second, shared evenly by its producers

	partitions   int
	deduplicated bool
	// keep says that consumed messages stay, so that the topic can be read back.
	keep bool
	// compacted says that it keeps the last message of each key. It has one writer, and readers of the whole table.
	compacted bool
	// pipeline is set if transactions move its messages to other topics.
	pipeline *pipeline
	// bucket is set if it is a key-value bucket, whose rate is that of its operations.
	bucket *bucket
	// objects is set if it is an object store, whose rate is that of its puts and deletes.
	objects *objectStore
	// schema says that the producers register one.
	schema    bool
	producers []producer
	consumers []consumer

	// A stream is written by NATS publishers and read by pulls, in place of producers and consumers.
	stream     bool
	publishers int
	// followed gives a stream a push consumer, a mirror, and a stream that sources it.
	followed bool
	// scheduled makes each message of a stream a schedule, and gives the stream a dead-letter queue.
	scheduled bool
	// retention is that of a stream. Unless it is by limits, the stream's consumers leave poison behind.
	retention jetstream.RetentionPolicy

	// lifetime is how long the topic lasts before it is deleted and made again. Zero is for ever.
	lifetime time.Duration
	// closesFirst says that its clients are closed before the deletion, and not disconnected by it.
	closesFirst bool
	// changes are made to its policies one after another, over and over.
	changes []cluster.Policy
}

// parts returns the names of the topic's partitions, or its own.
func (t topic) parts() (names []string) {
	for i := range t.partitions {
		names = append(names, fmt.Sprint(t.name, "-partition-", i))
	}
	if len(names) == 0 {
		return []string{t.name}
	}
	return names
}

// packing is how a producer puts messages into entries.
type packing string

const (
	unbatched  packing = "unbatched"
	batched    packing = "batched"
	keyBatched packing = "key-batched"
	chunked    packing = "chunked"
)

// numbering is where a producer's sequence ids come from.
type numbering string

const (
	automatic numbering = "automatic" // from the client library
	dense     numbering = "dense"
	sparse    numbering = "sparse"
	shuffled  numbering = "shuffled" // dense, and out of order within each run of 16
)

type producer struct {
	name string
	// senders goroutines share the producer. Each sends burst messages at a time, and all at once.
	senders, burst int
	packing        packing
	compression    pulsar.CompressionType
	ids            numbering
	// delayEvery delays one in so many messages, unless it is 0. longDelays lets some wait for longDelay.
	delayEvery int
	longDelays bool
	keyed      bool
	// resends makes the application send some messages again. reuses makes it give some messages an id that is
	// already used, so that the broker must drop them. Both need explicit ids.
	resends, reuses bool
	// patient gives it a longer keep-alive interval, so that it stays longer with a broker that has stopped answering.
	patient bool
}

func (p producer) batches() bool { return p.packing == batched || p.packing == keyBatched }

// overtakes reports whether some of its new sequence ids are sure to reach the broker after higher ones.
func (p producer) overtakes() bool {
	return p.ids == shuffled || p.batches() && p.delayEvery > 1 && p.burst > 1
}

// idsRise reports whether each entry's sequence ids are above all that the producer sent before.
func (p producer) idsRise() bool {
	return p.senders == 1 && p.ids != shuffled && !p.resends && p.packing != keyBatched &&
		(!p.batches() || p.delayEvery == 0)
}

type consumer struct {
	name                           string
	kind                           pulsar.SubscriptionType
	count                          int
	noReceipts, slow, comesAndGoes bool
}

// String has a line for each topic, and one for each of its producers and subscriptions.
func (m Mix) String() string {
	var b strings.Builder
	for _, t := range m {
		fmt.Fprintf(&b, "topic %s: %s\n", t.name, t.describe())
		for _, p := range t.producers {
			fmt.Fprintf(&b, "  producer %s: %s\n", p.name, p.describe())
		}
		for _, c := range t.consumers {
			fmt.Fprintf(&b, "  subscription %s: %s\n", c.name, c.describe())
		}
		if len(t.changes) > 0 {
			fmt.Fprintf(&b, "  policies in turn: %s\n", t.describeChanges())
		}
	}
	return b.String()
}

// faultTargets returns the topics whose owners a fault may pick.
func (t topic) faultTargets() []string {
	switch {
	case t.bucket != nil:
		return []string{t.bucket.stream()}
	case t.objects != nil:
		return []string{t.objects.stream()}
	case t.scheduled:
		return []string{t.name, t.deadLetterName()}
	case t.followed:
		return []string{t.name, t.mirrorName(), t.sourcerName()}
	}
	return t.parts()[:1]
}

// traits is a list of phrases, which is printed with commas between them.
type traits []string

func (t *traits) add(applies bool, format string, args ...any) {
	if applies {
		*t = append(*t, fmt.Sprintf(format, args...))
	}
}

func (t traits) String() string { return strings.Join(t, ", ") }

func (t topic) describe() traits {
	d := traits{fmt.Sprintf("%.0f messages a second", t.rate)}
	d.add(t.stream, "a stream with %d NATS publishers", t.publishers)
	d.add(t.poisoned(), "%s retention, poison", t.retention)
	d.add(t.partitions > 0, "%d partitions", t.partitions)
	d.add(t.scheduled, "schedules, and captured advisories")
	d.add(t.followed, "a push consumer, a mirror and a source")
	d.add(!t.stream && t.bucket == nil && t.objects == nil, "%s", cluster.Deduplication(t.deduplicated))
	if t.bucket != nil {
		d.add(true, "a key-value bucket with a history of %d", t.bucket.history)
	}
	d.add(t.objects != nil, "an object store")
	d.add(t.compacted, "compacted, and read as a table")
	d.add(t.pipeline != nil, "moved to two others in transactions")
	d.add(t.schema, "a schema")
	d.add(t.lifetime > 0, "deleted after every %s", t.lifetime)
	d.add(t.closesFirst, "once its clients are closed")
	d.add(t.keep, "read back")
	return d
}

func (t topic) describeChanges() (d traits) {
	for _, change := range t.changes {
		d = append(d, change.String())
	}
	return d
}

var compressionNames = map[pulsar.CompressionType]string{
	pulsar.LZ4: "lz4", pulsar.ZLib: "zlib", pulsar.ZSTD: "zstd", pulsar.SNAPPY: "snappy",
}

func (p producer) describe() traits {
	d := traits{string(p.packing), string(p.ids) + " ids"}
	d.add(p.senders > 1, "%d senders", p.senders)
	d.add(p.burst > 1, "bursts of %d", p.burst)
	d.add(p.compression != pulsar.NoCompression, "%s", compressionNames[p.compression])
	d.add(p.keyed, "keys")
	d.add(p.delayEvery == 1, "all delayed")
	d.add(p.delayEvery > 1, "1 in %d delayed", p.delayEvery)
	d.add(p.resends, "resends")
	d.add(p.reuses, "reuses ids")
	d.add(p.patient, "patient")
	return d
}

func (c consumer) describe() traits {
	kind := map[pulsar.SubscriptionType]string{
		pulsar.Exclusive: "Exclusive", pulsar.Failover: "Failover", pulsar.Shared: "Shared",
		pulsar.KeyShared: "Key_Shared",
	}[c.kind]
	d := traits{kind}
	d.add(c.count > 1, "%d consumers", c.count)
	d.add(c.comesAndGoes, "one more that comes and goes")
	d.add(c.noReceipts, "no ack receipts")
	d.add(c.slow, "slow")
	return d
}
