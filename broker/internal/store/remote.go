package store

import (
	"context"
	"time"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/peer"
)

const (
	// remoteTimeout ends a call that gets no answer.
	remoteTimeout = 15 * time.Second
	// callCharge is the memory of a call apart from its entries.
	callCharge = 512
)

// Serve answers other nodes' requests. Adds, and reads, each hold at most half of WriteCacheBytes
// while they wait; beyond that the links aren't read, which holds the senders back.
func Serve(t *peer.Transport, s *Store) {
	for _, method := range []peer.Method{peer.StoreWrite, peer.StoreRead} {
		waiting := budget.NewShare(s.cfg.WriteCacheBytes / 2)
		t.Handle(method, func(_ string, body []byte, reply func([][]byte, error)) {
			r, err := decodeRequest(body)
			charge := callCharge + int64(len(body))
			if r.Op == OpRead || r.Op == OpList {
				charge += within(r.MaxBytes, MaxReadBytes)
			}
			if err == nil {
				err = waiting.Acquire(context.Background(), charge) // The store answers all it has, even as it closes.
			}
			if err != nil {
				reply(nil, err)
				return
			}
			// Repair copies old entries, and only state logs and takeovers use the reserve.
			if r.Op == OpAdd && !r.Repair && !r.Reserve && s.cfg.OnRemoteAdd != nil {
				s.cfg.OnRemoteAdd(r.Ledger, r.Entry)
			}
			s.Do(r, func(response Response) {
				reply(encodeResponse(response), nil)
				waiting.Release(charge)
			})
		})
	}
}

// Remote calls the stores of other nodes.
type Remote struct{ transport *peer.Transport }

// NewRemote returns a Remote that calls over t.
func NewRemote(t *peer.Transport) *Remote { return &Remote{transport: t} }

// Do is Store.Do on a node's store. A timeout, a lost link or a full queue is Failed, and may
// overtake the answers to earlier adds.
func (r *Remote) Do(node string, request Request, done func(Response)) {
	method := peer.StoreWrite
	if request.Op == OpRead || request.Op == OpList {
		method = peer.StoreRead
	}
	r.transport.Call(node, method, encodeRequest(request), remoteTimeout, func(body []byte, err error) {
		var response Response
		if err == nil {
			response, err = decodeResponse(body)
		}
		if err != nil {
			response = Response{Status: Failed, Err: err}
		}
		done(response)
	})
}
