package main

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/backoff"
	"golang.org/x/sync/errgroup"
)

// newPartitionsEvery is how often a topicReader looks for partitions that were added.
const newPartitionsEvery = time.Minute

// topicReader reads all partitions of a topic without a subscription.
//
// A reader of the Go client that reconnects while it has messages waiting skips the first entry of them. So each
// partition has its own reader, which is replaced after a reconnect by one that starts behind the last message.
type topicReader struct {
	client pulsar.Client
	// start names the whole topic. If startTime isn't zero, it replaces the start id.
	start     pulsar.ReaderOptions
	startTime time.Time

	// isRead says of each partition whether it has a reader.
	isRead   []bool
	messages chan pulsar.Message
	// running ends with the first failure, or at stop.
	running context.Context
	stop    context.CancelCauseFunc
}

func newTopicReader(client pulsar.Client, start pulsar.ReaderOptions, startTime time.Time) (*topicReader, error) {
	r := &topicReader{client: client, start: start, startTime: startTime, messages: make(chan pulsar.Message, 64)}
	r.running, r.stop = context.WithCancelCause(context.Background())
	if err := r.addPartitions(); err != nil {
		r.stop(err)
		return nil, err
	}
	go func() {
		for r.pause(newPartitionsEvery) {
			_ = r.addPartitions() // The next round tries again.
		}
	}()
	return r, nil
}

func (r *topicReader) next(ctx context.Context) (pulsar.Message, error) {
	select {
	case message := <-r.messages:
		return message, nil
	case <-r.running.Done():
		return nil, context.Cause(r.running)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// pause reports whether the reader is still running after a time.
func (r *topicReader) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-r.running.Done():
		return false
	}
}

func (r *topicReader) addPartitions() error {
	names, err := r.client.TopicPartitions(r.start.Topic)
	if err != nil {
		return err
	}
	r.isRead = append(r.isRead, make([]bool, max(len(names)-len(r.isRead), 0))...)
	var opening errgroup.Group
	for i, name := range names {
		if !r.isRead[i] {
			opening.Go(func() error {
				err := r.addPartition(name)
				r.isRead[i] = err == nil
				return err
			})
		}
	}
	return opening.Wait()
}

func (r *topicReader) addPartition(name string) error {
	options := r.start
	options.Topic = name
	p, err := r.open(options)
	if err != nil {
		return err
	}
	if !r.startTime.IsZero() {
		if err := p.SeekByTime(r.startTime); err != nil {
			p.Close()
			return err
		}
	}
	go func() { r.stop(r.follow(p)) }()
	return nil
}

// partitionReader is a reader that tells whether it has lost its connection.
type partitionReader struct {
	pulsar.Reader
	reconnected atomic.Bool
}

func (r *topicReader) open(options pulsar.ReaderOptions) (p *partitionReader, err error) {
	p = new(partitionReader)
	options.BackoffPolicyFunc = func() backoff.Policy { // The client calls this as it starts to reconnect.
		p.reconnected.Store(true)
		return backoff.NewDefaultBackoff()
	}
	p.Reader, err = r.client.CreateReader(options)
	return p, err
}

// follow passes on a partition's messages, until that fails.
func (r *topicReader) follow(p *partitionReader) error {
	var last pulsar.MessageID
	for {
		message, err := p.Next(r.running)
		switch {
		case err != nil:
			return err
		case last != nil && p.reconnected.Load():
			if p, err = r.reopen(p, last); err != nil {
				return err
			}
			continue
		}
		last = message.ID()
		select {
		case r.messages <- message:
		case <-r.running.Done():
			return nil
		}
	}
}

// reopen replaces a reader. It keeps trying for as long as a failover may take.
func (r *topicReader) reopen(old *partitionReader, last pulsar.MessageID) (*partitionReader, error) {
	old.Close()
	options := pulsar.ReaderOptions{Topic: old.Topic(), StartMessageID: last, ReceiverQueueSize: receiveWindow}
	for deadline := time.Now().Add(ackTimeout); ; {
		p, err := r.open(options)
		if err == nil || time.Now().After(deadline) || !r.pause(ackRetry) {
			return p, err
		}
	}
}
