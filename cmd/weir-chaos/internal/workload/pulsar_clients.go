package workload

import (
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/backoff"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// pulsarClients differ in how soon they leave a broker that has stopped answering. The consumers of one subscription
// share a connection, so their deliveries and receipts have a single order, unless the nodes relay.
type pulsarClients struct{ eager, patient, consuming pulsar.Client }

// steadyBackoff keeps the client's own back-off, which doubles up to a minute, out of the waits measured.
type steadyBackoff struct{}

func (steadyBackoff) Next() time.Duration       { return 2 * retryPause }
func (steadyBackoff) IsMaxBackoffReached() bool { return false }
func (steadyBackoff) Reset()                    {}

func newBackoff() backoff.Policy { return steadyBackoff{} }

func (s *session) connectPulsar() error {
	if s.pulsar != nil {
		return nil
	}
	e, err := cluster.Endpoint(s.Nodes, endpoint.Pulsar)
	if err != nil {
		return err
	}
	c := &pulsarClients{}
	keepAlives := map[*pulsar.Client]time.Duration{
		&c.eager: time.Second, &c.consuming: time.Second, &c.patient: 5 * time.Second,
	}
	for client, keepAlive := range keepAlives {
		*client, err = e.Pulsar(s.ctx, pulsar.ClientOptions{
			KeepAliveInterval: keepAlive, ConnectionTimeout: time.Second, OperationTimeout: 5 * time.Second,
			Logger: pulsarlog.NewLoggerWithSlog(s.Log),
		})
		if err != nil {
			return err
		}
		s.onClose((*client).Close)
	}
	s.pulsar = c
	return nil
}

func idOf(id pulsar.MessageID, partition int) history.ID {
	return history.ID{Partition: partition, Ledger: id.LedgerID(), Entry: id.EntryID(), Index: max(0, id.BatchIdx())}
}
