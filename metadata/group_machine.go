package metadata

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"
	"github.com/klauspost/compress/zstd"
)

// batch is one entry of the Raft log, and holds the commands that one node gathered. A node has one batch in flight
// at a time and numbers its batches, so a batch that is sent twice is applied only once.
type batch struct {
	session  uint64 // one start of one node
	number   uint64
	commands [][]byte
}

const batchHeaderSize = 16

func (b batch) encode() []byte {
	data := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, b.session), b.number)
	for _, command := range b.commands {
		data = append(binary.AppendUvarint(data, uint64(len(command))), command...)
	}
	return data
}

func decodeBatch(data []byte) (batch, []Command, error) {
	errShort := errors.New("a batch of commands is cut short")
	if len(data) < batchHeaderSize {
		return batch{}, nil, errShort
	}
	b := batch{session: binary.BigEndian.Uint64(data), number: binary.BigEndian.Uint64(data[8:])}
	var commands []Command
	for data = data[batchHeaderSize:]; len(data) > 0; {
		size, n := binary.Uvarint(data)
		if n <= 0 || size > uint64(len(data)-n) {
			return batch{}, nil, errShort
		}
		command, err := decodeCommand(data[n:][:size])
		if err != nil {
			return batch{}, nil, err
		}
		commands, data = append(commands, command), data[n:][size:]
	}
	return b, commands, nil
}

// outcome is the result of a session's latest batch.
type outcome struct {
	Number     uint64             `json:"number"`
	Index      uint64             `json:"index"`
	Rejections map[int]*Rejection `json:"rejections,omitempty"` // by position in the batch
}

// maxSessions bounds the outcomes that are kept. The least recently used one is dropped first.
const maxSessions = 256

// entryOverhead is about what an entry of the log takes beyond its data, in memory and on disk.
const entryOverhead = 128

// machine applies the Raft log to a State. It is a raft.BatchingFSM.
type machine struct {
	state      *State
	maxVersion int
	applied    atomic.Uint64
	// sinceSnapshot is about how many bytes of log have been applied since the last snapshot.
	sinceSnapshot atomic.Int64
	// snapshotBytes is the size of that snapshot's tables before compression.
	snapshotBytes atomic.Int64
	// report is called after each change, with an error if no more of the log can be applied.
	report func(error)
	broken error

	mu       sync.Mutex
	outcomes map[uint64]outcome
}

func newMachine(maxVersion int, report func(error)) *machine {
	return &machine{state: NewState(), maxVersion: maxVersion, report: report, outcomes: map[uint64]outcome{}}
}

func (m *machine) outcome(session uint64) outcome {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.outcomes[session]
}

func (m *machine) Apply(log *raft.Log) any { return m.ApplyBatch([]*raft.Log{log})[0] }

func (m *machine) ApplyBatch(logs []*raft.Log) []any {
	for _, log := range logs {
		if m.broken == nil && log.Type == raft.LogCommand {
			if err := m.applyEntry(log); err != nil {
				m.broken = fmt.Errorf("cannot apply entry %d of the Raft log: %w", log.Index, err)
			}
		}
		if m.broken == nil {
			m.applied.Store(log.Index)
			m.sinceSnapshot.Add(int64(len(log.Data)) + entryOverhead)
		}
	}
	m.report(m.broken)
	return make([]any, len(logs))
}

func (m *machine) applyEntry(log *raft.Log) error {
	b, commands, err := decodeBatch(log.Data)
	if err != nil || b.number <= m.outcome(b.session).Number {
		return err
	}
	result := outcome{Number: b.number, Index: log.Index, Rejections: map[int]*Rejection{}}
	for i, command := range commands {
		if err := m.state.Apply(command); err != nil {
			rejection, ok := errors.AsType[*Rejection](err)
			if !ok {
				rejection = &Rejection{Reason: Invalid, Detail: err.Error()}
			}
			result.Rejections[i] = rejection
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.outcomes[b.session] = result
	if len(m.outcomes) > maxSessions {
		delete(m.outcomes, slices.MinFunc(slices.Collect(maps.Keys(m.outcomes)), func(a, b uint64) int {
			return cmp.Compare(m.outcomes[a].Index, m.outcomes[b].Index)
		}))
	}
	return checkVersion(m.state.Version(), m.maxVersion)
}

// machineSnapshot is stored as one line of JSON, followed by the tables. From version 2 on, compressedLine comes
// between them and the tables are compressed, since Raft's log waits while a snapshot is stored.
type machineSnapshot struct {
	Applied  uint64             `json:"applied"`
	Outcomes map[uint64]outcome `json:"outcomes"`
	tables   tables
	// size is where encode stores the size of the tables before compression.
	size *atomic.Int64
}

// compressedLine tells the first release that the snapshot's format is too new for it.
const compressedLine = `{"format":2}` + "\n"

// countingWriter and countingReader count the bytes that pass.
type (
	countingWriter struct {
		io.Writer
		bytes int64
	}
	countingReader struct {
		io.Reader
		bytes int64
	}
)

func (c *countingWriter) Write(p []byte) (int, error) {
	c.bytes += int64(len(p))
	return c.Writer.Write(p)
}

func (c *countingReader) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	c.bytes += int64(n)
	return n, err
}

func (m *machine) Snapshot() (raft.FSMSnapshot, error) {
	m.sinceSnapshot.Store(0)
	return m.snapshot(), m.broken
}

func (m *machine) snapshot() machineSnapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	return machineSnapshot{m.applied.Load(), maps.Clone(m.outcomes), m.state.snapshot(), &m.snapshotBytes}
}

func (s machineSnapshot) encode(w io.Writer) error {
	if err := json.NewEncoder(w).Encode(s); err != nil {
		return err
	}
	text := &countingWriter{Writer: w}
	defer func() { s.size.Store(text.bytes) }()
	if s.tables.cluster.Version == 1 {
		return s.tables.encode(text)
	}
	if _, err := io.WriteString(w, compressedLine); err != nil {
		return err
	}
	compressor, err := zstd.NewWriter(w,
		zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<20))
	if err != nil {
		return err
	}
	text.Writer = compressor
	return errors.Join(s.tables.encode(text), compressor.Close())
}

func (s machineSnapshot) Persist(sink raft.SnapshotSink) error { return s.encode(sink) }

func (machineSnapshot) Release() {}

func (m *machine) Restore(source io.ReadCloser) error {
	if m.broken == nil {
		m.broken = m.restore(bufio.NewReader(source))
	}
	m.report(m.broken)
	return m.broken
}

func (m *machine) restore(r *bufio.Reader) error {
	head := machineSnapshot{Outcomes: map[uint64]outcome{}}
	line, err := r.ReadBytes('\n')
	if err := cmp.Or(err, decodeStrictly(line, &head)); err != nil {
		return fmt.Errorf("read metadata snapshot: %w", err)
	}
	text := &countingReader{Reader: r}
	if next, _ := r.Peek(len(compressedLine)); string(next) == compressedLine {
		_, _ = r.Discard(len(compressedLine)) // It is in the buffer.
		decompressor, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return err
		}
		defer decompressor.Close()
		text.Reader = decompressor
	}
	if err := m.state.restore(text); err != nil {
		return err
	}
	m.snapshotBytes.Store(text.bytes)
	m.mu.Lock()
	defer m.mu.Unlock()
	clear(m.outcomes)
	maps.Copy(m.outcomes, head.Outcomes)
	m.applied.Store(head.Applied)
	m.sinceSnapshot.Store(0)
	return checkVersion(m.state.Version(), m.maxVersion)
}
