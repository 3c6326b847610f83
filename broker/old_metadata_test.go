package broker_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
)

// Such a node would give new ledgers the ids of those that its store holds.
func TestMetadataOlderThanTheStoreStopsTheNode(t *testing.T) {
	n := brokertest.Start(t, func(n *brokertest.Node) { n.Config.MetadataDir = t.TempDir() })
	n.Kill()
	backup := filepath.Join(t.TempDir(), "metadata")
	succeeds(t, "copy the metadata", os.CopyFS(backup, os.DirFS(n.Config.MetadataDir)))
	n.Restart()
	client := brokertest.PulsarClient(t, n.PulsarURL())
	brokertest.Publish(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: durableTopic}), 0, 10)
	client.Close()
	n.Kill()
	n.Config.MetadataDir = backup
	n.Launch()
	if err := n.WaitReady(brokertest.Context(t)); err == nil || !strings.Contains(err.Error(), "older than the store") {
		t.Fatalf("the start ended with %v", err)
	}
}
