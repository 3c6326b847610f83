package metadata

import (
	"bytes"
	"encoding/json"
	"io"
	"time"

	"github.com/weir/weir/metadata/internal/raftstore"
)

// jumpPerSecond is added to the counters of a restored cluster for each second of its backup's age. No cluster counts
// that fast, so a second restore of one backup also starts beyond all that the first has handed out.
const jumpPerSecond = 1 << 16

// Image is a state as it was at one moment.
type Image struct{ tables tables }

// Image returns the state as it is now. It copies no record, so it is quick.
func (s *State) Image() Image { return Image{s.snapshot()} }

// State turns the image into a state that belongs to no group. The image must not be used again.
func (i Image) State() *State {
	s := NewState()
	s.tables = i.tables
	s.usage, s.index = derive(i.tables)
	return s
}

// Encode writes the image in the format of a snapshot.
func (i Image) Encode(w io.Writer) error { return i.tables.encode(w) }

// DecodeImage reads what [Image.Encode] has written.
func DecodeImage(r io.Reader) (Image, error) {
	t, err := decodeTables(r)
	if err != nil {
		return Image{}, err
	}
	return Image{t}, checkVersion(t.cluster.Version, latestVersion)
}

// Counters returns the last ledger id and the last epoch that were handed out.
func (s *State) Counters() (ledger, epoch uint64) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.cluster.Ledger, s.cluster.Epoch
}

// RecoveredEpoch is 0 unless the cluster has been recovered or restored. Then it is higher than any counter can have
// been before that. A counter whose latest value may be lost, such as a topic's producer epoch, can go on from it.
func (s *State) RecoveredEpoch() uint64 {
	if _, epoch := s.Counters(); epoch >= recoveryJump {
		return epoch
	}
	return 0
}

// Restores counts how often the cluster has been restored from a backup at version 2 or later.
func (s *State) Restores() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.cluster.Restores
}

// Restoration describes the node that a backup becomes.
type Restoration struct {
	Node, Store, Cluster string
	// Age is the time since the backup was taken.
	Age time.Duration
	// Skip is how many sequences each message log skips.
	Skip int64
	// Hold holds every topic that has data, as [RecoverReplica] does.
	Hold bool
}

// CreateReplica makes the metadata of a new cluster of one out of a backup's, whose ledgers are all sealed and all
// in that node's store. The counters jump ahead, so that no id or epoch is used twice.
func CreateReplica(dir string, backup Image, r Restoration) error {
	m := newMachine(latestVersion, nil)
	m.state = backup.State()
	m.state.restoreAlone(r)
	m.applied.Store(1)
	var snapshot bytes.Buffer
	if err := m.snapshot().encode(&snapshot); err != nil {
		return err
	}
	self := identity{Node: r.Node, Store: r.Store, origin: origin{Cluster: r.Cluster, Lineage: r.Cluster}}
	data, err := json.Marshal(self)
	if err != nil {
		return err
	}
	if err := raftstore.Create(dir, data); err != nil {
		return err
	}
	return rewrite(dir, self, soleMemberSnapshot(self, 1, 1), snapshot.Bytes())
}

func (s *State) restoreAlone(r Restoration) {
	s.jumpCounters(recoveryJump + jumpPerSecond*uint64(max(r.Age, 0)/time.Second))
	s.cluster.Rewrites = nil
	if s.cluster.Version >= 2 {
		s.cluster.Restores++
	}
	for _, node := range sortedValues(s.nodes) {
		delete(s.nodes, node.Name)
		s.reassignAll(node.Name, "")
	}
	for _, t := range sortedValues(s.topics) {
		for _, kind := range [...]LogKind{MessageLog, StateLog} {
			ref := LogRef{t.Name, t.Incarnation, kind}
			_ = s.changeLog(ref, func(l *Log) error { // the log exists
				s.restoreLog(ref, l, r)
				return nil
			})
		}
	}
	if r.Hold {
		s.suspectLogs(r.Store)
	}
}

// restoreLog moves a log to the restored node's store. A state log skips nothing, since nobody sees its sequences.
func (s *State) restoreLog(ref LogRef, l *Log, r Restoration) {
	if ref.Kind == MessageLog && !s.isMirror(ref) {
		l.Skip += r.Skip
		// A ledger records the gap. Without one, deduplication would take the skipped sequences for lost messages.
		if len(l.Ledgers) == 0 && l.Next > 0 {
			s.cluster.Ledger++
			l.Ledgers = []Ledger{l.emptyLedger(s.cluster.Ledger)}
		}
	}
	for i := range l.Ledgers {
		ledger := &l.Ledgers[i]
		ledger.Stores, ledger.WriteQuorum, ledger.AckQuorum = []string{r.Store}, 1, 1
		ledger.Suspect, ledger.Unchecked = false, 0
	}
}
