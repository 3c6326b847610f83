package nats_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/brokertest/cable"
	"github.com/weir/weir/metadata"
)

// waitForInterest returns once all that a client has subscribed to so far is known at another's node.
func waitForInterest(of, at *fixture) {
	probe := must(of.nc.Subscribe(nats.NewInbox(), func(m *nats.Msg) { _ = m.Respond(nil) }))
	brokertest.Eventually(at.T, "interest has spread", func() bool {
		return second(at.nc.Request(probe.Subject, nil, time.Second)) == nil
	})
}

func TestCoreMessagesCrossTheCluster(t *testing.T) {
	brokertest.Slow(t, "waits for routes between nodes")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3)
	var clients []*fixture
	var plain, queued []*nats.Subscription
	for _, node := range cluster {
		r := connect(t, node.NATSURL(), nats.IgnoreDiscoveredServers())
		clients = append(clients, r)
		plain = append(plain, must(r.nc.SubscribeSync("a.*")), must(r.nc.SubscribeSync("a.>")))
		queued = append(queued, must(r.nc.QueueSubscribeSync("a.b", "q")))
	}
	discovering := connect(t, cluster[0].NATSURL())
	discovering.eventually("servers", func() any { return len(discovering.nc.Servers()) }, 3)

	const count = 300
	for round := 1; round <= 2; round++ {
		for _, from := range clients {
			for _, to := range clients {
				waitForInterest(to, from)
			}
			for range count {
				from.ok(from.nc.Publish("a.b", nil))
			}
			for _, to := range clients {
				waitForInterest(to, from) // its request follows the messages
			}
		}
		total := 0
		for _, s := range queued {
			share, _, _ := s.Pending()
			total += share
			clients[0].equal("a member has a share", share > 0, true)
		}
		clients[0].equal("the queue group's messages", total, round*3*count)
		for _, s := range plain {
			got, _, _ := s.Pending()
			clients[0].equal("a subscriber's messages", got, round*3*count)
		}
		if round == 1 {
			clients[1].restart(cluster[1])
		}
	}

	// A reply finds an inbox that is only as old as its request.
	must(clients[2].nc.Subscribe("echo", func(m *nats.Msg) { _ = m.Respond(m.Data) }))
	waitForInterest(clients[2], clients[0])
	fresh := connect(t, cluster[0].NATSURL(), nats.UseOldRequestStyle())
	for range 100 {
		must(fresh.nc.Request("echo", nil, timeout))
	}
	clients[2].nc.Close()
	fresh.eventually("interest is withdrawn", func() any { return second(fresh.nc.Request("echo", nil, time.Second)) },
		nats.ErrNoResponders)
}

// flood publishes numbered messages, each with an id, from before a disturbance until after it.
// It returns the answers in order.
func (r *fixture) flood(subject string, disturb func()) (answers []jetstream.PubAckFuture) {
	var over atomic.Bool
	const window = 500
	for after := 0; after < 2*window; {
		i := len(answers)
		if i == 2*window {
			go func() { defer over.Store(true); disturb() }()
		}
		for r.js.PublishAsyncPending() >= window {
			time.Sleep(time.Millisecond)
		}
		answers = append(answers,
			must(r.js.PublishAsync(subject, []byte(brokertest.Payload(i)), jetstream.WithMsgID(strconv.Itoa(i)))))
		if over.Load() {
			after++
		} else if i%20 == 0 {
			time.Sleep(time.Millisecond) // keeps a slow disturbance from meeting more ids than are remembered
		}
	}
	return answers
}

// consumeAll returns a count of the distinct messages that a consumer has got.
func (r *fixture) consumeAll(c jetstream.Consumer) func() any {
	var distinct atomic.Int64
	messages := must(c.Messages(jetstream.PullExpiry(time.Hour))) // so that only a status can renew a pull in time
	r.Cleanup(messages.Stop)
	go func() {
		for seen := map[string]bool{}; r.Context().Err() == nil; {
			if m, err := nextMessage(messages); err == nil {
				seen[string(m.Data())] = true
				distinct.Store(int64(len(seen)))
				_ = m.Ack() // one that is lost costs a redelivery
			}
		}
	}()
	return func() any { return distinct.Load() }
}

func TestMovesAreHiddenFromClients(t *testing.T) {
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3)
	owner, others := ownerOf(t, cluster, "s")
	r := connect(t, others[0].NATSURL())
	s := r.stream("s", streamConfig{Replicas: 3})
	consumed := r.consumeAll(r.consumer(s, consumerConfig{InactiveThreshold: time.Hour}))
	answers := r.flood("s.a", func() {
		// To a third node, to the client's own and back; then the owner leaves.
		for _, to := range []*brokertest.Node{others[1], others[0], owner} {
			bundle, _ := owner.Group.State().BundleOf("persistent://public/default/s")
			err := owner.Balancer.Unload(r.Context(), metadata.DefaultNamespace, bundle.Lower, to.Config.NodeID)
			if err != nil {
				t.Error(err)
			}
		}
		if err := owner.Close(); err != nil {
			t.Error(err)
		}
	})
	for i, answer := range answers {
		ack, err := r.ackOf(answer)
		r.ok(err)
		r.equal("sequence", ack.Sequence, i+1)
	}
	r.eventually("consumed", consumed, len(answers))
}

// nats.go asks for a whole buffer at each such status, so a second one makes it drop messages.
func TestAnInboxIsToldOfEachMoveOnce(t *testing.T) {
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3)
	owner, others := ownerOf(t, cluster, "s")
	r := connect(t, owner.NATSURL())
	c := r.consumer(r.stream("s", streamConfig{}), consumerConfig{Durable: "c"})
	inbox := must(r.nc.SubscribeSync("inbox"))
	pull := func(count int) {
		for range count {
			r.ok(r.nc.PublishRequest("$JS.API.CONSUMER.MSG.NEXT.s.c", "inbox", []byte("1")))
		}
		r.waitForPulls(c, count)
	}
	// The pulls wait at the client's own node first, and then behind a forwarder.
	for _, to := range others {
		pull(3)
		bundle, _ := owner.Group.State().BundleOf("persistent://public/default/s")
		r.ok(owner.Balancer.Unload(r.Context(), metadata.DefaultNamespace, bundle.Lower, to.Config.NodeID))
		r.equal("status", must(inbox.NextMsg(timeout)).Header.Get("Description"), "Leadership Change")
		pull(1)
		must(r.js.Publish(r.Context(), "s.a", []byte("next")))
		r.equal("what follows the status", string(must(inbox.NextMsg(timeout)).Data), "next")
	}
}

func TestEveryPublishIsAnsweredWhenTheOwnerDies(t *testing.T) {
	brokertest.Slow(t, "waits for a failover")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3)
	owner, others := ownerOf(t, cluster, "s")
	r := connect(t, others[0].NATSURL())
	s := r.stream("s", streamConfig{Duplicates: time.Hour})
	// The client drops what overflows its buffer, as a pull that crosses the news of the failover can make it.
	consumed := r.consumeAll(r.consumer(s, consumerConfig{Durable: "c", AckWait: 2 * time.Second}))
	answers := r.flood("s.a", owner.Kill)
	sequenceOf := map[int]uint64{}
	for i, answer := range answers {
		ack, err := r.ackOf(answer)
		for err != nil {
			r.equal("failure", code(err), 10008)
			ack, err = r.js.Publish(r.Context(), "s.a", answer.Msg().Data, jetstream.WithMsgID(strconv.Itoa(i)))
		}
		sequenceOf[i] = ack.Sequence
	}
	r.equal("each is stored once", r.state(s), fmt.Sprintf("%d in 1..%[1]d", len(answers)))
	r.eventually("consumed", consumed, len(answers))
	stored := r.fetch(r.consumer(s, consumerConfig{AckPolicy: jetstream.AckNonePolicy}), len(answers))
	for i, sequence := range sequenceOf {
		r.equal("the message at an acknowledged sequence", string(stored[sequence-1].Data()), brokertest.Payload(i))
	}
}

func TestAnInboxHearsOnceThatTheOwnerHasDied(t *testing.T) {
	brokertest.Slow(t, "starts a cluster")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3)
	owner, others := ownerOf(t, cluster, "s")
	r, c := connect(t, others[0].NATSURL()), dialRaw(t, others[0].NATSURL())
	r.consumer(r.stream("s", streamConfig{}), consumerConfig{Durable: "c"})
	c.send("SUB in.* 1")
	for _, inbox := range []string{"in.a", "in.a", "in.a", "in.b"} {
		c.send("PUB $JS.API.CONSUMER.MSG.NEXT.s.c "+inbox+" 1", "1")
	}
	c.send("PING")
	c.linesUntil("PONG")
	owner.Kill()
	told := 0
	for line := c.line(); !strings.HasPrefix(line, "HMSG in.b "); line = c.line() {
		if strings.HasPrefix(line, "HMSG in.a ") {
			told++
		}
	}
	r.equal("statuses for three pulls to one inbox", told, 1)
}

func TestAStreamIsKnownEverywhereOnceCreated(t *testing.T) {
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3, func(n *brokertest.Node) { n.Config.Relay = true })
	var clients []*fixture
	for _, node := range cluster {
		clients = append(clients, connect(t, node.NATSURL()))
	}
	for i := range 12 {
		name := fmt.Sprint("s", i)
		clients[i%3].stream(name, streamConfig{})
		for _, r := range clients {
			must(r.js.Publish(r.Context(), name+".a", nil))
		}
	}
	for _, r := range clients {
		var messages uint64
		for info := range r.js.ListStreams(r.Context()).Info() {
			messages += info.State.Msgs
		}
		r.equal("messages in all streams", messages, 36)
		r.equal("servers discovered behind a relay", len(r.nc.DiscoveredServers()), 0)
	}
}

// No socket closes here, so only missed heartbeats can end the waits.
func TestAnOwnerThatFallsSilentIsGivenUp(t *testing.T) {
	brokertest.Slow(t, "waits for heartbeats to time out")
	t.Parallel()
	cluster := brokertest.NewCluster(t, 3)
	cables := map[*brokertest.Node][]*cable.Cable{}
	for _, from := range cluster {
		for _, to := range cluster {
			if from != to {
				c := cable.New(t)
				c.Plug(to.Config.PeerAddr)
				from.Config.Peers[to.Config.NodeID] = c.Addr()
				cables[from], cables[to] = append(cables[from], c), append(cables[to], c)
			}
		}
	}
	cluster.Start()
	owner, others := ownerOf(t, cluster, "s")
	r, stranded := connect(t, others[0].NATSURL()), connect(t, owner.NATSURL())
	c := r.consumer(r.stream("s", streamConfig{}), consumerConfig{Durable: "c"})
	consumed := r.consumeAll(c)
	r.publish("s.a", 0, 1)
	r.eventually("consumed", consumed, 1)

	for _, c := range cables[owner] {
		c.Cut()
	}
	r.equal("a publish in flight", code(r.ackOf(must(r.js.PublishAsync("s.a", []byte("lost"))))), 10008)
	for i, client := range []*fixture{r, stranded} {
		brokertest.Eventually(t, "a publish is stored", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			return second(client.js.Publish(ctx, "s.a", []byte(brokertest.Payload(i+1)))) == nil
		})
	}
	r.equal("the owner's client has moved", stranded.nc.ConnectedUrl() != owner.NATSURL(), true)
	r.eventually("consumed", consumed, 3)
}

func TestANodeThatIsStartingHoldsPublishes(t *testing.T) {
	brokertest.Slow(t, "starts a cluster")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 3)
	cluster[2].Kill()
	r := connect(t, cluster[0].NATSURL())
	brokertest.Eventually(t, "a stream is created", func() bool {
		return second(r.js.CreateStream(r.Context(), streamConfig{Name: "s"})) == nil
	})
	cluster[0].Kill()
	cluster[1].Kill()

	cluster[2].Launch() // it has never heard of the stream, and has nobody to ask
	early := dialRaw(t, cluster[2].NATSURL())
	early.send("SUB in 1", "PING", "PUB s in 0\r\n")
	early.linesUntil("PONG")
	cluster[0].Launch()
	cluster[1].Launch()
	answer := early.line()
	r.equal("an answer and not a status: "+answer, answer[:4], "MSG ")
}

func TestAMessageOverTheLimitOnAnswersIsForwarded(t *testing.T) {
	brokertest.Slow(t, "sends very large messages")
	t.Parallel()
	cluster := brokertest.StartCluster(t, 2, func(n *brokertest.Node) {
		n.Config.MemoryLimit, n.Config.MaxMessageSize = 512<<20, 24<<20
	})
	connect(t, cluster[0].NATSURL()).stream("s", streamConfig{})
	const size = 20 << 20
	for i, node := range cluster { // One of the two must forward.
		c := dialRaw(t, node.NATSURL())
		c.send("SUB in 1", fmt.Sprint("PUB s.a in ", size), strings.Repeat("x", size), "PING")
		answer := c.line()
		for !strings.HasPrefix(answer, "{") {
			answer = c.line()
		}
		c.equal("answer", answer, fmt.Sprintf(`{"stream":"s","seq":%d}`, i+1))
	}
}
