package nats_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/topic/reclaim"
	"github.com/weir/weir/metadata"
)

// Each disturbance comes right after the last put, before the state log has its removals.
func TestReplacedValuesStayGoneAndTTLsHoldAtEachNewOwner(t *testing.T) {
	brokertest.Slow(t, "waits for a failover and for TTLs")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3)
	owner, others := ownerOf(t, cluster, "s")
	r := connect(t, others[0].NATSURL())
	s := r.stream("s", streamConfig{MaxMsgsPerSubject: 2, AllowRollup: true, AllowMsgTTL: true, Replicas: 3})
	move := func(from, to *brokertest.Node) {
		bundle, _ := from.Group.State().BundleOf("persistent://public/default/s")
		r.ok(from.Balancer.Unload(r.Context(), metadata.DefaultNamespace, bundle.Lower, to.Config.NodeID))
	}
	want := []uint64{}
	for round, disturb := range []func(){
		func() { move(owner, others[1]); move(others[1], owner) },
		func() { owner.Restart() },
		func() {
			if now, _ := ownerOf(t, cluster, "s"); now != owner {
				move(now, owner)
			}
			owner.Kill()
		},
	} {
		key, base := fmt.Sprint("s.", round), uint64(8*round)
		r.publish(key+".deleted", 0, 1)
		r.ok(s.DeleteMsg(r.Context(), base+1))
		r.publish(key+".a", 0, 3)
		r.sendTogether(withHeaders(key+".b", ""), withHeaders(key+".b", "", rollup, "sub"),
			withHeaders(key+".short", "", life, "1s"), withHeaders(key+".long", "", life, "1h", "Nats-Msg-Id", key))
		disturb()
		want = append(want, base+3, base+4, base+6, base+8)
		r.eventually("served", func() any { return second(s.Info(r.Context())) }, nil)
		r.equal("conditions", []any{
			r.send(key+".a", "", lastOfSubject, fmt.Sprint(base+3)),
			r.send(key+".a", "", "Nats-Expected-Last-Msg-Id", key, rollup, "invalid"),
		}, "[10071 10111]")
	}
	r.eventually("held", func() any { return r.held(s) }, want)
}

func TestRaisingALimitBringsNothingBackAfterAKill(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r := connect(t, node.NATSURL())
	s := r.stream("s", streamConfig{MaxMsgsPerSubject: 1, MaxMsgs: 2})
	config := s.CachedInfo().Config
	config.MaxMsgsPerSubject, config.MaxMsgs = 10, 10
	r.sendTogether(withHeaders("s.a", ""), withHeaders("s.b", ""), withHeaders("s.c", ""), withHeaders("s.c", ""))
	must(r.js.UpdateStream(r.Context(), config))
	r.publish("s.c", 0, 1)
	r.restart(node)
	r.equal("held", r.held(s), "[2 4 5]")
}

func TestPulsarProducersUnderASubjectsLimitAndASeal(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r, client := connect(t, node.NATSURL()), brokertest.PulsarClient(t, node.PulsarURL())
	s := r.stream("s", streamConfig{MaxMsgsPerSubject: 2, AllowRollup: true})
	r.publish("s.a", 0, 1)
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: "s", CompressionType: pulsar.LZ4})
	brokertest.Publish(t, producer, 0, 5)
	must(producer.Send(r.Context(), &pulsar.ProducerMessage{Properties: map[string]string{rollup: "all"}}))
	r.equal("held", r.held(s), "[1 6 7]")
	r.equal("condition", r.send("s.pulsar", "", lastOfSubject, "7"), 8)
	r.equal("held", r.held(s), "[1 7 8]")

	r.equal("sealing", r.reconfigure(s, func(c *streamConfig) { c.Sealed = true }), nil)
	_, err := producer.Send(r.Context(), &pulsar.ProducerMessage{})
	r.equal("a send is told of the end", errors.Is(err, pulsar.ErrTopicTerminated), true)
	_, err = client.CreateProducer(pulsar.ProducerOptions{Topic: "s"})
	r.equal("a new producer is told why", strings.Contains(fmt.Sprint(err), "stream s is sealed"), true)
	r.equal("held", r.held(s), "[1 7 8]")
}

// One large value is overwritten beside small ones of the same entries. An average would count those as large.
func TestMaxBytesStaysExactUnderOverwrites(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r := connect(t, node.NATSURL())
	s := r.stream("s", streamConfig{MaxMsgsPerSubject: 1, MaxBytes: 1 << 20, Discard: jetstream.DiscardNew})
	var puts []*nats.Msg
	for i := range 3000 {
		puts = append(puts, withHeaders("s.hot", strings.Repeat("x", 900)), withHeaders(fmt.Sprintf("s.%04d", i), "x"))
	}
	r.equal("last put", r.sendTogether(puts...)[len(puts)-1], len(puts))
	before := must(s.Info(r.Context())).State.Bytes
	r.equal(fmt.Sprint(before, " bytes are about right"), before > 3000*7+900 && before < 3000*20+900, true)
	r.restart(node)
	r.equal("bytes", must(s.Info(r.Context())).State.Bytes, before)
}

func TestAFullShareRefusesOnlyMoreTTLs(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r, share := connect(t, node.NATSURL()), node.Memory.Expiries
	s := r.stream("s", streamConfig{AllowMsgTTL: true})
	share.Force(share.Limit())
	puts := make([]*nats.Msg, 10_000)
	for i := range puts {
		puts[i] = withHeaders("s.a", "", life, fmt.Sprint(3600+i))
	}
	r.equal("the last that is guaranteed", r.sendTogether(puts...)[len(puts)-1], len(puts))
	r.equal("one more, and one without", []any{r.send("s.a", "", life, "1h"), r.send("s.a", "")}, "[10077 10001]")
	r.ok(r.js.DeleteStream(r.Context(), s.CachedInfo().Config.Name))
	r.eventually("memory", func() any { return share.Used() }, share.Limit())
}

func TestAnOpenTransactionReplacesNothing(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r := connect(t, node.NATSURL())
	s := r.stream("s", streamConfig{MaxMsgsPerSubject: 1, AllowRollup: true})
	client := must(pulsar.NewClient(pulsar.ClientOptions{
		URL: node.PulsarURL(), EnableTransaction: true, Logger: pulsarlog.DefaultNopLogger(),
	}))
	t.Cleanup(client.Close)
	producer := brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: "s", DisableBatching: true})
	r.sendTogether(withHeaders("s.pulsar", ""), withHeaders("s.a", ""))
	transaction := must(client.NewTransaction(time.Minute))
	must(producer.Send(r.Context(), &pulsar.ProducerMessage{Transaction: transaction}))
	for range 20 { // More entries than the follower keeps.
		r.send("s.b", "")
	}
	r.equal("behind it", []any{r.send("s.c", "", rollup, "sub"), r.send("s.a", "", lastOfSubject, "2")}, "[24 10077]")
	r.equal("state", r.state(s), "2 in 1..2")
	r.ok(transaction.Abort(r.Context()))
	r.eventually("held", func() any { return r.held(s) }, "[1 2 23 24]")
	r.equal("after it", r.send("s.a", "", lastOfSubject, "2"), 25)
}

func quickReclaiming(n *brokertest.Node) {
	n.Hooks.Reclaim = func(c *reclaim.Config) { c.Slack, c.Patience = 64<<10, time.Millisecond }
}

func TestAnOldKeyBesideOverwritesPinsNothing(t *testing.T) {
	brokertest.Slow(t, "waits for rewrites")
	t.Parallel()
	node := brokertest.Start(t, quickReclaiming)
	r := connect(t, node.NATSURL())
	kv := must(r.js.CreateKeyValue(r.Context(), jetstream.KeyValueConfig{Bucket: "b"}))
	must(kv.PutString(r.Context(), "old", "value"))
	var puts []*nats.Msg
	for i := range 2000 {
		puts = append(puts, withHeaders(fmt.Sprint("$KV.b.", i%3), strings.Repeat("x", 2000)))
	}
	r.sendTogether(puts...)
	r.eventually("the log is small", func() any {
		var size int64
		for _, l := range topicStats(node, r, "KV_b").Ledgers {
			size += l.Bytes
		}
		return size < 100<<10
	}, true)
	r.restart(node)
	r.equal("the old key", string(must(kv.Get(r.Context(), "old")).Value()), "value")
	r.equal("state", r.state(must(r.js.Stream(r.Context(), "KV_b"))), "4 in 1..2001")
}

// filesWith returns the files of a node that hold some text.
func filesWith(node *brokertest.Node, text string) (names []string) {
	_ = filepath.WalkDir(node.Config.DataDir, func(path string, _ fs.DirEntry, _ error) error {
		if data, _ := os.ReadFile(path); bytes.Contains(data, []byte(text)) { // Files come and go meanwhile.
			names = append(names, filepath.Base(path))
		}
		return nil
	})
	return names
}

func TestAnErasedMessageLeavesTheDiskThoughTheOwnerIsKilled(t *testing.T) {
	brokertest.Slow(t, "waits for a rewrite and for the store")
	t.Parallel()
	node := brokertest.Start(t)
	r := connect(t, node.NATSURL())
	s := r.stream("s", streamConfig{})
	r.stream("neighbour", streamConfig{})
	must(r.js.Publish(r.Context(), "neighbour.a", make([]byte, 100_000))) // Its segment stays mostly live.
	r.sendTogether(withHeaders("s.a", "kept"), withHeaders("s.a", "top secret", "Nats-Msg-Id", "x"),
		withHeaders("s.a", ""))
	r.equal("it is on disk", len(filesWith(node, "top secret")) > 0, true)
	r.ok(s.SecureDeleteMsg(r.Context(), 2))
	r.restart(node)
	r.eventually("files that have it", func() any { return filesWith(node, "top secret") }, "[]")
	r.equal("held", r.held(s), "[1 3]")
	r.equal("the message before it", string(must(s.GetMsg(r.Context(), 1)).Data), "kept")
	r.restart(node)
	resend := must(r.js.Publish(r.Context(), "s.a", []byte("top secret"), jetstream.WithMsgID("x")))
	r.equal("a resend is still a duplicate", resend.Duplicate, true)
}

func TestAPulsarProducersIDOutlivesItsErasedMessage(t *testing.T) {
	brokertest.Slow(t, "waits for a rewrite")
	node, r, client := bothClients(t)
	r.ok(node.Group.Propose(r.Context(), metadata.UpdatePolicies{
		Target: metadata.DefaultNamespace, Set: metadata.Policies{Deduplication: new(true)},
	}))
	s := r.stream("s", streamConfig{})
	send := func(id int64) {
		options := pulsar.ProducerOptions{Topic: "s", Name: "p", DisableBatching: true}
		producer := brokertest.Producer(t, client, options)
		defer producer.Close()
		must(producer.Send(r.Context(), &pulsar.ProducerMessage{SequenceID: &id}))
	}
	send(1)
	send(2)
	r.ok(s.SecureDeleteMsg(r.Context(), 2))
	r.eventually("the ledger is rewritten", func() any {
		return node.Group.State().Topic("persistent://public/default/s").Messages.Ledgers[0].Rewritten
	}, true)
	r.restart(node)
	send(2)
	r.equal("held", r.held(s), "[1]")
}

func TestLimitsOverATopicLogWhatItsSubscriptionsLose(t *testing.T) {
	t.Parallel()
	node := brokertest.Start(t)
	r, client := connect(t, node.NATSURL()), brokertest.PulsarClient(t, node.PulsarURL())
	brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: "s", SubscriptionName: "behind"}).Close()
	brokertest.Publish(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: "s"}), 0, 100)
	r.stream("s", streamConfig{MaxMsgs: 10})
	r.eventually("logged", func() any {
		for _, line := range node.Logs.FilterMessageSnippet("had not acknowledged").All() {
			return []any{line.ContextMap()["subscription"], line.ContextMap()["messages"]}
		}
		return nil
	}, "[behind 90]")
}

func TestVersion1RefusesWhatItCannotStore(t *testing.T) {
	t.Parallel()
	r := connect(t, brokertest.Start(t, brokertest.AtVersion1).NATSURL())
	s := r.stream("s", streamConfig{})
	r.publish("s.a", 0, 3)
	for _, err := range []error{
		s.DeleteMsg(r.Context(), 2), s.Purge(r.Context(), jetstream.WithPurgeSubject("s.a")),
		second(r.js.CreateKeyValue(r.Context(), jetstream.KeyValueConfig{Bucket: "b"})),
	} {
		r.equal(fmt.Sprint(err, " names the cure"), strings.Contains(fmt.Sprint(err), "weir cluster upgrade"), true)
	}
	r.equal("conditions", []any{r.send("s.a", "", lastOfSubject, "2"), r.send("s.a", "", lastOfSubject, "3")},
		"[10071 4]")
}
