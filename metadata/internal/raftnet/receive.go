package raftnet

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/raft"
)

// Receive hands a message to Raft and returns the response.
func (t *Transport) Receive(m *Message) (any, error) {
	r := t.Raft()
	if m.To != t.config.Self {
		return nil, fmt.Errorf("this node is %s, not %s", t.config.Self, m.To)
	}
	if r == nil {
		return nil, errors.New("the node has not joined the cluster yet")
	}
	responses := make(chan raft.RPCResponse, 1)
	rpc := raft.RPC{RespChan: responses}
	switch {
	case m.Append != nil:
		rpc.Command = m.Append
		// A heartbeat that changes nothing need not wait behind a write.
		if isHeartbeat(m.Append) && r.State() == raft.Follower && r.CurrentTerm() == m.Append.Term {
			t.heartbeat(rpc)
			return t.await(responses)
		}
	case m.Vote != nil:
		rpc.Command = m.Vote
	case m.PreVote != nil:
		rpc.Command = m.PreVote
	case m.TimeoutNow != nil:
		rpc.Command = m.TimeoutNow
	case m.Chunk != nil:
		data, err := t.assemble(m.Chunk)
		request := m.Chunk.Request
		if err != nil || request == nil {
			return nil, err
		}
		// A repeated snapshot must not take the state back.
		if request.Term == r.CurrentTerm() && request.LastLogIndex <= t.config.Applied() {
			return &raft.InstallSnapshotResponse{Term: request.Term, Success: true}, nil
		}
		rpc.Command, rpc.Reader = request, bytes.NewReader(data)
	default:
		return nil, errors.New("unknown Raft message")
	}
	if err := t.config.Stalled(); err != nil {
		return nil, err
	}
	select {
	case t.rpcs <- rpc:
		return t.await(responses)
	case <-time.After(slowTimeout):
		return nil, errors.New("the node's Raft is not taking messages")
	case <-t.ctx.Done():
		return nil, raft.ErrRaftShutdown
	}
}

func (t *Transport) await(responses <-chan raft.RPCResponse) (any, error) {
	select {
	case r := <-responses:
		if t.ctx.Err() == nil { // else the response may rest on a write that failed
			return r.Response, r.Error
		}
	case <-t.ctx.Done():
	}
	return nil, raft.ErrRaftShutdown
}

// assemble returns the whole snapshot with its last chunk. A new transfer ends an older one.
func (t *Transport) assemble(c *Chunk) ([]byte, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.Offset == 0 {
		t.incoming = Chunk{Transfer: c.Transfer}
	}
	if c.Transfer != t.incoming.Transfer || c.Offset != len(t.incoming.Data) {
		return nil, errors.New("the snapshot's transfer was interrupted")
	}
	data := append(t.incoming.Data, c.Data...)
	t.incoming.Data = data
	if c.Request != nil {
		t.incoming = Chunk{}
	}
	return data, nil
}
