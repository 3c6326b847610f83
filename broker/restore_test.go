package broker_test

import (
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/metadata"
)

const restoredTopic = "persistent://public/default/restored"

// backups is a cluster whose nodes are copied one after another.
type backups struct {
	t *testing.T
	brokertest.Cluster
	copies map[*brokertest.Node]string
}

func startBackups(t *testing.T, size int, replication metadata.Replication, options ...brokertest.Option) *backups {
	options = append(options, func(n *brokertest.Node) {
		n.Config.Replication = replication
		n.Hooks.Ledger = func(c *ledger.Config) { c.SweepEvery = 50 * time.Millisecond }
		// Small files leave less to copy.
		n.Hooks.Store = func(c *store.Config) { c.JournalFileBytes, c.WriteCacheBytes = 512<<10, 256<<10 }
	})
	return &backups{t, brokertest.StartCluster(t, size, options...), map[*brokertest.Node]string{}}
}

func (b *backups) health(n *brokertest.Node) string {
	return strings.TrimSpace(fetchPage(b.t, n, "/weir/v1/cluster/health"))
}

func (b *backups) waitForHealth() {
	b.t.Helper()
	for _, n := range b.Cluster {
		brokertest.Eventually(b.t, "the cluster is healthy", func() bool { return b.health(n) == "ok" })
	}
}

func (b *backups) post(path string) string {
	b.t.Helper()
	response, err := http.Post(b.Cluster[0].HTTPURL()+path, "", nil)
	succeeds(b.t, "post", err)
	defer response.Body.Close()
	body := string(must(io.ReadAll(response.Body)))
	if response.StatusCode >= 300 {
		b.t.Fatalf("POST %s: %s %s", path, response.Status, body)
	}
	return body
}

// publish sends each message in an entry of its own, and leaves the ledger open.
func (b *backups) publish(from, to int) {
	client := brokertest.PulsarClient(b.t, b.PulsarURL())
	defer client.Close()
	producer := brokertest.Producer(b.t, client, pulsar.ProducerOptions{Topic: restoredTopic, DisableBatching: true})
	brokertest.Publish(b.t, producer, from, to)
}

// seal ends the topic's open ledgers by moving it, and waits until every node knows.
func (b *backups) seal() {
	for _, n := range b.Cluster {
		n.Own(restoredTopic)
	}
	b.sync()
}

func (b *backups) sync() {
	for _, n := range b.Cluster {
		succeeds(b.t, "sync", n.Group.Sync(brokertest.Context(b.t)))
	}
}

func (b *backups) copyNode(n *brokertest.Node) {
	b.sync()
	n.Kill()
	b.copies[n] = b.t.TempDir()
	succeeds(b.t, "copy", os.CopyFS(b.copies[n], os.DirFS(n.Config.DataDir)))
	n.Restart()
	b.waitForHealth()
}

func (b *backups) restore(first *brokertest.Node) {
	for _, n := range b.Cluster {
		n.Wipe()
	}
	for _, n := range b.Cluster {
		succeeds(b.t, "copy back", os.CopyFS(n.Config.DataDir, os.DirFS(b.copies[n])))
		part := broker.OtherSurvivor
		if n == first {
			part = broker.FirstSurvivor
		}
		must(broker.Recover(brokertest.Context(b.t), n.Config, part, func(*broker.Inspection) error { return nil }))
	}
	b.Start()
}

// readAll publishes a last message, and returns the payloads of all before it.
func (b *backups) readAll() (payloads []string) {
	const last = 1000
	b.publish(last, last+1)
	client := brokertest.PulsarClient(b.t, b.PulsarURL())
	consumer := brokertest.Consumer(b.t, client,
		pulsar.ConsumerOptions{Topic: restoredTopic, SubscriptionName: "audit"})
	for ctx := brokertest.Context(b.t); ; {
		message, err := consumer.Receive(ctx)
		if err != nil {
			b.t.Fatalf("the consumer stalls after %d messages: %v", len(payloads), err)
		}
		if string(message.Payload()) == brokertest.Payload(last) {
			return payloads
		}
		payloads = append(payloads, string(message.Payload()))
	}
}

func payloadsUpTo(end int) (payloads []string) {
	for i := range end {
		payloads = append(payloads, brokertest.Payload(i))
	}
	return payloads
}

// The last 30 messages come after two of the copies were made, so a third of them are in none.
func TestRestoreNamesWhatNoCopyHolds(t *testing.T) {
	brokertest.Slow(t, "it copies and restores three nodes")
	t.Parallel()
	for name, test := range map[string]struct {
		sealed  bool
		options []brokertest.Option
	}{
		"a sealed ledger at version 1": {true, []brokertest.Option{brokertest.AtVersion1}},
		"an open ledger":               {false, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := startBackups(t, 3, metadata.Replication{Ensemble: 3, WriteQuorum: 2, AckQuorum: 2}, test.options...)
			for i, n := range b.Cluster {
				b.publish(30*i, 30*i+30)
				if i < 2 || test.sealed {
					b.seal()
				}
				b.copyNode(n)
			}
			b.restore(b.Cluster[2])
			for _, n := range b.Cluster {
				brokertest.Eventually(t, "health names the topic and the command", func() bool {
					health := b.health(n)
					return strings.Contains(health, "weir topic accept-loss "+restoredTopic) &&
						strings.Contains(health, "entries have no copy")
				})
			}
			b.post("/weir/v1/topics/persistent/public/default/restored/accept-loss")
			if got := b.readAll(); len(got) != 80 || !slices.Equal(got[:60], payloadsUpTo(60)) {
				t.Fatalf("read %d messages, want the first 60 and 20 more: %q", len(got), got)
			}
			b.waitForHealth()
		})
	}
}

// Two old copies deny the entries that the third holds, which would end the log in a takeover.
func TestRestoreKeepsAllThatOneCopyHoldsOfAnOpenLedger(t *testing.T) {
	brokertest.Slow(t, "it copies and restores three nodes")
	t.Parallel()
	b := startBackups(t, 3, metadata.Replication{Ensemble: 3, WriteQuorum: 3, AckQuorum: 2})
	b.publish(0, 10)
	b.seal()
	b.copyNode(b.Cluster[0])
	b.copyNode(b.Cluster[1])
	b.publish(10, 30)
	newest := b.Cluster[2]
	b.sync()
	brokertest.Eventually(t, "the third store has the open ledger", func() bool {
		return heldEntries(newest, b.lastLedger()) == 20
	})
	b.copyNode(newest)
	b.restore(newest)
	if got := b.readAll(); !slices.Equal(got, payloadsUpTo(30)) {
		t.Fatalf("read %q", got)
	}
	b.waitForHealth()
}

func (b *backups) lastLedger() uint64 {
	ledgers := b.Cluster[0].Group.State().Topic(restoredTopic).Messages.Ledgers
	return ledgers[len(ledgers)-1].ID
}

func heldEntries(n *brokertest.Node, id uint64) (count int64) {
	answer := make(chan store.Response, 1)
	list := store.Request{Op: store.OpList, Store: n.Store.Identity(), Ledger: id}
	n.Store.Do(list, func(r store.Response) { answer <- r })
	for _, r := range (<-answer).Held {
		count += r.To - r.From
	}
	return count
}

func TestRestoreRefillsANewerCopyThatHasDeletedALedger(t *testing.T) {
	brokertest.Slow(t, "it copies and restores three nodes")
	t.Parallel()
	b := startBackups(t, 3, metadata.Replication{Ensemble: 3, WriteQuorum: 3, AckQuorum: 3})
	b.publish(0, 30)
	b.seal()
	oldest, id := b.Cluster[0], b.lastLedger()
	b.copyNode(oldest)
	succeeds(t, "delete the topic", oldest.Catalog.Delete(brokertest.Context(t), restoredTopic))
	for _, n := range b.Cluster[1:] {
		brokertest.Eventually(t, "the ledger is deleted", func() bool { return heldEntries(n, id) == 0 })
		b.copyNode(n)
	}
	b.restore(oldest)
	for _, n := range b.Cluster {
		brokertest.Eventually(t, "every store has the ledger again", func() bool { return heldEntries(n, id) == 30 })
	}
	b.waitForHealth()
	if got := b.readAll(); !slices.Equal(got, payloadsUpTo(30)) {
		t.Fatalf("read %q", got)
	}
}

// A copy knows nothing of a later subscription, so trimming must wait for an operator.
func TestRecoveryHoldsEachTopic(t *testing.T) {
	brokertest.Slow(t, "it restarts nodes many times")
	t.Parallel()
	for name, test := range map[string]struct{ subscribed, closed bool }{
		"no state ledger": {false, true}, "a sealed state ledger": {true, true}, "an open state ledger": {true, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := startBackups(t, 1, metadata.Replication{}, brokertest.AtVersion1)
			n := b.Cluster[0]
			b.publish(0, 10)
			client := brokertest.PulsarClient(t, n.PulsarURL())
			if test.subscribed {
				options := pulsar.ConsumerOptions{Topic: restoredTopic, SubscriptionName: "early"}
				brokertest.Consumer(t, client, options).Close()
			}
			client.Close()
			if test.closed {
				succeeds(t, "close", n.Close())
			}
			n.Kill()
			losses := recoverAlone(t, n)
			if len(losses) != 1 || !losses[0].Held || losses[0].Messages != 0 || losses[0].Subscriptions {
				t.Fatalf("the report is %+v", losses)
			}
			b.Start()
			if record := n.Group.State().Topic(restoredTopic); !record.Held() {
				t.Fatalf("the topic isn't held: %+v", record.State)
			}
			if got := b.readAll(); !slices.Equal(got, payloadsUpTo(10)) {
				t.Fatalf("read %q", got)
			}
			ctx := brokertest.Context(t)
			must(must(n.Topics.Open(ctx, restoredTopic, false)).ReleaseHold(ctx))
			n.Restart()
			if n.Group.State().Topic(restoredTopic).Held() {
				t.Fatal("the topic is still held after its release")
			}
			b.waitForHealth()
		})
	}
}
