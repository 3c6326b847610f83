package store

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/weir/weir/broker/internal/vfs"
)

// replay is what the journal holds beyond the segments.
type replay struct {
	groups []group
	next   position
	damage []Damage
	// torn is the bad records of the last group, if it has any.
	torn *Damage
	// flaws are faults that lost nothing.
	flaws []Damage
	// unreadable has the offsets of the bad blocks of each file.
	unreadable [2][]int64
	// relabel is set if a file's label is damaged or out of date, which loses nothing.
	relabel bool
}

// readJournal reads the two generations that may follow the last one flushed. It changes nothing.
func readJournal(fsys vfs.FS, dir string, m *manifest) (*replay, error) {
	r := &replay{next: position{generation: m.flushed + 1, offset: firstGroup, records: m.records}}
	var found []group
	missing, labels := 0, 0
	for ahead := range uint64(2) {
		generation := m.flushed + 1 + ahead
		path := journalPath(dir, int(generation%2))
		f, err := fsys.Open(path)
		if errors.Is(err, fs.ErrNotExist) {
			missing++
			r.addDamage("%s is missing", path)
			continue
		} else if err != nil {
			return nil, err
		}
		defer f.Close()
		labelled, err := r.checkFile(f, path, m)
		if err != nil {
			return nil, err
		} else if labelled {
			labels++
		}
		scan := groupScan{file: f, path: path, generation: generation, secret: m.secret}
		if found, err = scan.run(found); err != nil {
			return nil, err
		}
		if len(scan.unreadable) > 0 { // Any block could have held the last group.
			r.unreadable[generation%2] = slices.Compact(slices.Sorted(slices.Values(scan.unreadable)))
			r.addDamage("%s can't be read at offset %d", path, scan.unreadable[0])
		}
	}
	if missing == 2 {
		return nil, fmt.Errorf("%s has no journal of store %s: name or mount the directory that has it",
			dir, m.identity)
	}
	if labels == 0 {
		r.addDamage("neither journal file in %s has a good header", dir)
	}
	r.relabel = r.relabel || labels < 2
	r.classify(found)
	return r, nil
}

func (r *replay) addDamage(format string, args ...any) {
	r.damage = append(r.damage, Damage{Cause: fmt.Sprintf(format, args...), AnyLedger: true})
}

func (r *replay) checkFile(f vfs.File, path string, m *manifest) (labelled bool, err error) {
	size, err := f.Size()
	if err != nil {
		return false, err
	} else if size < m.journalBytes {
		r.addDamage("%s has %d of its %d bytes", path, size, m.journalBytes)
	}
	l, err := readLabel(f)
	switch {
	case errors.Is(err, errDamaged):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("%s: %w", path, err)
	case l.identity != m.identity:
		return false, fmt.Errorf("%s belongs to store %s, but the data directory to %s: "+
			"name this node's own journal directory", path, l.identity, m.identity)
	case l.cluster != "" && l.cluster != m.cluster:
		return false, fmt.Errorf("%s belongs to cluster %s, but the data directory to %q: "+
			"name this node's own journal directory", path, l.cluster, m.cluster)
	case l.format > m.format:
		return false, fmt.Errorf("%s is in format %d, but the manifest in format %d: restore both from the same backup",
			path, l.format, m.format)
	}
	r.relabel = r.relabel || l.cluster != m.cluster || l.format != m.format
	return true, nil
}

// classify tells a torn tail from damage. Only the last group can be torn, since each was synced
// before the next began.
func (r *replay) classify(found []group) {
	for i, g := range found {
		if g.before != r.next.records {
			r.addDamage("%s lacks %d records before offset %d", g.path, int64(g.before-r.next.records), g.offset)
		}
		r.next = position{generation: g.generation, offset: g.offset, records: g.before}
		last := i == len(found)-1
		switch {
		case !last && g.records > 0 && found[i+1].before == g.before:
			continue // A group that was refused or dropped stays behind if its generation ends there.
		case g.bad != nil && last:
			r.torn = g.bad
			r.torn.Cause = fmt.Sprintf("the last group of %s, at offset %d, is torn or damaged", g.path, g.offset)
			if len(g.intact) == 0 {
				continue // The next group takes its place.
			}
		case g.bad != nil:
			r.damage = append(r.damage, *g.bad)
		case g.flawed:
			cause := fmt.Sprintf("%s has a bad head in the group at offset %d, whose records are intact",
				g.path, g.offset)
			r.flaws = append(r.flaws, Damage{Cause: cause})
		}
		r.groups = append(r.groups, g)
		r.next.offset, r.next.records = g.end(), g.before+uint64(g.records)
	}
}

// mustFlush reports whether the journal has bad records that the next group would not replace. Then it
// must be written out to a segment before it is used again.
func (r *replay) mustFlush() bool {
	return len(r.damage) > 0 || len(r.groups) > 0 && r.groups[len(r.groups)-1].bad != nil
}

// groupScan finds the groups of one generation.
type groupScan struct {
	file       vfs.File
	path       string
	generation uint64
	secret     uint32
	unreadable []int64
}

// run appends the groups. It tries every block, to find those beyond any damage.
func (s *groupScan) run(groups []group) ([]group, error) {
	size, err := s.file.Size()
	if err != nil {
		return nil, err
	}
	var window []byte
	buffer := make([]byte, min(size, 256<<10))
	expected := int64(firstGroup)
	for offset := expected; offset < size; {
		if len(window) == 0 {
			if window, err = s.read(offset, buffer); err != nil {
				return nil, err
			}
		}
		step := int64(blockSize)
		if h, ok := s.headIn(window[:min(blockSize, len(window))], offset, expected); ok {
			data, err := s.read(h.offset, make([]byte, min(h.end(), size)-h.offset))
			if err != nil {
				return nil, err
			}
			groups, step, expected = append(groups, parseGroup(h, s.path, data, s.secret)), h.end()-offset, h.end()
		}
		offset, window = offset+step, window[min(step, int64(len(window))):]
	}
	return groups, nil
}

// headIn returns the head of a group that starts or ends with the block at offset. The groups found so
// far end at expected, so one that starts before that has been replaced.
func (s *groupScan) headIn(block []byte, offset, expected int64) (groupHead, bool) {
	h, ok := parseGroupHead(block, s.secret)
	if !ok && offset == expected {
		h, ok = correctGroupHead(block, s.secret)
	}
	if ok && h.generation == s.generation && h.offset == offset {
		return h, true
	}
	if len(block) < blockSize {
		return h, false
	}
	h, ok = parseGroupHead(block[blockSize-headSize2:], s.secret)
	endsHere := expected <= h.offset && h.offset <= offset && h.end() == offset+blockSize
	return h, ok && h.generation == s.generation && endsHere
}

// read returns what there is of a range, and notes the blocks that can't be read.
func (s *groupScan) read(offset int64, buffer []byte) ([]byte, error) {
	data, err := readInto(s.file, offset, buffer)
	if bad, ok := errors.AsType[*unreadableError](err); ok {
		s.unreadable = append(s.unreadable, bad.offsets...)
	}
	if errors.Is(err, errDamaged) {
		err = nil
	}
	return data, err
}
