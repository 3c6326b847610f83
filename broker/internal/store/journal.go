package store

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/weir/weir/broker/internal/vfs"
)

const (
	// blockSize aligns groups, so that writing one never touches the blocks of another.
	blockSize = 4096
	// firstGroup is where groups start. The block before it holds the file's frame.
	firstGroup = blockSize
	// groupHeadSize is a checksum (4 bytes) and the fields of groupHead.
	groupHeadSize = 40
	// The journal is filled fillBytes at a time, up to aheadBytes past its last group.
	fillBytes  = 256 << 10
	aheadBytes = 1 << 20
)

var zeroBlock [blockSize]byte

func zeros(blocks int64) [][]byte { return slices.Repeat([][]byte{zeroBlock[:]}, int(blocks)) }

// groupHead starts a group: the records of one write and one sync. A group is written only once all
// before it is synced, so a good head vouches for every earlier offset and generation.
type groupHead struct {
	// salt is the group's own, so no record left by an earlier write can pass for one of it.
	salt       uint32
	generation uint64
	offset     int64
	// before counts the records of all earlier groups, so a reader can tell whether it missed any.
	before          uint64
	records, length uint32
}

func (h groupHead) end() int64 {
	return (h.offset + groupHeadSize + int64(h.length) + blockSize - 1) / blockSize * blockSize
}

func (h groupHead) append(b []byte, secret uint32) []byte {
	start := len(b)
	b = le.AppendUint32(le.AppendUint32(b, 0), h.salt)
	b = le.AppendUint64(le.AppendUint64(le.AppendUint64(b, h.generation), uint64(h.offset)), h.before)
	b = le.AppendUint32(le.AppendUint32(b, h.records), h.length)
	le.PutUint32(b[start:], checksum(secret, b[start+4:]))
	return b
}

func parseGroupHead(b []byte, secret uint32) (h groupHead, ok bool) {
	if len(b) < groupHeadSize || le.Uint32(b) != checksum(secret, b[4:groupHeadSize]) {
		return h, false
	}
	return groupHead{
		salt: le.Uint32(b[4:]), generation: le.Uint64(b[8:]), offset: int64(le.Uint64(b[16:])),
		before: le.Uint64(b[24:]), records: le.Uint32(b[32:]), length: le.Uint32(b[36:]),
	}, true
}

// position is where the next group goes.
type position struct {
	generation uint64
	offset     int64
	records    uint64
}

// journal is two files that generations take in turn. Only the writer uses it once the store is open.
type journal struct {
	position
	format Format
	files  [2]vfs.File
	size   int64
	secret uint32
	salt   uint32
	// filled is how far each file is known to have no holes.
	filled [2]int64

	envelopes []byte
	vectors   [][]byte
}

func journalPath(dir string, n int) string { return filepath.Join(dir, fmt.Sprintf("journal-%d", n)) }

// commit writes records, which take length bytes, as one group and syncs it. After an error the
// position stays, so the next group replaces whatever reached the disk.
func (j *journal) commit(records []record, length int64) error {
	j.salt++
	head := groupHead{
		salt: j.salt, generation: j.generation, offset: j.offset, before: j.records,
		records: uint32(len(records)), length: uint32(length),
	}
	b := head.append(j.envelopes[:0], j.secret)
	vectors := append(j.vectors[:0], b)
	for _, r := range records {
		b = r.appendEnvelope(b, head.salt)
		vectors = append(vectors, b[len(b)-envelopeSize:], r.entry)
	}
	vectors = append(vectors, zeroBlock[:head.end()-j.offset-groupHeadSize-length])
	err := j.fillAhead(head)
	if err == nil {
		err = writeSynced(j.files[j.generation%2], j.offset, vectors...)
	}
	clear(vectors)
	j.envelopes, j.vectors = b, vectors
	if err == nil {
		j.offset, j.records = head.end(), j.records+uint64(len(records))
	}
	return err
}

// fillAhead writes zeros after a small group that may be in a hole. A sync that has to allocate blocks
// takes about twice as long, and this way one sync does it for many groups. The blocks that it keeps
// ahead also let acks and takeovers go on when something else has filled the disk to the last byte.
func (j *journal) fillAhead(h groupHead) error {
	filled := &j.filled[j.generation%2]
	*filled = max(*filled, h.end())
	ahead := min(aheadBytes, j.size/8)
	blocks := (min(h.end()+ahead, j.size) - *filled) / blockSize
	if h.length > fillBytes/8 || blocks <= 0 || blocks*blockSize < min(fillBytes, ahead/4) {
		return nil
	}
	from := *filled
	*filled += blocks * blockSize
	if err := j.files[j.generation%2].Write(from, zeros(blocks)...); !vfs.IsFull(err) {
		return err
	}
	return nil
}

// extend makes both files at least size bytes long, with holes, and syncs them. It writes again what
// it finds at the end, in case that is the work of a sync that failed.
func (j *journal) extend(size int64) error {
	for _, f := range j.files {
		last := make([]byte, 1)
		if have, err := f.Size(); err != nil {
			return err
		} else if have >= size {
			if last, err = readAt(f, size-1, 1); err != nil {
				return err
			}
		}
		if err := writeSynced(f, size-1, last); err != nil {
			return err
		}
	}
	return nil
}

// label says whose a journal file is, and the newest format that its groups may have.
type label struct {
	identity, cluster string
	format            Format
}

// labelJournal writes the label to both files of j, from the manifest as it stands.
func (s *Store) labelJournal(j *journal) error {
	s.saving.Lock()
	defer s.saving.Unlock()
	var e encoder
	s.mu.Lock()
	e.string(s.identity)
	e.string(s.m.cluster)
	data := frame(journalMagic, s.savedFormat, e)
	s.mu.Unlock()
	for _, f := range j.files {
		if err := writeSynced(f, 0, data); err != nil {
			return err
		}
	}
	return nil
}

func readLabel(f vfs.File) (label, error) {
	body, format, err := readFrame(f, journalMagic)
	if err != nil {
		return label{}, err
	}
	d := decoder{rest: body}
	l := label{identity: d.string(), cluster: d.string(), format: format}
	return l, d.end()
}

// growJournal makes the files longer. The manifest hears of it before anything is written to the new
// part, so a file that is shorter than the manifest says has lost something.
func (s *Store) growJournal(size int64) error {
	if err := s.journal.extend(size); err != nil {
		return err
	}
	s.mu.Lock()
	s.m.journalBytes = size
	s.mu.Unlock()
	if err := s.saveManifest(); err != nil {
		return err
	}
	s.journal.size = size
	return nil
}
