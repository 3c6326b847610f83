package store

import (
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/weir/weir/broker/internal/vfs"
)

// group is a group as it was read back.
type group struct {
	groupHead
	path   string
	body   []byte
	intact []record
	damage []Damage
}

// replay is what the journal holds beyond the segments.
type replay struct {
	groups []group
	next   position
	damage []Damage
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
			r.lose("%s is missing", path)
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
		if found, err = scanGroups(found, f, path, generation, m.secret); err != nil {
			return nil, err
		}
	}
	if missing == 2 {
		return nil, fmt.Errorf("%s has no journal of store %s: name or mount the directory that has it", dir, m.identity)
	}
	if labels == 0 {
		r.lose("neither journal file in %s has a good header", dir)
	}
	r.relabel = r.relabel || labels < 2
	r.judge(found)
	return r, nil
}

func (r *replay) lose(format string, args ...any) {
	r.damage = append(r.damage, Damage{Cause: fmt.Sprintf(format, args...), AnyLedger: true})
}

func (r *replay) checkFile(f vfs.File, path string, m *manifest) (labelled bool, err error) {
	size, err := f.Size()
	if err != nil {
		return false, err
	} else if size < m.journalBytes {
		r.lose("%s has %d of its %d bytes", path, size, m.journalBytes)
	}
	l, err := readLabel(f)
	switch {
	case errors.Is(err, errDamaged):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("%s: %w", path, err)
	case l.identity != m.identity:
		return false, fmt.Errorf("%s belongs to store %s, but the data directory to %s: name this node's own journal directory",
			path, l.identity, m.identity)
	case l.cluster != "" && l.cluster != m.cluster:
		return false, fmt.Errorf("%s belongs to cluster %s, but the data directory to %q: name this node's own journal directory",
			path, l.cluster, m.cluster)
	case l.format > m.format:
		return false, fmt.Errorf("%s is in format %d, but the manifest in format %d: restore both from the same backup",
			path, l.format, m.format)
	}
	r.relabel = r.relabel || l.cluster != m.cluster || l.format != m.format
	return true, nil
}

// judge tells a torn tail from damage. Only the last group can be torn, since each was synced
// before the next began.
func (r *replay) judge(found []group) {
	for i, g := range found {
		if g.before != r.next.records {
			r.lose("%s lacks %d records before offset %d", g.path, int64(g.before-r.next.records), g.offset)
		}
		r.next = position{generation: g.generation, offset: g.offset, records: g.before}
		last := i == len(found)-1
		torn := last && len(g.damage) > 0
		// A group that a full disk refused stays behind if its generation ends there.
		refused := !last && g.records > 0 && found[i+1].before == g.before
		if !torn && !refused {
			r.groups, r.damage = append(r.groups, g), append(r.damage, g.damage...)
			r.next.offset, r.next.records = g.end(), g.before+uint64(g.records)
		}
	}
}

// scanGroups appends a generation's groups. It tries every block, to find those beyond any damage.
func scanGroups(groups []group, f vfs.File, path string, generation uint64, secret uint32) ([]group, error) {
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	var window []byte
	buffer := make([]byte, min(size, 256<<10))
	for offset := int64(firstGroup); offset < size; {
		if len(window) == 0 {
			n, err := f.ReadAt(buffer, offset)
			if err != nil && !errors.Is(err, io.EOF) {
				return nil, err
			}
			window = buffer[:n]
		}
		step := int64(blockSize)
		if h, ok := parseGroupHead(window, secret); ok && h.generation == generation && h.offset == offset {
			body, err := readAt(f, offset+groupHeadSize, min(int64(h.length), size-offset))
			if err != nil && !errors.Is(err, errDamaged) {
				return nil, err
			}
			groups, step = append(groups, parseGroup(h, path, body)), h.end()-offset
		}
		offset, window = offset+step, window[min(step, int64(len(window))):]
	}
	return groups, nil
}

func parseGroup(h groupHead, path string, body []byte) group {
	g := group{groupHead: h, path: path, body: body}
	cause := func() string { return fmt.Sprintf("%s is damaged in the group at offset %d", path, h.offset) }
	for range h.records {
		r, ok := parseRecord(body, h.salt)
		if !ok { // Without its envelope, there is no telling whose it was or where the next starts.
			g.damage = append(g.damage, Damage{Cause: cause(), AnyLedger: true})
			break
		}
		if r.entry == nil || r.entry.Verify() == nil {
			g.intact = append(g.intact, r)
		} else {
			g.damage = append(g.damage, Damage{Cause: cause(), Ledgers: []uint64{r.ledger}})
		}
		body = body[r.size():]
	}
	return g
}
