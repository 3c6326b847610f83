package pulsar_test

import (
	"fmt"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

func TestOneReachableAddressIsEnoughWithRelay(t *testing.T) {
	t.Parallel()
	nowhere := brokertest.FreeAddr(t)
	cluster := brokertest.StartCluster(t, 3, func(n *brokertest.Node) {
		n.Config.Relay, n.Config.AdvertisePulsar = true, nowhere
	})
	client := brokertest.PulsarClient(t, "pulsar://"+cluster[0].Config.PulsarAddr)
	loaded := func(node int) int { return len(cluster[node].Topics.Loaded()) }
	for i := 0; loaded(0) == 0 || loaded(1)+loaded(2) == 0; i++ {
		if i == 100 {
			t.Fatal("one node owns every topic")
		}
		name := fmt.Sprint("t", i)
		brokertest.Publish(t, brokertest.Producer(t, client, pulsar.ProducerOptions{Topic: name}), 0, 100)
		consumer := brokertest.Consumer(t, client, pulsar.ConsumerOptions{Topic: name, SubscriptionName: "s"})
		brokertest.Expect(t, consumer, 0, 100)
	}

	r := dial(t, cluster[0])
	r.send(wire.TypeConnect,
		&wire.CommandConnect{ClientVersion: new("raw"), ProxyToBrokerUrl: &cluster[0].Config.HTTPAddr})
	r.expectFailure(wire.ServerError_ServiceNotReady, "is not a member")
	r.expectEnd()
}

// A node that has just started knows no members until it has a leader.
func TestARelayThatIsBehindLetsTheClientTryAgain(t *testing.T) {
	t.Parallel()
	cluster := brokertest.NewCluster(t, 2, func(n *brokertest.Node) { n.Config.Relay = true })
	cluster[0].Launch()
	r := dial(t, cluster[0])
	r.send(wire.TypeConnect,
		&wire.CommandConnect{ClientVersion: new("raw"), ProxyToBrokerUrl: &cluster[1].Config.PulsarAddr})
	r.expectFailure(wire.ServerError_ServiceNotReady, "is not a member")
}

func TestLookupIsHeldUntilThereIsAnOwner(t *testing.T) {
	t.Parallel()
	cluster := brokertest.NewCluster(t, 2)
	cluster[0].Launch()
	r := connect(t, cluster[0])
	r.send(wire.TypeLookup, &wire.CommandLookupTopic{Topic: new("t"), RequestId: request})
	r.sync()
	cluster[1].Launch()
	var answer wire.CommandLookupTopicResponse
	r.expect(wire.TypeLookupResponse, &answer)
	url := answer.GetBrokerServiceUrl()
	if url != cluster[0].PulsarURL() && url != cluster[1].PulsarURL() || answer.GetProxyThroughServiceUrl() {
		t.Fatalf("got %v", &answer)
	}
}
