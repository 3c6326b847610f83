// Package raftnet carries Raft's messages over calls between named nodes.
//
// It differs from Raft's stock transport in what it promises:
//   - A message names the Raft id it is for, so a wiped node never answers under its former id.
//   - A failed append is repeated here until it arrives. Raft sees no failure, so it builds up
//     no back-off, and a follower that returns catches up at once.
//   - Any request may arrive twice. A follower accepts what its snapshot covers, which Raft alone
//     would refuse for ever.
//   - Followers hear of a commit when it happens, not with Raft's next periodic message.
//   - A leader tolerates slow answers for a second longer than Raft's lease allows.
//   - A leader whose disk is slow can ask a quicker follower to take over. One whose disk has
//     stalled falls silent, so that another does.
//   - Nothing leaves the node once the context has ended.
package raftnet

import (
	"cmp"
	"context"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
)

const (
	quickTimeout = time.Second // for requests that write nothing
	slowTimeout  = 10 * time.Second
	retryPause   = 50 * time.Millisecond
	chunkBytes   = 1 << 20 // of a snapshot, and of entries beyond the first
	// chunkAttempts is how often a chunk is sent before its snapshot starts over.
	chunkAttempts = 4
)

// Message is one request. Exactly one of its pointers is set.
type Message struct {
	To         raft.ServerID
	Append     *raft.AppendEntriesRequest  `json:",omitempty"`
	Vote       *raft.RequestVoteRequest    `json:",omitempty"`
	PreVote    *raft.RequestPreVoteRequest `json:",omitempty"`
	TimeoutNow *raft.TimeoutNowRequest     `json:",omitempty"`
	Chunk      *Chunk                      `json:",omitempty"`
}

func (m *Message) requests() (n int) {
	for _, set := range []bool{m.Append != nil, m.Vote != nil, m.PreVote != nil, m.TimeoutNow != nil, m.Chunk != nil} {
		if set {
			n++
		}
	}
	return n
}

// Chunk is a piece of a snapshot. The last piece has the request.
type Chunk struct {
	Transfer uint64
	Offset   int
	Data     []byte
	Request  *raft.InstallSnapshotRequest `json:",omitempty"`
}

// Config ties a Transport to its node.
type Config struct {
	Self raft.ServerID
	// Send delivers a message to Receive on another node, and decodes what that returns.
	Send func(ctx context.Context, m *Message, response any) error
	// Applied returns the index of the last entry that this node has applied.
	Applied func() uint64
	Log     Log
}

// Log is this node's Raft log and snapshot.
type Log interface {
	// Stalled returns why the log cannot be written, or nil.
	Stalled() error
	// SnapshotIndex returns the index of the last entry that the snapshot covers, or 0.
	SnapshotIndex() uint64
	// Holds reports whether a committed entry is in the log or the snapshot.
	Holds(index, term uint64) bool
}

// Transport is a raft.Transport. A server's address is its id.
type Transport struct {
	config    Config
	ctx       context.Context
	raft      atomic.Pointer[raft.Raft]
	rpcs      chan raft.RPC
	heartbeat func(raft.RPC)

	mu        sync.Mutex
	followers map[raft.ServerID]*follower
	incoming  Chunk // the snapshot received so far
}

var _ raft.WithPreVote = (*Transport)(nil)

// New returns a transport that works from Attach until ctx ends.
func New(ctx context.Context, config Config) *Transport {
	return &Transport{config: config, ctx: ctx, rpcs: make(chan raft.RPC), followers: map[raft.ServerID]*follower{}}
}

// Attach names the Raft that was made with this transport.
func (t *Transport) Attach(r *raft.Raft) { t.raft.Store(r) }

// Raft returns what was attached, or nil.
func (t *Transport) Raft() *raft.Raft { return t.raft.Load() }

func (t *Transport) Consumer() <-chan raft.RPC              { return t.rpcs }
func (t *Transport) LocalAddr() raft.ServerAddress          { return raft.ServerAddress(t.config.Self) }
func (t *Transport) SetHeartbeatHandler(fn func(raft.RPC))  { t.heartbeat = fn }
func (t *Transport) DecodePeer(b []byte) raft.ServerAddress { return raft.ServerAddress(b) }

func (t *Transport) EncodePeer(_ raft.ServerID, address raft.ServerAddress) []byte {
	return []byte(address)
}

// AppendEntriesPipeline declines: proposals are batched before they reach Raft.
func (t *Transport) AppendEntriesPipeline(raft.ServerID, raft.ServerAddress) (raft.AppendPipeline, error) {
	return nil, raft.ErrPipelineReplicationNotSupported
}

func (t *Transport) RequestVote(id raft.ServerID, _ raft.ServerAddress,
	request *raft.RequestVoteRequest, response *raft.RequestVoteResponse,
) error {
	return t.send(slowTimeout, &Message{To: id, Vote: request}, response)
}

func (t *Transport) RequestPreVote(id raft.ServerID, _ raft.ServerAddress,
	request *raft.RequestPreVoteRequest, response *raft.RequestPreVoteResponse,
) error {
	return t.send(quickTimeout, &Message{To: id, PreVote: request}, response)
}

func (t *Transport) TimeoutNow(id raft.ServerID, _ raft.ServerAddress,
	request *raft.TimeoutNowRequest, response *raft.TimeoutNowResponse,
) error {
	return t.send(quickTimeout, &Message{To: id, TimeoutNow: request}, response)
}

func (t *Transport) AppendEntries(id raft.ServerID, _ raft.ServerAddress,
	request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse,
) error {
	message := &Message{To: id, Append: request}
	*response = raft.AppendEntriesResponse{}
	if isHeartbeat(request) {
		return t.sendHeartbeat(message)
	}
	// Send only about chunkBytes. Raft sees from the shortened request how far it got, and sends the rest next.
	for i, size := 0, 0; i < len(request.Entries); i++ {
		size += len(request.Entries[i].Data)
		if size >= chunkBytes {
			request.Entries = request.Entries[:i+1]
		}
	}
	began := time.Now()
	err := t.retry(id, request.Term, func() error { return t.send(slowTimeout, message, response) })
	if err == nil && response.Success {
		t.noteMatch(id, request, time.Since(began))
	}
	return err
}

func (t *Transport) InstallSnapshot(id raft.ServerID, _ raft.ServerAddress,
	request *raft.InstallSnapshotRequest, response *raft.InstallSnapshotResponse, source io.Reader,
) error {
	data, err := io.ReadAll(source)
	if err != nil {
		return err
	}
	return t.retry(id, request.Term, func() error {
		chunk := Chunk{Transfer: rand.Uint64()}
		for chunk.Data = range slices.Chunk(data, chunkBytes) {
			if err := t.sendChunk(slowTimeout, id, chunk, nil); err != nil {
				return err
			}
			chunk.Offset += len(chunk.Data)
		}
		chunk.Data, chunk.Request = nil, request
		return t.sendChunk(6*slowTimeout, id, chunk, response)
	})
}

// sendChunk tries several times, or a long snapshot would never get through a network that loses messages.
func (t *Transport) sendChunk(timeout time.Duration, id raft.ServerID, chunk Chunk, response any) (err error) {
	for range chunkAttempts {
		if err = t.send(timeout, &Message{To: id, Chunk: &chunk}, response); err == nil {
			break
		}
	}
	return err
}

// sendHeartbeat sends a heartbeat. Raft sends one at a time and steps down when answers are late, so on a busy
// machine it would give up a working quorum. If the follower has answered recently, a slow answer is therefore
// reported as a success. That is safe because no commit depends on a heartbeat. VerifyLeader does depend on them,
// so it must not be used.
func (t *Transport) sendHeartbeat(m *Message) error {
	answered := make(chan error, 1)
	go func() { answered <- t.send(quickTimeout, m, nil) }()
	select {
	case err := <-answered:
		return err
	case <-time.After(retryPause):
		if t.Responsive(m.To, quickTimeout) {
			return nil
		}
		return <-answered
	}
}

func isHeartbeat(r *raft.AppendEntriesRequest) bool {
	return r.PrevLogEntry == 0 && r.LeaderCommitIndex == 0 && len(r.Entries) == 0
}

func (t *Transport) send(timeout time.Duration, m *Message, response any) error {
	if err := cmp.Or(t.ctx.Err(), t.config.Log.Stalled()); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	defer cancel()
	err := t.config.Send(ctx, m, response)
	if err == nil {
		t.update(m.To, func(f *follower) { f.heard = time.Now() })
	}
	return err
}

// retry repeats an attempt until it succeeds, or this node no longer leads that follower in that term.
func (t *Transport) retry(id raft.ServerID, term uint64, attempt func() error) error {
	for {
		err := attempt()
		t.update(id, func(f *follower) { f.failing = err != nil })
		isFollower := func(s raft.Server) bool { return s.ID == id }
		if err == nil || !t.leads(term) || !slices.ContainsFunc(Servers(t.Raft()), isFollower) {
			return err
		}
		select {
		case <-time.After(retryPause):
		case <-t.ctx.Done():
			return err
		}
	}
}

func (t *Transport) leads(term uint64) bool {
	r := t.Raft()
	return r != nil && r.State() == raft.Leader && r.CurrentTerm() == term
}

// Servers returns the latest configuration that r knows, or nothing if r is nil.
func Servers(r *raft.Raft) []raft.Server {
	if r == nil {
		return nil
	}
	return r.GetConfiguration().Configuration().Servers
}
