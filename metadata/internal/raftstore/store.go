package raftstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/raft"
	bolt "go.etcd.io/bbolt"
)

const (
	fileName = "raft.db"
	// A write that takes stallAfter is not expected to end soon.
	stallAfter = 5 * time.Second
	fullRetry  = 100 * time.Millisecond
	// headroom is the space that the file holds beyond what it uses.
	headroom = 512 << 10
)

var (
	errFull    = errors.New("the disk that holds the Raft log is full")
	errStalled = fmt.Errorf("a write to the Raft log has taken over %v", stallAfter)
	errFault   = errors.New("the file was damaged while in use")
	errStopped = errors.New("the Raft log is closed")
)

// Store is a raft.LogStore and a raft.StableStore.
type Store struct {
	*Contents
	// BeforeWrite, if set before the first write, is called at the start of each.
	// The time that it takes counts as the write's.
	BeforeWrite func()
	onFailure   func(error)

	replacing sync.Mutex // held while the snapshot is replaced or read; taken before mu

	mu      sync.Mutex // one transaction at a time
	db      *bolt.DB
	file    *os.File // bolt's
	filled  int64    // the file has blocks up to here
	stopped atomic.Bool
	faulted atomic.Bool               // bolt panicked, and may hold its locks for ever
	busy    atomic.Pointer[time.Time] // when the running transaction began
	waiting atomic.Int32              // writes that wait for space
	appends appendTimes
}

// Create makes the file, which appears with its identity or not at all.
func Create(dir string, identity []byte) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	path := filepath.Join(dir, fileName)
	draft := path + ".new"
	if err := os.Remove(draft); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	db, _, err := openBolt(draft)
	if err != nil {
		return err
	}
	err = transact(db, func(w *writer) {
		w.put(keyFormat, binary.BigEndian.AppendUint64(nil, format))
		w.put(keyIdentity, identity)
	})
	if err := errors.Join(err, db.Close()); err != nil {
		return err
	}
	if err := os.Rename(draft, path); err != nil {
		return err
	}
	return errors.Join(syncPath(dir), syncPath(filepath.Dir(filepath.Clean(dir))))
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// Open verifies and opens the file; the error is fs.ErrNotExist if there is none. onFailure is
// called before a write that has failed for good returns.
func Open(dir string, onFailure func(error)) (*Store, error) {
	contents, err := Load(dir)
	if err != nil {
		return nil, err
	}
	// A killed process may have written a transaction and not synced it.
	path := filepath.Join(dir, fileName)
	if err := syncPath(path); err != nil {
		return nil, err
	}
	db, file, err := openBolt(path)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	s := &Store{Contents: contents, onFailure: onFailure, db: db, file: file}
	if err := s.dropStale(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// openBolt keeps the list of free pages in the file. Without it bolt rebuilds the list on a
// goroutine of its own, where a panic over a damaged page cannot be caught.
func openBolt(path string) (db *bolt.DB, file *os.File, err error) {
	db, err = bolt.Open(path, 0o640, &bolt.Options{
		Timeout: time.Second,
		OpenFile: func(name string, flag int, mode os.FileMode) (_ *os.File, err error) {
			file, err = os.OpenFile(name, flag, mode)
			return file, err
		},
	})
	return db, file, err
}

// Stop fails all writes from now on, those that wait for space included.
func (s *Store) Stop() { s.stopped.Store(true) }

// Close releases the file.
func (s *Store) Close() error {
	s.Stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.faulted.Load() {
		return errors.Join(syscall.Flock(int(s.file.Fd()), syscall.LOCK_UN), s.file.Close())
	}
	return s.db.Close()
}

// Stalled returns why writes are not completing, or nil.
func (s *Store) Stalled() error {
	if s.waiting.Load() > 0 {
		return errFull
	}
	if began := s.busy.Load(); began != nil && time.Since(*began) > stallAfter {
		return errStalled
	}
	return nil
}

// SetIdentity replaces the record that the file was created with.
func (s *Store) SetIdentity(identity []byte) error {
	return s.write(func(w *writer) { w.put(keyIdentity, identity) })
}

// Reset replaces the identity, the log and the snapshot in one step. The snapshot may be nil.
// After it, the store may only be closed.
func (s *Store) Reset(identity []byte, meta *raft.SnapshotMeta, snapshot []byte) error {
	return s.try(func(w *writer) {
		w.put(keyIdentity, identity)
		w.deleteLogs(0, 1<<64-1)
		w.delete(keySnapshot)
		if meta != nil {
			w.putSnapshot(meta, snapshot)
		}
	})
}

func (s *Store) StoreLog(log *raft.Log) error { return s.StoreLogs([]*raft.Log{log}) }

func (s *Store) StoreLogs(logs []*raft.Log) error {
	defer s.appends.time()()
	err := s.write(func(w *writer) {
		for _, log := range logs {
			w.put(logKey(log.Index), encodeLog(log))
		}
	})
	if err != nil {
		return err
	}
	return s.InmemStore.StoreLogs(logs)
}

func (s *Store) DeleteRange(first, last uint64) error {
	if last <= s.SnapshotIndex() {
		first = 0 // this is a compaction, so also delete what dropStale had to leave in the file
	}
	if err := s.write(func(w *writer) { w.deleteLogs(first, last) }); err != nil {
		return err
	}
	return s.forget(first, last)
}

func (s *Store) Set(key, value []byte) error {
	if err := s.write(func(w *writer) { w.put(prefixValue+string(key), value) }); err != nil {
		return err
	}
	return s.InmemStore.Set(key, bytes.Clone(value))
}

// SetUint64 never returns an error, because Raft would panic. A write fails only after Stop or onFailure, and from
// then on the store's owner must not let any Raft message leave the node.
func (s *Store) SetUint64(key []byte, value uint64) error {
	if old, _ := s.GetUint64(key); old != value {
		_ = s.write(func(w *writer) { w.put(prefixNumber+string(key), binary.BigEndian.AppendUint64(nil, value)) })
	}
	return s.InmemStore.SetUint64(key, value)
}

// write commits a change, and waits for space if need be.
func (s *Store) write(change func(*writer)) error {
	err := s.try(change)
	if errors.Is(err, errFull) {
		s.waiting.Add(1)
		defer s.waiting.Add(-1)
	}
	for errors.Is(err, errFull) {
		time.Sleep(fullRetry)
		err = s.try(change)
	}
	return err
}

func (s *Store) try(change func(*writer)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped.Load() {
		return errStopped
	}
	s.busy.Store(new(time.Now()))
	defer s.busy.Store(nil)
	if s.BeforeWrite != nil {
		s.BeforeWrite()
	}
	switch err := transact(s.db, change); {
	case err == nil:
		s.keepHeadroom()
		return nil
	case outOfSpace(err):
		return errFull
	default:
		return s.fail(fmt.Errorf("cannot write %s: %w", s.db.Path(), err))
	}
}

// keepHeadroom allocates blocks before they are needed, since bolt grows its file with holes. A node can then
// restart and drop ledgers even if something else has filled the disk completely.
func (s *Store) keepHeadroom() {
	var used int64
	if s.db.View(func(tx *bolt.Tx) error { used = tx.Size(); return nil }) != nil || s.filled >= used+headroom/2 {
		return
	}
	from := max(used, s.filled)
	n, _ := s.file.WriteAt(make([]byte, used+headroom-from), from) // what doesn't fit is tried next time
	s.filled = from + int64(n)
}

func (s *Store) fail(err error) error {
	if errors.Is(err, errFault) {
		s.faulted.Store(true)
	}
	s.Stop()
	s.onFailure(err)
	return err
}

// outOfSpace reports whether a write or a resize failed for lack of space, and so may be repeated. It never matches
// a failed sync, which bolt reports as a bare error number.
func outOfSpace(err error) bool {
	for _, cause := range []syscall.Errno{syscall.ENOSPC, syscall.EDQUOT} {
		if path, ok := errors.AsType[*fs.PathError](err); ok && path.Op == "write" && errors.Is(path.Err, cause) {
			return true
		}
		if text := err.Error(); strings.HasPrefix(text, "file resize error") && strings.HasSuffix(text, cause.Error()) {
			return true
		}
	}
	return false
}

// guard turns bolt's panics and faults, over a file damaged while it is open, into an error.
func guard(use func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", errFault, cause)
		}
	}()
	return use()
}
