package raftstore

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/hashicorp/raft"
	bolt "go.etcd.io/bbolt"
)

// The snapshot's record is a line of JSON that describes it, and then its data.
func (w *writer) putSnapshot(meta *raft.SnapshotMeta, data []byte) {
	meta.ID, meta.Size = snapshotID(meta), int64(len(data))
	head, err := json.Marshal(meta)
	if err != nil {
		w.err = err
		return
	}
	w.put(keySnapshot, head, []byte("\n"), data)
}

func decodeSnapshot(payload []byte) (*raft.SnapshotMeta, []byte, error) {
	head, data, _ := bytes.Cut(payload, []byte("\n"))
	meta := new(raft.SnapshotMeta)
	decoder := json.NewDecoder(bytes.NewReader(head))
	decoder.DisallowUnknownFields()
	return meta, data, decoder.Decode(meta)
}

func snapshotID(meta *raft.SnapshotMeta) string { return fmt.Sprintf("%d-%d", meta.Term, meta.Index) }

// Snapshots returns the store as a raft.SnapshotStore, which keeps only the latest snapshot.
func (s *Store) Snapshots() raft.SnapshotStore { return snapshots{s} }

// SnapshotSize returns the bytes of the latest snapshot, or 0 if there is none.
func (s *Store) SnapshotSize() int64 {
	if meta := s.snapshot.Load(); meta != nil {
		return meta.Size
	}
	return 0
}

// SnapshotIndex returns the index of the last entry that the snapshot covers, or 0 if there is none.
func (c *Contents) SnapshotIndex() uint64 {
	if meta := c.snapshot.Load(); meta != nil {
		return meta.Index
	}
	return 0
}

// Holds reports whether a committed entry is in the log or the snapshot.
func (c *Contents) Holds(index, term uint64) bool {
	return c.logs(index, term) || index <= c.SnapshotIndex()
}

func (c *Contents) logs(index, term uint64) bool {
	var log raft.Log
	return c.GetLog(index, &log) == nil && log.Term == term
}

// staleThrough returns the index of the last entry behind a snapshot that must be deleted, or 0. Only the entries
// that lead up to the snapshot without a break are known to be committed. Raft would keep the others too, and as a
// leader would send them to its followers.
func (c *Contents) staleThrough(meta *raft.SnapshotMeta) uint64 {
	index := meta.Index
	if c.logs(index, meta.Term) {
		for c.GetLog(index, new(raft.Log)) == nil {
			index--
		}
	}
	if first, _ := c.FirstIndex(); first == 0 || first > index {
		return 0
	}
	return index
}

// forget drops the entries from first to last from memory. It first narrows the range to the log, because Raft's
// in-memory store would take a wider range as its new bounds.
func (c *Contents) forget(first, last uint64) error {
	low, _ := c.FirstIndex()
	high, _ := c.LastIndex()
	first, last = max(first, low), min(last, high)
	if high == 0 || first > last {
		return nil
	}
	return c.DeleteRange(first, last)
}

// dropStale deletes what the first release may have left behind its snapshot.
func (s *Store) dropStale() error {
	meta := s.snapshot.Load()
	if meta == nil {
		return nil
	}
	stale := s.staleThrough(meta)
	if stale == 0 {
		return nil
	}
	// A full disk must not stop the node from starting. The next compaction deletes them from the file.
	if err := s.try(func(w *writer) { w.deleteLogs(0, stale) }); err != nil && !errors.Is(err, errFull) {
		return err
	}
	return s.forget(0, stale)
}

type snapshots struct{ store *Store }

func (s snapshots) List() ([]*raft.SnapshotMeta, error) {
	if meta := s.store.snapshot.Load(); meta != nil {
		return []*raft.SnapshotMeta{meta}, nil
	}
	return nil, nil
}

func (s snapshots) Open(id string) (meta *raft.SnapshotMeta, _ io.ReadCloser, err error) {
	var data []byte
	s.store.replacing.Lock()
	defer s.store.replacing.Unlock()
	if held := s.store.snapshot.Load(); s.store.stopped.Load() || held == nil || held.ID != id {
		return nil, nil, fmt.Errorf("snapshot %s is no longer held", id)
	}
	err = guard(func() error {
		return s.store.db.View(func(tx *bolt.Tx) error {
			payload, err := unseal(keySnapshot, tx.Bucket(bucketOf(keySnapshot)).Get([]byte(keySnapshot)))
			if err == nil {
				meta, data, err = decodeSnapshot(bytes.Clone(payload))
			}
			return err
		})
	})
	if err != nil {
		return nil, nil, s.store.fail(damaged(s.store.db.Path(), err))
	}
	return meta, io.NopCloser(bytes.NewReader(data)), nil
}

func (s snapshots) Create(version raft.SnapshotVersion, index, term uint64, configuration raft.Configuration,
	configurationIndex uint64, _ raft.Transport,
) (raft.SnapshotSink, error) {
	next := &sink{store: s.store, meta: raft.SnapshotMeta{
		Version: version, Index: index, Term: term,
		Configuration: configuration, ConfigurationIndex: configurationIndex,
	}}
	next.Grow(int(s.store.SnapshotSize() * 5 / 4)) // growing by doubling would leave as much again in garbage
	return next, nil
}

type sink struct {
	bytes.Buffer
	store *Store
	meta  raft.SnapshotMeta
}

func (s *sink) ID() string    { return snapshotID(&s.meta) }
func (s *sink) Cancel() error { return nil }

// Close does not wait for space: the log stays, and Raft tries again later.
func (s *sink) Close() error {
	s.store.replacing.Lock()
	defer s.store.replacing.Unlock()
	if held := s.store.snapshot.Load(); held != nil && held.Index > s.meta.Index {
		return fmt.Errorf("the later snapshot %s arrived meanwhile", held.ID)
	}
	stale := s.store.staleThrough(&s.meta)
	err := s.store.try(func(w *writer) {
		w.putSnapshot(&s.meta, s.Bytes())
		w.deleteLogs(0, stale)
	})
	if err != nil {
		return err
	}
	s.store.snapshot.Store(new(s.meta))
	return s.store.forget(0, stale)
}
