package raftstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/hashicorp/raft"
)

// Contents is what a verified file holds.
type Contents struct {
	*raft.InmemStore // the log and the vote
	// Identity is the owner's record as it was when the file was loaded.
	Identity []byte

	snapshot atomic.Pointer[raft.SnapshotMeta]
}

// Load verifies and reads the file of a stopped node, and changes nothing.
func Load(dir string) (*Contents, error) {
	contents, _, _, err := LoadWithSnapshot(dir)
	return contents, err
}

// LoadWithSnapshot also returns the snapshot, if there is one.
func LoadWithSnapshot(dir string) (*Contents, *raft.SnapshotMeta, []byte, error) {
	path := filepath.Join(dir, fileName)
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, nil, err
	}
	defer file.Close()
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB); err != nil {
		return nil, nil, nil, fmt.Errorf("%s is in use by a running node: %w", path, err)
	}
	info, err := file.Stat()
	if err != nil {
		return nil, nil, nil, err
	}
	l := loader{contents: &Contents{InmemStore: raft.NewInmemStore()}}
	err = walk(file, info.Size(), l.take)
	if l.format > format {
		return nil, nil, nil, fmt.Errorf("%s has format %d, from a newer version of Weir; this one reads format %d",
			path, l.format, format)
	}
	if err == nil && l.unknown != nil {
		return nil, nil, nil, fmt.Errorf("%s holds %w, which this version of Weir can't read; a newer one wrote it",
			path, l.unknown)
	}
	if err == nil {
		err = l.checkWhole()
	}
	if err != nil {
		return nil, nil, nil, damaged(path, err)
	}
	return l.contents, l.contents.snapshot.Load(), l.snapshot, nil
}

func damaged(path string, cause error) error {
	return fmt.Errorf("the Raft file %s is damaged: %w. Nothing was deleted. If the other nodes are healthy, "+
		"move all of this node's directories aside and start it again to have it refilled; otherwise restore a backup",
		path, cause)
}

type loader struct {
	contents         *Contents
	snapshot         []byte
	format           uint64
	digest, recorded uint64
	// unknown names something that is intact, and that this release doesn't know.
	unknown error
}

func (l *loader) take(bucket, key string, value []byte) error {
	payload, err := unseal(key, value)
	if err != nil {
		return err
	}
	if bucket != string(bucketOf(key)) {
		return fmt.Errorf("the record %q is in the bucket %q", key, bucket)
	}
	if key != keyDigest {
		l.digest += weight(value)
	}
	var number uint64
	if len(payload) == 8 {
		number = binary.BigEndian.Uint64(payload)
	}
	switch prefix, name, _ := strings.Cut(key, "/"); {
	case key == keyFormat:
		l.format = number
	case key == keyDigest:
		l.recorded = number
	case key == keyIdentity:
		l.contents.Identity = bytes.Clone(payload)
	case key == keySnapshot:
		var meta *raft.SnapshotMeta
		if meta, l.snapshot, err = decodeSnapshot(payload); err != nil {
			l.unknown, err = fmt.Errorf("a snapshot's description (%w)", err), nil
		}
		l.contents.snapshot.Store(meta)
	case prefix+"/" == prefixValue:
		err = l.contents.Set([]byte(name), bytes.Clone(payload))
	case prefix+"/" == prefixNumber:
		err = l.contents.SetUint64([]byte(name), number)
	case prefix+"/" == prefixLog:
		var log *raft.Log
		if log, err = decodeLog(payload); err != nil {
			return err
		}
		if log.Type > raft.LogConfiguration {
			l.unknown = fmt.Errorf("entry %d of type %d", log.Index, log.Type)
		}
		err = l.contents.StoreLog(log)
	default:
		l.unknown = fmt.Errorf("the record %q", key)
	}
	return err
}

func (l *loader) checkWhole() error {
	if l.format == 0 || l.digest != l.recorded {
		return errors.New("records are missing")
	}
	index := l.contents.SnapshotIndex()
	for last, _ := l.contents.LastIndex(); index < last; index++ {
		if l.contents.GetLog(index+1, new(raft.Log)) != nil {
			return fmt.Errorf("log entry %d is missing", index+1)
		}
	}
	return nil
}
