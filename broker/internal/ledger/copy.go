package ledger

import (
	"context"
	"time"

	"github.com/weir/weir/metadata"
)

// stampAt is the sequence and the time of an entry.
type stampAt struct {
	first int64
	time  time.Time
}

// CopyNext says that the next append is a copy of an entry of another log, and keeps that entry's first sequence and
// time. The log skips the sequences below first, which must not be below the log's end. The caller must have checked
// that the cluster is at version 2, and must let no other append come before the copy.
//
// The caller must always copy the same message to the same sequence. A takeover relies on that: after a torn write
// it lets a log of copies use the dropped sequences again.
func (l *Log) CopyNext(first int64, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if first < l.next {
		panic("ledger: a copy lies below the end of its log")
	}
	l.copying = &stampAt{first, at}
}

// sealMirror ends the open ledger of a mirror at the last entry that is left, and skips no sequence.
func (m *Manager) sealMirror(ctx context.Context, ref metadata.LogRef, epoch uint64, seal metadata.Seal) error {
	err := m.proposeAndWait(ctx, metadata.CommitTakeover{Log: ref, Epoch: epoch, Seal: seal})
	return m.sealOutcome(ref, epoch, seal.Ledger, err)
}

// stamp gives an append its place at the end of the log.
func (l *Log) stamp(a *add) {
	if p := l.copying; p != nil {
		a.entry.Stamp(p.first, p.time)
		a.copied, l.copying, l.lastStamp = true, nil, p.time.UnixNano()
	} else {
		a.entry.Stamp(l.next, l.nextStamp())
	}
	l.next = a.entry.End()
}
