package raftnet

import (
	"bytes"
	"errors"
	"fmt"
	"io"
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
	if m.requests() != 1 {
		return nil, fmt.Errorf("a Raft message must hold one request, and this one holds %d", m.requests())
	}
	switch {
	case m.Append != nil && isHeartbeat(m.Append) && r.State() == raft.Follower && r.CurrentTerm() == m.Append.Term:
		// A heartbeat that changes nothing need not wait behind a write.
		responses := make(chan raft.RPCResponse, 1)
		t.heartbeat(raft.RPC{Command: m.Append, RespChan: responses})
		return t.waitForResponse(responses)
	case m.Append != nil:
		if err := checkEntries(m.Append.Entries); err != nil {
			return nil, err
		}
		return t.deliver(t.afterSnapshot(*m.Append), nil)
	case m.Vote != nil:
		return t.deliver(m.Vote, nil)
	case m.PreVote != nil:
		return t.deliver(m.PreVote, nil)
	case m.TimeoutNow != nil:
		return t.deliver(m.TimeoutNow, nil)
	default:
		return t.receiveChunk(m.Chunk)
	}
}

// checkEntries refuses an entry of a type that Raft would store and then panic over.
func checkEntries(entries []*raft.Log) error {
	for _, entry := range entries {
		if entry == nil {
			return errors.New("an append holds an empty entry")
		}
		if entry.Type > raft.LogConfiguration {
			return fmt.Errorf("entry %d has the unknown type %d", entry.Index, entry.Type)
		}
	}
	return nil
}

// afterSnapshot removes from an append the entries that this node's snapshot covers. Raft would look for them in
// its log, not find them, and refuse the append for ever. Removing them is safe because they are committed, so they
// match the entries of any leader whose term Raft accepts.
func (t *Transport) afterSnapshot(request raft.AppendEntriesRequest) *raft.AppendEntriesRequest {
	// Without this limit Raft would commit up to the end of its own log, where entries after this append may be
	// stale.
	last := request.PrevLogEntry + uint64(len(request.Entries))
	request.LeaderCommitIndex = min(request.LeaderCommitIndex, last)

	snapshot := t.config.Log.SnapshotIndex()
	if request.PrevLogEntry <= snapshot {
		request.Entries = request.Entries[min(last, snapshot)-request.PrevLogEntry:]
		request.PrevLogEntry, request.PrevLogTerm = 0, 0 // Raft checks nothing before the first entry
	}
	if request.LeaderCommitIndex <= snapshot {
		request.LeaderCommitIndex = 0
	}
	return &request
}

func (t *Transport) receiveChunk(c *Chunk) (any, error) {
	request := c.Request
	if request == nil || !t.config.Log.Holds(request.LastLogIndex, request.LastLogTerm) {
		data, err := t.assemble(c)
		if err != nil || request == nil {
			return nil, err
		}
		return t.deliver(request, bytes.NewReader(data))
	}
	// This node is already past the snapshot, so installing it would roll back the state and the list of members.
	// Raft gets a heartbeat instead, which makes it check the sender's term.
	_, _ = t.assemble(c) // frees the transfer, if it is this one
	heartbeat := &raft.AppendEntriesRequest{RPCHeader: request.RPCHeader, Term: request.Term}
	response, err := t.deliver(heartbeat, nil)
	if answer, ok := response.(*raft.AppendEntriesResponse); ok && err == nil {
		return &raft.InstallSnapshotResponse{Term: answer.Term, Success: answer.Success}, nil
	}
	return nil, err
}

// deliver passes a request to Raft's main loop. Only a snapshot has data.
func (t *Transport) deliver(request any, data io.Reader) (any, error) {
	if err := t.config.Log.Stalled(); err != nil {
		return nil, err
	}
	responses := make(chan raft.RPCResponse, 1)
	select {
	case t.rpcs <- raft.RPC{Command: request, Reader: data, RespChan: responses}:
		return t.waitForResponse(responses)
	case <-time.After(slowTimeout):
		return nil, errors.New("the node's Raft is not taking messages")
	case <-t.ctx.Done():
		return nil, raft.ErrRaftShutdown
	}
}

func (t *Transport) waitForResponse(responses <-chan raft.RPCResponse) (any, error) {
	select {
	case r := <-responses:
		if t.ctx.Err() == nil { // otherwise the response may depend on a write that failed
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
	if c.Offset == 0 && c.Transfer != t.incoming.Transfer {
		t.incoming = Chunk{Transfer: c.Transfer}
	}
	if c.Transfer == t.incoming.Transfer && c.Request == nil && c.Offset < len(t.incoming.Data) {
		return nil, nil // the answer to this chunk was lost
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
