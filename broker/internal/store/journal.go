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
	// The journal is filled fillBytes at a time, up to aheadBytes past its last group.
	fillBytes  = 256 << 10
	aheadBytes = 1 << 20
)

var zeroBlock [blockSize]byte

func zeros(blocks int64) [][]byte { return slices.Repeat([][]byte{zeroBlock[:]}, int(blocks)) }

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

	envelopes, contents []byte
	vectors             [][]byte
}

func journalPath(dir string, n int) string { return filepath.Join(dir, fmt.Sprintf("journal-%d", n)) }

// commit writes records as one group and syncs it. After an error the position stays, so the next
// group replaces whatever reached the disk.
func (j *journal) commit(records []record) error {
	j.salt++
	head := groupHead{
		format: j.format, salt: j.salt, generation: j.generation, offset: j.offset, before: j.records,
		records: uint32(len(records)),
	}
	for _, r := range records {
		head.length += uint32(r.size())
	}
	if j.format != Format1 {
		j.contents = appendContents(j.contents[:0], records)
		head.contentsLength, head.contentsChecksum = uint32(len(j.contents)), checksum(head.salt, j.contents)
	}
	b := head.append(j.envelopes[:0], j.secret)
	vectors := append(j.vectors[:0], b, j.contents)
	for _, r := range records {
		b = r.appendEnvelope(b, head.salt)
		vectors = append(vectors, b[len(b)-envelopeSize:], r.entry)
	}
	vectors = append(vectors, zeroBlock[:head.end()-j.offset-head.front()-int64(head.length)-head.back()])
	if j.format != Format1 {
		vectors = append(vectors, j.contents, vectors[0])
	}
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

// rewrite writes a group that was read back again, with its head mended, and syncs it.
func (j *journal) rewrite(g group) error {
	f, head := j.files[g.generation%2], g.append(nil, j.secret)
	contents := make([]byte, g.contentsLength)
	copy(contents, g.contents)
	if err := f.Write(g.offset, head, contents, g.body); err != nil {
		return err
	}
	if g.format != Format1 {
		// A full disk may have cut the group short, and it can be read without its second copies.
		if err := f.Write(g.end()-g.back(), contents, head); err != nil && !vfs.IsFull(err) {
			return err
		}
	}
	return f.Sync()
}

// fillAhead writes zeros after a small group, where the file may be sparse. A sync that has to allocate blocks
// takes about twice as long, and this way one sync allocates them for many groups. The blocks that are
// allocated ahead also let acks and takeovers go on when something else has filled the disk to the last byte.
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

// extend makes both files at least size bytes long, with holes, and syncs them. If a file is long enough it
// rewrites the last byte, since a failed sync may have left the file's size in the system's cache only.
func (j *journal) extend(size int64) error {
	for _, f := range j.files {
		last := make([]byte, 1)
		if have, err := f.Size(); err != nil {
			return err
		} else if have >= size {
			if last, err = readAt(f, size-1, 1); vfs.IsUnreadable(err) {
				continue // The next start finds the bad block, unless a group has replaced it by then.
			} else if err != nil {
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
	data := wholeBlocks(frame(journalMagic, s.savedFormat, e))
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

// growJournal makes the files longer. The manifest records it before anything is written to the new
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
