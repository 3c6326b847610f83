package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/cmd/internal/bench"
	"github.com/weir/weir/cmd/internal/endpoint"
)

const (
	// passedBytes is enough for a client to connect and subscribe, and too little for a batch.
	passedBytes = 8 << 10
	// stalledPermits asks for far more than a socket's buffers hold, so that it is the socket that stalls.
	stalledPermits = 50_000
)

// stalledSubscribers publishes a backlog of 800 MB. Then 200 subscribers stop reading their sockets, while one more
// reads the whole backlog.
func stalledSubscribers(ctx context.Context, bed testbed) ([]figure, error) {
	if err := bed.cluster.Start(ctx); err != nil {
		return nil, err
	}
	load, err := bed.connect(ctx, bench.Defaults(bed.scaled(800_000), 1000))
	if err != nil {
		return nil, err
	}
	defer load.Close()
	if _, err := load.Publish(ctx); err != nil {
		return nil, err
	}

	proxy, err := startStallingProxy(bed.cluster[0].PulsarAddr)
	if err != nil {
		return nil, err
	}
	var clients []pulsar.Client
	defer func() {
		proxy.close() // first, or each client would wait for an answer that can't come
		var closing sync.WaitGroup
		for _, client := range clients {
			closing.Go(client.Close)
		}
		closing.Wait()
	}()
	address, err := endpoint.Parse(proxy.listener.Addr().String(), endpoint.Pulsar)
	if err != nil {
		return nil, err
	}
	for i := range bed.scaled(200) {
		options := pulsar.ClientOptions{KeepAliveInterval: time.Hour, OperationTimeout: 10 * time.Second}
		client, err := address.Pulsar(ctx, options)
		if err != nil {
			return nil, err
		}
		clients = append(clients, client)
		if _, err := client.Subscribe(pulsar.ConsumerOptions{
			Topic: load.Topic(0), SubscriptionName: fmt.Sprint("stalled-", i),
			SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, ReceiverQueueSize: stalledPermits,
		}); err != nil {
			return nil, fmt.Errorf("stalled subscriber %d: %w", i, err)
		}
	}

	result, err := load.Consume(ctx)
	if err != nil {
		return nil, err
	}
	usage, err := bed.cluster.Usage()
	return []figure{
		{peakResident, mebibytes(usage.PeakResident)},
		{"reader's messages/s", result.Rate},
		{"sockets stalled", float64(proxy.stalled.Load())},
	}, err
}

// stallingProxy stops reading from the server once it has passed on the first bytes of a connection.
type stallingProxy struct {
	listener net.Listener
	close    context.CancelFunc
	stalled  atomic.Int64
}

func startStallingProxy(server string) (*stallingProxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	p := &stallingProxy{listener: listener, close: cancel}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go p.serve(ctx, client, server)
		}
	}()
	return p, nil
}

func (p *stallingProxy) serve(ctx context.Context, client net.Conn, server string) {
	defer client.Close()
	defer context.AfterFunc(ctx, func() { _ = client.Close() })()
	upstream, err := net.Dial("tcp", server)
	if err != nil {
		return
	}
	defer upstream.Close()
	go func() {
		// Hiding the types rules out splice, which would hold two pipes for each connection.
		if _, err := io.CopyN(struct{ io.Writer }{client}, upstream, passedBytes); err == nil {
			p.stalled.Add(1)
		}
	}()
	_, _ = io.Copy(struct{ io.Writer }{upstream}, struct{ io.Reader }{client})
}
