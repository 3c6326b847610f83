package ledger

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/metadata"
)

// MaxPause is the longest that a node confirms nothing for the sake of a backup.
const MaxPause = time.Second

// Ends is where a node's open ledgers ended throughout a pause.
type Ends struct {
	// Open has, for each open ledger, a seal at the end of what it had confirmed.
	Open []metadata.Seal `json:"open"`
	// LastLedger and LastEpoch are the highest ledger id and epoch that the node knew of as the pause began.
	LastLedger uint64 `json:"lastLedger"`
	LastEpoch  uint64 `json:"lastEpoch"`
}

// pause stops all of a node's logs from confirming. They go on sending, and stores go on syncing.
type pause struct {
	on atomic.Bool

	mu    sync.Mutex
	id    uint64
	ends  *Ends
	timer sched.Timer
	// held are the logs that may have something to confirm afterwards.
	held []*Log
}

// holds reports whether a log must not confirm now. The caller holds its lock.
func (p *pause) holds(l *Log) bool {
	if !p.on.Load() {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.on.Load() && !l.paused {
		l.paused, p.held = true, append(p.held, l)
	}
	return p.on.Load()
}

// Pause makes the node confirm nothing until Resume is called with the same id, or MaxPause has passed. While all
// nodes are paused, their logs together are in a state that a power cut could have left.
func (m *Manager) Pause(id uint64) error {
	p := &m.pause
	p.mu.Lock()
	if p.on.Swap(true) {
		p.mu.Unlock()
		return errors.New("another backup is noting where the logs end")
	}
	p.id, p.timer = id, m.cfg.Sched.AfterFunc(MaxPause, func() { m.Resume(id) })
	p.mu.Unlock()

	// The counters are read before the logs. So if this node writes a ledger whose id is at most LastLedger, the
	// loop below finds it.
	ends := new(Ends)
	ends.LastLedger, ends.LastEpoch = m.cfg.Metadata.State().Counters()
	for _, l := range m.unsortedLogs() {
		ends.Open = l.appendEnds(ends.Open)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.on.Load() && p.id == id {
		p.ends = ends
	}
	return nil
}

// appendEnds adds what the open ledger has confirmed, and the next ledger if a roll has just opened one.
func (l *Log) appendEnds(ends []metadata.Seal) []metadata.Seal {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open != nil {
		ends = append(ends, l.open.seal())
	}
	if l.roll.proposed && l.err == nil {
		log, epoch, _ := l.m.cfg.Metadata.State().Log(l.ref)
		if next := log.Open(); next != nil && epoch == l.epoch && log.Version > l.version {
			ends = append(ends, metadata.Seal{Ledger: next.ID, EndSequence: next.FirstSequence})
		}
	}
	return ends
}

// Resume ends a pause, and returns where the open ledgers ended during it. It returns nil if the pause was over.
func (m *Manager) Resume(id uint64) *Ends {
	p := &m.pause
	p.mu.Lock()
	if !p.on.Load() || p.id != id {
		p.mu.Unlock()
		return nil
	}
	ends, held := p.ends, p.held
	p.ends, p.held = nil, nil
	p.on.Store(false)
	p.timer.Stop()
	p.mu.Unlock()
	for _, l := range held {
		l.mu.Lock()
		l.paused = false
		if l.open != nil {
			l.settle(l.open)
			l.advance()
		}
		l.unlockAndDeliver()
	}
	return ends
}

// SealAtEnds seals the open ledgers in a private copy of the metadata, which was taken while the nodes that have
// reported their ends were all paused. It fails for a ledger whose writer isn't among them.
func SealAtEnds(state *metadata.State, byNode map[string]*Ends) error {
	seals := map[uint64]metadata.Seal{}
	for _, ends := range byNode {
		for _, seal := range ends.Open {
			seals[seal.Ledger] = seal
		}
	}
	for ref, ledger := range ledgersOf(state.Topics("")) {
		if ledger.Sealed {
			continue
		}
		bundle, _ := state.BundleOf(ref.Topic)
		seal, reported := seals[ledger.ID]
		if !reported {
			// A ledger that nobody reported is known to be empty only if the bundle's owner opened it during its pause.
			// That is so if the ledger is newer than the pause, and the bundle's epoch is not.
			owner := byNode[bundle.Owner]
			if owner == nil || ledger.ID <= owner.LastLedger || bundle.Epoch > owner.LastEpoch {
				return errors.New("no node can tell yet where " + ref.String() + " ends")
			}
			seal = metadata.Seal{Ledger: ledger.ID, EndSequence: ledger.FirstSequence}
		}
		log, _, _ := state.Log(ref)
		roll := metadata.RollLog{Log: ref, Epoch: bundle.Epoch, Version: log.Version, Seal: &seal}
		if err := state.Apply(roll); err != nil {
			return err
		}
	}
	return nil
}
