package raftstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/hashicorp/raft"
	bolt "go.etcd.io/bbolt"
)

const format = 1

// A record's value is a CRC32-C of its key and payload, and then the payload.
const (
	keyFormat    = "format"
	keyIdentity  = "identity"
	keyDigest    = "digest"
	keySnapshot  = "snapshot"
	prefixLog    = "log/"
	prefixValue  = "value/"
	prefixNumber = "number/"

	checksumBytes = 4
)

// The snapshot has a bucket to itself, or bolt would rewrite it with each change to a neighbour.
const (
	bucketMain     = "raft"
	bucketSnapshot = "snapshot"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func bucketOf(key string) []byte {
	if key == keySnapshot {
		return []byte(bucketSnapshot)
	}
	return []byte(bucketMain)
}

func checksum(key string, payload []byte) uint32 {
	return crc32.Update(crc32.Checksum([]byte(key), castagnoli), castagnoli, payload)
}

// seal makes a record's value of the pieces of its payload, copying them once.
func seal(key string, payload ...[]byte) []byte {
	value := slices.Concat(append([][]byte{make([]byte, checksumBytes)}, payload...)...)
	binary.BigEndian.PutUint32(value, checksum(key, value[checksumBytes:]))
	return value
}

func unseal(key string, value []byte) ([]byte, error) {
	if len(value) < checksumBytes || binary.BigEndian.Uint32(value) != checksum(key, value[checksumBytes:]) {
		return nil, fmt.Errorf("the record %q fails its checksum", key)
	}
	return value[checksumBytes:], nil
}

// weight is what a record adds to the digest. The digest thereby covers the number of records and their checksums.
func weight(value []byte) uint64 {
	if value == nil {
		return 0
	}
	return 1<<40 + uint64(binary.BigEndian.Uint32(value))
}

func logKey(index uint64) string { return fmt.Sprintf("%s%020d", prefixLog, index) }

// A log entry is its index, its term, its type and its data.
const logHeaderBytes = 17

func encodeLog(log *raft.Log) []byte {
	data := binary.BigEndian.AppendUint64(make([]byte, 0, logHeaderBytes+len(log.Data)), log.Index)
	data = binary.BigEndian.AppendUint64(data, log.Term)
	return append(append(data, byte(log.Type)), log.Data...)
}

func decodeLog(data []byte) (*raft.Log, error) {
	if len(data) < logHeaderBytes {
		return nil, errors.New("a log entry is too short")
	}
	return &raft.Log{
		Index: binary.BigEndian.Uint64(data),
		Term:  binary.BigEndian.Uint64(data[8:]),
		Type:  raft.LogType(data[16]),
		Data:  bytes.Clone(data[logHeaderBytes:]),
	}, nil
}

// writer changes records within a transaction, and keeps the digest in step.
type writer struct {
	tx     *bolt.Tx
	digest uint64
	err    error
}

func transact(db *bolt.DB, change func(*writer)) error {
	return guard(func() error {
		return db.Update(func(tx *bolt.Tx) error {
			for _, name := range []string{bucketMain, bucketSnapshot} {
				if _, err := tx.CreateBucketIfNotExists([]byte(name)); err != nil {
					return err
				}
			}
			w, main := &writer{tx: tx}, tx.Bucket([]byte(bucketMain))
			if value := main.Get([]byte(keyDigest)); value != nil {
				w.digest = binary.BigEndian.Uint64(value[checksumBytes:])
			}
			change(w)
			digest := seal(keyDigest, binary.BigEndian.AppendUint64(nil, w.digest))
			return errors.Join(w.err, main.Put([]byte(keyDigest), digest))
		})
	})
}

func (w *writer) put(key string, payload ...[]byte) {
	bucket, value := w.tx.Bucket(bucketOf(key)), seal(key, payload...)
	w.digest += weight(value) - weight(bucket.Get([]byte(key)))
	w.err = errors.Join(w.err, bucket.Put([]byte(key), value))
}

func (w *writer) delete(key string) {
	bucket := w.tx.Bucket(bucketOf(key))
	w.digest -= weight(bucket.Get([]byte(key)))
	w.err = errors.Join(w.err, bucket.Delete([]byte(key)))
}

func (w *writer) deleteLogs(first, last uint64) {
	var keys []string
	cursor, end := w.tx.Bucket([]byte(bucketMain)).Cursor(), logKey(last)
	for key, _ := cursor.Seek([]byte(logKey(first))); key != nil && string(key) <= end; key, _ = cursor.Next() {
		keys = append(keys, string(key))
	}
	for _, key := range keys {
		w.delete(key)
	}
}
