package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const (
	processors = 3
	// maxTransactionRate bounds the inputs of a second, since each takes a transaction of its own.
	maxTransactionRate = 50
	transactionTimeout = 8 * time.Second
	// One transaction in abortEvery is aborted, and one in abandonEvery is left to time out.
	abortEvery, abandonEvery = 5, 200
	// lastNumber marks a message that is sent after all others, so that a reader knows where a topic ends.
	lastNumber = -1
)

func (d drawing) transactions() []topic {
	if d.Version1 {
		return nil
	}
	return []topic{{name: "transactions", pipeline: new(pipeline), deduplicated: true}}
}

// pipeline has the clients that move each message of a topic to two others, in a transaction.
type pipeline struct {
	client  pulsar.Client
	source  pulsar.Producer
	outputs []pulsar.Producer
	// readers end once they have the last message of their output.
	readers sync.WaitGroup

	mu sync.Mutex
	history.Pipeline
}

func (p *pipeline) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

func numbered(number int, tx pulsar.Transaction) *pulsar.ProducerMessage {
	return &pulsar.ProducerMessage{Payload: []byte(strconv.Itoa(number)), Transaction: tx}
}

func numberOf(m pulsar.Message) int {
	number, _ := strconv.Atoi(string(m.Payload()))
	return number
}

func (p *pipeline) subscribe(name string) (pulsar.Consumer, error) {
	return p.client.Subscribe(pulsar.ConsumerOptions{
		Topic: name, SubscriptionName: "pipeline", Type: pulsar.Shared, BackOffPolicyFunc: newBackoff,
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, NackRedeliveryDelay: retryPause,
		ReceiverQueueSize: 10,
	})
}

func (l *Load) startPipeline(t topic) error {
	p := t.pipeline
	p.Topic = t.name
	e, err := cluster.Endpoint(l.Nodes, endpoint.Pulsar)
	if err != nil {
		return err
	}
	p.client, err = e.Pulsar(l.ctx, pulsar.ClientOptions{
		KeepAliveInterval: time.Second, ConnectionTimeout: time.Second, OperationTimeout: 5 * time.Second,
		EnableTransaction: true, Logger: pulsarlog.NewLoggerWithSlog(l.Log),
	})
	if err != nil {
		return err
	}
	l.onClose(p.client.Close)
	options := pulsar.ProducerOptions{
		Topic: t.name, Name: t.name, SendTimeout: -1, DisableBatching: true, BackOffPolicyFunc: newBackoff,
		MaxPendingMessages: maxPending,
	}
	if p.source, err = p.client.CreateProducer(options); err != nil {
		return err
	}
	p.Outputs = make([][]int, 2)
	for i := range p.Outputs {
		options.Topic, options.SendTimeout = fmt.Sprint(t.name, "-out-", i), 3*time.Second
		if err := l.startOutput(p, i, options); err != nil {
			return err
		}
	}
	for range processors {
		consumer, err := p.subscribe(t.name)
		if err != nil {
			return err
		}
		l.producers.Go(func() {
			defer consumer.Close()
			for m, err := consumer.Receive(l.producing); err == nil; m, err = consumer.Receive(l.producing) {
				if !p.process(l.ctx, consumer, m) {
					pause(l.producing, retryPause)
					consumer.Nack(m)
				}
			}
		})
	}
	l.pace(min(t.rate, maxTransactionRate), func(number int) {
		answer := l.Recorder.Publish(history.Publish{
			Topic: t.name, Message: history.Message{Producer: t.name, Number: number},
		})
		m := numbered(number, nil)
		p.source.SendAsync(l.ctx, m, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) {
			if err != nil {
				answer(history.Unknown, nil, err)
				return
			}
			p.update(func() { p.Inputs = append(p.Inputs, number) })
			answer(history.Acknowledged, nil, nil)
		})
	})
	return nil
}

// startOutput opens the producer of an output topic, and reads that topic until its last message.
func (l *Load) startOutput(p *pipeline, index int, options pulsar.ProducerOptions) error {
	if err := l.create(topic{name: options.Topic, keep: true}, 0); err != nil {
		return err
	}
	consumer, err := p.subscribe(options.Topic)
	if err != nil {
		return err
	}
	p.readers.Go(func() {
		for {
			m, err := consumer.Receive(l.ctx)
			if err != nil || numberOf(m) == lastNumber {
				return
			}
			p.update(func() { p.Outputs[index] = append(p.Outputs[index], numberOf(m)) })
			_ = consumer.Ack(m) // If that fails, the message only comes again.
		}
	})
	producer, err := p.client.CreateProducer(options)
	p.outputs = append(p.outputs, producer)
	return err
}

// process makes one attempt, and reports whether it acknowledged the input in its transaction. If so, the broker
// delivers the input again by itself unless the transaction commits.
func (p *pipeline) process(ctx context.Context, consumer pulsar.Consumer, input pulsar.Message) (acked bool) {
	tx, err := p.client.NewTransaction(transactionTimeout)
	if err != nil {
		return false
	}
	var number int
	p.update(func() {
		id := fmt.Sprintf("%d:%d", tx.GetTxnID().MostSigBits, tx.GetTxnID().LeastSigBits)
		number = len(p.Attempts)
		p.Attempts = append(p.Attempts, history.Attempt{Input: numberOf(input), ID: id, Outcome: history.Refused})
	})
	for _, output := range p.outputs {
		if err == nil {
			_, err = output.Send(ctx, numbered(number, tx))
		}
	}
	if err == nil {
		err = consumer.AckWithTxn(input, tx)
	}
	switch {
	case err != nil, rand.IntN(abortEvery) == 0:
		_ = tx.Abort(ctx) // Otherwise it times out.
	case rand.IntN(abandonEvery) > 0:
		p.update(func() { p.Attempts[number].Outcome = history.Unknown })
		err := tx.Commit(ctx)
		if failure, ok := errors.AsType[*pulsar.Error](err); ok && failure.Result() == pulsar.TransactionNoFoundError {
			p.update(func() { p.Attempts[number].Outcome = history.Refused })
		} else if err == nil {
			p.update(func() { p.Attempts[number].Outcome = history.Acknowledged })
		}
	}
	return err == nil
}

// waitForTransactions returns once no transaction is open.
func (l *Load) waitForTransactions(ctx context.Context) error {
	ended := func(ctx context.Context, a cluster.Admin) error {
		var open map[string]any
		err := a.Do(ctx, http.MethodGet, "/admin/v3/transactions/slowTransactions/0", nil, &open)
		if err == nil && len(open) > 0 {
			return fmt.Errorf("%d transactions don't end", len(open))
		}
		return err
	}
	return retry(ctx, func() error { return l.askAnyNode(ended) })
}

// endPipeline waits until every transaction has ended, and records what the topics hold then.
func (l *Load) endPipeline(ctx context.Context, p *pipeline) error {
	err := l.waitForTransactions(ctx)
	if err != nil {
		return err
	}
	if !runUntil(ctx, func() { err = p.drain(ctx) }) {
		return errors.New("the topics of the transactions can't be read to their ends")
	}
	if err != nil {
		return err
	}
	p.update(func() {
		if !slices.ContainsFunc(p.Attempts, func(a history.Attempt) bool { return a.Outcome == history.Acknowledged }) {
			err = errors.New("no transaction was committed")
		}
		l.Recorder.Pipeline(p.Pipeline)
	})
	return err
}

// drain reads the outputs and what is left of the input, each up to a last message.
func (p *pipeline) drain(ctx context.Context) error {
	for _, producer := range append([]pulsar.Producer{p.source}, p.outputs...) {
		err := retry(ctx, func() error {
			_, err := producer.Send(ctx, numbered(lastNumber, nil))
			return err
		})
		if err != nil {
			return err
		}
	}
	p.readers.Wait()
	consumer, err := p.subscribe(p.Topic)
	if err != nil {
		return err
	}
	defer consumer.Close()
	for {
		m, err := consumer.Receive(ctx)
		if err != nil || numberOf(m) == lastNumber {
			return err
		}
		p.update(func() { p.Left = append(p.Left, numberOf(m)) })
	}
}
