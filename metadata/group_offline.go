package metadata

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/weir/weir/metadata/internal/raftstore"
)

// recoveryJump is added to every counter in a recovery. It is far more than the lost nodes can
// have handed out beyond what the survivor knows.
const recoveryJump = 1 << 32

// unseenSequences is how many sequences a lost majority may have used without this replica's knowledge.
const unseenSequences = 1 << 30

// Replica is what a stopped node's metadata directory holds.
type Replica struct {
	Node, Store, ClusterID string
	// Term and Index are those of the last entry. Of two replicas, the one with the higher term,
	// and then the higher index, knows more.
	Term, Index uint64
	Members     []Member
	// State has all entries applied, though the last few may never have been committed.
	State *State

	identity identity
	machine  *machine
}

// ReadReplica verifies and loads a stopped node's metadata, or says what is damaged. It changes
// nothing. The error is fs.ErrNotExist if the directory holds no metadata.
func ReadReplica(dir string) (*Replica, error) {
	contents, meta, snapshot, err := raftstore.LoadWithSnapshot(dir)
	if err != nil {
		return nil, err
	}
	r := &Replica{machine: newMachine(latestVersion, func(error) {})}
	if err := decodeStrictly(contents.Identity, &r.identity); err != nil {
		return nil, fmt.Errorf("read the identity in %s: %w", dir, err)
	}
	r.Node, r.Store, r.ClusterID, r.State = r.identity.Node, r.identity.Store, r.identity.Cluster, r.machine.state
	if meta != nil {
		r.Term, r.Index, r.Members = meta.Term, meta.Index, members(meta.Configuration.Servers)
		if err := r.machine.Restore(io.NopCloser(bytes.NewReader(snapshot))); err != nil {
			return nil, err
		}
	}
	// Entries of an earlier term than the snapshot's come from a deposed leader, and were never committed.
	for log := new(raft.Log); contents.GetLog(r.Index+1, log) == nil && log.Term >= r.Term; {
		r.Term, r.Index = log.Term, log.Index
		r.machine.Apply(log)
		if log.Type == raft.LogConfiguration {
			r.Members = members(raft.DecodeConfiguration(log.Data).Servers)
		}
	}
	if r.machine.broken != nil {
		return nil, r.machine.broken
	}
	return r, nil
}

// RecoverReplica makes a stopped node the only member of its cluster, for when a majority is gone
// for good. Changes that never reached this node are lost, so choose the survivor that knows most.
// It returns the replica as it was before.
//
// The counters jump ahead, so that no id or epoch is used twice. Every ledger is marked to be checked. Every topic
// that has a ledger gets a gap in its state log, which stops the topic from being trimmed. The former members are
// refused from then on, until they are wiped or go through [ResetReplica].
func RecoverReplica(dir string) (*Replica, error) {
	before, err := ReadReplica(dir)
	if err != nil {
		return nil, err
	}
	if before.Index == 0 {
		return nil, fmt.Errorf("%s holds no metadata to recover from", dir)
	}
	after := newMachine(latestVersion, nil)
	after.applied.Store(before.Index)
	after.state.tables = before.State.snapshot()
	after.state.recoverAlone(before.Node, before.Store)
	var snapshot bytes.Buffer
	if err := after.snapshot().encode(&snapshot); err != nil {
		return nil, err
	}
	self := before.identity
	self.origin = origin{Cluster: self.Cluster, Lineage: self.Cluster + "-" + strings.ToLower(rand.Text()[:8])}
	return before, rewrite(dir, self, soleMemberSnapshot(self, before.Term, before.Index), snapshot.Bytes())
}

// soleMemberSnapshot describes a snapshot at an entry of the Raft log, with one node as the only member.
func soleMemberSnapshot(self identity, term, index uint64) *raft.SnapshotMeta {
	id := serverID(Node{Name: self.Node, Store: self.Store})
	return &raft.SnapshotMeta{
		Version: raft.SnapshotVersionMax, Term: term, Index: index, ConfigurationIndex: index,
		Configuration: raft.Configuration{Servers: []raft.Server{{ID: id, Address: raft.ServerAddress(id)}}},
	}
}

func (s *State) jumpCounters(by uint64) {
	s.cluster.Ledger += by
	s.cluster.Incarnation += by
	s.cluster.Epoch += by
}

// recoverAlone makes the counters jump, and forgets every node but one.
func (s *State) recoverAlone(name, store string) {
	s.jumpCounters(recoveryJump)
	s.skipSequences()
	s.suspectLogs(store)
	for _, node := range sortedValues(s.nodes) {
		if node.Name != name || node.Store != store {
			delete(s.nodes, node.Name)
			s.reassignAll(node.Name, "")
		} else {
			edit(s.nodes, name).Mark = 0 // an old copy may be all that is left
		}
	}
}

// skipSequences makes every message log continue at a sequence far beyond its last one.
func (s *State) skipSequences() {
	for _, t := range sortedValues(s.topics) {
		_ = s.changeLog(LogRef{t.Name, t.Incarnation, MessageLog}, func(l *Log) error { // the log exists
			l.Skip += unseenSequences
			return nil
		})
	}
}

// suspectLogs marks every ledger to be checked, since the stores may be backups from before it was written. It also
// leaves a gap in the state log of each topic that has a ledger. The gap stands for what the
// survivor may have missed, such as a subscription that still needs old messages.
func (s *State) suspectLogs(store string) {
	suspect := func(l *Log) error {
		for i := range l.Ledgers {
			l.Ledgers[i].Suspect = true
		}
		return nil
	}
	for _, t := range sortedValues(s.topics) {
		if len(t.Messages.Ledgers)+len(t.State.Ledgers) == 0 {
			continue
		}
		_ = s.changeLog(LogRef{t.Name, t.Incarnation, MessageLog}, suspect) // both logs exist
		_ = s.changeLog(LogRef{t.Name, t.Incarnation, StateLog}, func(l *Log) error {
			if len(l.Ledgers) == 0 { // a gap needs a ledger to record it
				s.cluster.Ledger++
				ledger := l.emptyLedger(s.cluster.Ledger)
				ledger.Stores, ledger.WriteQuorum, ledger.AckQuorum = []string{store}, 1, 1
				l.Ledgers = []Ledger{ledger}
			}
			l.Skip += unseenSequences
			return suspect(l)
		})
	}
}

// ResetReplica empties the metadata of a stopped node that survived beside the one given to
// [RecoverReplica]. It then joins the recovered cluster, and no other, and brings its store along.
func ResetReplica(dir string) error {
	r, err := ReadReplica(dir)
	if err != nil {
		return err
	}
	if r.ClusterID == "" {
		return fmt.Errorf("%s belongs to no cluster", dir)
	}
	former := cmp.Or(r.identity.Lineage, r.identity.Former)
	self := identity{Node: r.Node, Store: r.Store, origin: origin{Cluster: r.ClusterID}, Former: former}
	return rewrite(dir, self, nil, nil)
}

func rewrite(dir string, self identity, meta *raft.SnapshotMeta, snapshot []byte) error {
	data, err := json.Marshal(self)
	if err != nil {
		return err
	}
	store, err := raftstore.Open(dir, func(error) {})
	if err != nil {
		return err
	}
	return errors.Join(store.Reset(data, meta, snapshot), store.Close())
}
