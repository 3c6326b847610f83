package broker_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker"
	"github.com/weir/weir/broker/internal/backup"
	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/hooks"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/txn"
	"github.com/weir/weir/metadata"
)

// This file has what the format 2 fixture holds once: the record of its node, and the traces of a restore.

// restoreSkip is how many sequences the restored topic skips.
const restoreSkip = 1 << 30

func metadataDirOf(n *brokertest.Node) string { return filepath.Join(n.Config.DataDir, "metadata") }

// advertiseTLS gives each phase other addresses, so that Raft's snapshot has some and its log replaces them.
func advertiseTLS(n *brokertest.Node, phase string) {
	c, host := &n.Config, "node"+phase+".example"
	c.AdvertisePulsarTLS, c.AdvertiseNATSTLS, c.AdvertiseHTTPTLS = host+":6651", host+":4223", host+":8443"
}

// checkNodeRecord reads what other nodes would tell their clients. It runs before the start, which records the node
// anew.
func checkNodeRecord(t *testing.T, n *brokertest.Node) {
	f := fixture{T: t}
	node := must(metadata.ReadReplica(metadataDirOf(n))).State.Node(n.Config.NodeID)
	const host = "node-crashed.example"
	f.equal("Pulsar's ports", node.PulsarPorts(), metadata.Ports{Plain: node.PulsarAddr, TLS: host + ":6651"})
	f.equal("NATS's ports", node.NATSPorts(), metadata.Ports{Plain: node.NATSAddr, TLS: host + ":4223"})
	f.equal("HTTP's ports", node.HTTPPorts(), metadata.Ports{Plain: node.HTTPAddr, TLS: host + ":8443"})
	f.equal("the zone", node.Zone, "west")
}

// restoreInto gives a node that has never run the backup of another, which has one message in the topic "restored".
func restoreInto(t *testing.T, n *brokertest.Node) {
	f, dir := connectFixture(t, brokertest.Start(t)), t.TempDir()
	f.propose(metadata.UpdatePolicies{Target: metadata.DefaultNamespace, Set: fixturePolicies})
	f.send(f.producer("restored"), pulsar.ProducerMessage{}, "before")
	must(broker.Backup(brokertest.Context(t), dir, broker.BackupOptions{Post: f.post}))

	// broker.Restore would make a journal of the usual size, whose 64 MiB each run would unpack.
	taken, data := must(backup.Open(brokertest.Context(t), dir)), n.Config.DataDir
	defer taken.Close()
	f.must(taken.Restore(brokertest.Context(t), backup.Target{
		Node: n.Config.NodeID, MetadataDir: metadataDirOf(n), Skip: restoreSkip,
		Store: hooks.Apply(n.Hooks.Store, store.Config{Dir: data, JournalDir: filepath.Join(data, "journal")}),
	}))
}

func (f fixture) post(ctx context.Context, path string, in any) (status int, body []byte, err error) {
	content := bytes.NewReader(must(json.Marshal(in)))
	request := must(http.NewRequestWithContext(ctx, http.MethodPost, f.node.HTTPURL()+path, content))
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err == nil && response.StatusCode >= 300 {
		err = fmt.Errorf("POST %s: %s %s", path, response.Status, body)
	}
	return response.StatusCode, body, err
}

// checkRestore checks that nothing is handed out that the original cluster may have used since its backup.
func checkRestore(f fixture) {
	const counterJump = 1 << 32
	id := must(f.producer("restored").Send(brokertest.Context(f), &pulsar.ProducerMessage{Payload: []byte("after")}))
	f.equal("the next message's sequence has jumped", id.EntryID() > restoreSkip, true)
	f.equal("messages", f.read("restored", false), "[before after]")

	name := inDefault + "new"
	f.send(f.producer(name), pulsar.ProducerMessage{}, "first")
	record := f.node.Group.State().Topic(name)
	f.equal("a new topic's incarnation has jumped", record.Incarnation > counterJump, true)
	f.equal("a new ledger's id has jumped", record.Messages.Ledgers[0].ID > counterJump, true)

	// No stock client shows its epoch.
	c, answer := dialPulsar(f.T, f.node.Config.PulsarAddr, nil), new(wire.CommandProducerSuccess)
	f.must(c.connect(new(wire.CommandConnect)))
	f.must(c.call(wire.TypeProducer, &wire.CommandProducer{
		Topic: new(inDefault + "exclusive"), ProducerId: new(uint64(1)), RequestId: new(uint64(1)),
		ProducerAccessMode: new(wire.ProducerAccessMode_Exclusive),
	}, answer))
	f.equal("an exclusive producer's epoch has jumped", answer.GetTopicEpoch() > counterJump, true)
}

// checkRestoreCount restarts the node. A coordinator aborts its open transactions at each load unless it has stored
// the same count of restores as the metadata.
func checkRestoreCount(f fixture) {
	f.equal("restores", f.node.Group.State().Restores(), 1)
	transaction := must(f.pulsar.NewTransaction(txn.MaxTimeout))
	f.send(f.producer("undecided"), pulsar.ProducerMessage{Transaction: transaction}, "open") // That stores it.
	id := transaction.GetTxnID()
	f.pulsar.Close()
	f.node.Restart()
	path := fmt.Sprint("/admin/v3/transactions/transactionMetadata/", id.MostSigBits, "/", id.LeastSigBits)
	contains(f.T, fetchPage(f.T, f.node, path), `"OPEN"`)
}
