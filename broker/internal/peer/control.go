package peer

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/weir/weir/broker/internal/strictjson"
)

const (
	// maxRunning bounds the blocking handlers of one method that run at once.
	maxRunning = 1024
	// defaultTimeout bounds a blocking call whose context has no deadline.
	defaultTimeout = time.Minute
)

// Ask makes a call with JSON both ways and waits for the answer. A nil response
// discards it. An error from the handler comes back as a *RemoteError.
func (t *Transport) Ask(ctx context.Context, node string, method Method, request, response any) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	if body, err = t.callAndWait(ctx, node, method, body); err != nil || response == nil {
		return err
	}
	if err := strictjson.Unmarshal(body, response); err != nil {
		return fmt.Errorf("malformed answer to %s from node %s: %w", method, node, err)
	}
	return nil
}

// Answer serves the calls that Ask makes. Each runs on a goroutine of its own,
// so it may block and has no order. Its context ends when the transport closes.
func Answer[Request, Response any](
	t *Transport, method Method, handler func(ctx context.Context, from string, request Request) (Response, error),
) {
	t.handleBlocking(method, func(from string, body []byte) ([]byte, error) {
		var request Request
		if err := strictjson.Unmarshal(body, &request); err != nil {
			return nil, fmt.Errorf("malformed %s request: %w", method, err)
		}
		response, err := handler(t.ctx, from, request)
		if err != nil {
			return nil, err
		}
		return json.Marshal(response)
	})
}

func (t *Transport) callAndWait(ctx context.Context, node string, method Method, request []byte) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	timeout := defaultTimeout
	if deadline, ok := ctx.Deadline(); ok {
		timeout = time.Until(deadline) + timeoutGrain // the context reports first
	}
	var (
		response []byte
		done     = make(chan error, 1)
	)
	t.Call(node, method, [][]byte{request}, timeout, func(body []byte, err error) {
		response = body
		done <- err
	})
	select {
	case err := <-done:
		return response, err
	case <-ctx.Done():
		return nil, fmt.Errorf("no answer from node %s: %w", node, ctx.Err())
	}
}

func (t *Transport) handleBlocking(method Method, handler func(from string, request []byte) ([]byte, error)) {
	running := make(chan struct{}, maxRunning)
	t.Handle(method, func(from string, request []byte, reply func([][]byte, error)) {
		select {
		case running <- struct{}{}:
			t.workers.Go(func() {
				defer func() { <-running }()
				response, err := handler(from, request)
				reply([][]byte{response}, err)
			})
		default:
			reply(nil, fmt.Errorf("node %s: %w", t.config.Node, ErrBusy))
		}
	})
}
