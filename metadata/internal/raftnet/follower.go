package raftnet

import (
	"time"

	"github.com/hashicorp/raft"
)

// follower is what this node has learned of another by sending to it.
type follower struct {
	heard   time.Time
	failing bool // an append is being repeated
	// matched is an empty append that the follower would accept: the follower holds the log up to PrevLogEntry, and
	// knows of commits up to LeaderCommitIndex.
	matched    raft.AppendEntriesRequest
	announcing bool
	// appendTime is how long its latest append of entries took, the write to its disk included.
	appendTime time.Duration
}

func (t *Transport) update(id raft.ServerID, change func(*follower)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.followers[id] == nil {
		t.followers[id] = new(follower)
	}
	change(t.followers[id])
}

// Failing reports whether the latest append to a follower failed. A leader sends each follower
// several a second, if only empty ones.
func (t *Transport) Failing(id raft.ServerID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.followers[id]
	return f != nil && f.failing
}

// Responsive reports whether a follower has answered within the given time and takes appends.
func (t *Transport) Responsive(id raft.ServerID, within time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.followers[id]
	return id == t.config.Self || (f != nil && !f.failing && time.Since(f.heard) < within)
}

// AppendTime returns how long a follower took to store its latest entries. It reports false unless
// the follower is known to hold this leader's log up to index.
func (t *Transport) AppendTime(id raft.ServerID, index uint64) (time.Duration, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.followers[id]
	if f == nil || !t.leads(f.matched.Term) {
		return 0, false
	}
	return f.appendTime, f.matched.PrevLogEntry >= index
}

// AskToLead has a follower stand for election at once. Unlike Raft's transfer of leadership, it
// needs nothing of this node's main loop, which may be waiting for the disk.
func (t *Transport) AskToLead(id raft.ServerID) error {
	self := []byte(t.config.Self)
	header := raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: self, Addr: self}
	return t.TimeoutNow(id, "", &raft.TimeoutNowRequest{RPCHeader: header}, new(raft.TimeoutNowResponse))
}

func (t *Transport) noteMatch(id raft.ServerID, accepted *raft.AppendEntriesRequest, took time.Duration) {
	matched := *accepted
	if n := len(matched.Entries); n > 0 {
		last := matched.Entries[n-1]
		matched.PrevLogEntry, matched.PrevLogTerm, matched.Entries = last.Index, last.Term, nil
	}
	matched.LeaderCommitIndex = min(matched.LeaderCommitIndex, matched.PrevLogEntry)
	t.update(id, func(f *follower) {
		f.matched = matched
		if len(accepted.Entries) > 0 {
			f.appendTime = took
		}
	})
	t.Announce()
}

// Announce tells the followers what this node has applied, if it leads them. It does not block.
func (t *Transport) Announce() {
	// Read this before checking the term. If this node still leads in that term, the index refers to that term's
	// log.
	applied := t.config.Applied()
	t.mu.Lock()
	defer t.mu.Unlock()
	for id, f := range t.followers {
		commit := min(applied, f.matched.PrevLogEntry)
		if f.announcing || commit <= f.matched.LeaderCommitIndex || !t.leads(f.matched.Term) {
			continue
		}
		f.announcing, f.matched.LeaderCommitIndex = true, commit
		request := f.matched
		go func() {
			_ = t.send(quickTimeout, &Message{To: id, Append: &request}, nil) // Raft's next append makes up for a loss
			t.update(id, func(f *follower) { f.announcing = false })
			t.Announce()
		}()
	}
}
