package workload

import (
	"context"
	"fmt"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// ReadRestored reads, from a node that was restored from a backup of the load's cluster, the topics that keep all
// their messages and those of transactions.
func (l *Load) ReadRestored(ctx context.Context, node cluster.Node) (found history.Restored, err error) {
	config := l.Config
	config.Nodes, config.Recorder = []cluster.Node{node}, history.NewRecorder()
	if config.Admins, err = cluster.Admins(ctx, config.Nodes); err != nil {
		return found, err
	}
	restored := New(ctx, config)
	defer restored.Close()
	if err := restored.connectPulsar(); err != nil {
		return found, err
	}
	for _, i := range l.incarnations {
		switch {
		case i.pipeline != nil:
			p, err := restored.readPipeline(ctx, i.topic)
			if err != nil {
				return found, fmt.Errorf("read the transactions of %s: %w", i.name, err)
			}
			found.Pipelines = append(found.Pipelines, p)
		case i.keep && i.lifetime == 0 && len(i.changes) == 0 && !i.poisoned():
			if err := restored.readBack(ctx, i.topic, 0); err != nil {
				return found, err
			}
			found.Topics = append(found.Topics, i.name)
		}
	}
	found.Deliveries = config.Recorder.History().Deliveries
	return found, nil
}

// readPipeline waits until no transaction is open, and returns a pipeline's outputs and the inputs that are left.
func (l *Load) readPipeline(ctx context.Context, t topic) (history.Pipeline, error) {
	p := history.Pipeline{Topic: t.name, Outputs: make([][]int, len(t.pipeline.outputs))}
	err := l.waitForTransactions(ctx)
	if err != nil {
		return p, err
	}
	for i, output := range t.pipeline.outputs {
		if p.Outputs[i], err = l.readNumbers(ctx, output.Topic(), "restored"); err != nil {
			return p, err
		}
	}
	p.Left, err = l.readNumbers(ctx, t.name, "pipeline")
	return p, err
}

// readNumbers returns what a subscription has yet to acknowledge. A new one starts at the first message.
func (l *Load) readNumbers(ctx context.Context, topic, subscription string) (numbers []int, err error) {
	producer, err := l.pulsar.patient.CreateProducer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	if err != nil {
		return nil, err
	}
	if _, err := producer.Send(ctx, numbered(lastNumber, nil)); err != nil {
		return nil, err
	}
	consumer, err := l.pulsar.patient.Subscribe(pulsar.ConsumerOptions{
		Topic: topic, SubscriptionName: subscription, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
	})
	if err != nil {
		return nil, err
	}
	for {
		m, err := consumer.Receive(ctx)
		if err != nil || numberOf(m) == lastNumber {
			return numbers, err
		}
		numbers = append(numbers, numberOf(m))
	}
}
