package metadata

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
)

const snapshotFormat = 1

// snapshotLine is one line of a snapshot, which is a stream of JSON objects so that neither
// side holds its whole text in memory. The first has Format and Cluster, and the last has End.
type snapshotLine struct {
	Format      int               `json:"format,omitempty"`
	Cluster     *cluster          `json:"cluster,omitempty"`
	Node        *nodeRecord       `json:"node,omitempty"`
	Tenant      *Tenant           `json:"tenant,omitempty"`
	Namespace   *Namespace        `json:"namespace,omitempty"`
	Topic       *Topic            `json:"topic,omitempty"`
	Partitioned *PartitionedTopic `json:"partitioned,omitempty"`
	Schemas     *schemaHistory    `json:"schemas,omitempty"`
	Tombstone   *tombstone        `json:"tombstone,omitempty"`
	End         bool              `json:"end,omitempty"`
}

// snapshot returns the tables as they are now; later commands don't touch the result.
func (s *State) snapshot() tables {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return tables{
		cluster:     s.cluster,
		nodes:       maps.Clone(s.nodes),
		tenants:     maps.Clone(s.tenants),
		namespaces:  maps.Clone(s.namespaces),
		topics:      maps.Clone(s.topics),
		partitioned: maps.Clone(s.partitioned),
		schemas:     maps.Clone(s.schemas),
		tombstones:  maps.Clone(s.tombstones),
	}
}

func (t tables) encode(w io.Writer) error {
	buffered := bufio.NewWriter(w)
	encoder := json.NewEncoder(buffered)
	var err error
	write := func(line snapshotLine) {
		if err == nil {
			err = encoder.Encode(line)
		}
	}
	write(snapshotLine{Format: snapshotFormat, Cluster: &t.cluster})
	eachSorted(t.nodes, func(v *Node) { write(snapshotLine{Node: (*nodeRecord)(v)}) })
	eachSorted(t.tenants, func(v *Tenant) { write(snapshotLine{Tenant: v}) })
	eachSorted(t.namespaces, func(v *Namespace) { write(snapshotLine{Namespace: v}) })
	eachSorted(t.topics, func(v *Topic) { write(snapshotLine{Topic: v}) })
	eachSorted(t.partitioned, func(v *PartitionedTopic) { write(snapshotLine{Partitioned: v}) })
	eachSorted(t.schemas, func(v *schemaHistory) { write(snapshotLine{Schemas: v}) })
	eachSorted(t.tombstones, func(v *tombstone) { write(snapshotLine{Tombstone: v}) })
	write(snapshotLine{End: true})
	if err != nil {
		return err
	}
	return buffered.Flush()
}

func eachSorted[T any](table map[string]*T, visit func(*T)) {
	for _, v := range sortedValues(table) {
		visit(v)
	}
}

// restore replaces the whole state with a snapshot's. After an error the state is as it was.
func (s *State) restore(r io.Reader) error {
	t, err := decodeTables(r)
	if err != nil {
		return fmt.Errorf("read metadata snapshot: %w", err)
	}
	used, index := derive(t)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noteDeletions(t)
	s.tables, s.usage, s.index = t, used, index
	s.resetFeeds()
	s.revisions.Nodes++
	s.revisions.Bundles++
	s.revisions.Catalog += 1 + uint64(len(t.topics))
	s.revisions.Settings++
	return nil
}

func decodeTables(r io.Reader) (tables, error) {
	lines := bufio.NewReader(r)
	text, err := lines.ReadBytes('\n')
	var head snapshotLine
	switch err := cmp.Or(err, decodeStrictly(text, &head)); {
	case err != nil:
		return tables{}, err
	case head.Format > snapshotFormat:
		return tables{}, fmt.Errorf("its format %d is from a newer version of Weir", head.Format)
	case head.Cluster == nil:
		return tables{}, errors.New("its header is missing")
	}
	t, shared, ended := emptyTables(), ensembles{}, false
	t.cluster = *head.Cluster
	err = eachLine(lines, func(line *snapshotLine) bool {
		ended = line.End
		return !ended && t.add(line, shared)
	})
	switch {
	case err != nil:
		return tables{}, fmt.Errorf("it is cut short, damaged or from a newer version of Weir: %w", err)
	case !ended:
		return tables{}, errors.New("it holds a record of an unknown kind")
	}
	return t, nil
}

// add puts the record of a line into its table, and reports false if the line has none.
func (t tables) add(line *snapshotLine, shared ensembles) bool {
	switch {
	case line.Node != nil:
		t.nodes[line.Node.Name] = (*Node)(line.Node)
	case line.Tenant != nil:
		t.tenants[line.Tenant.Name] = line.Tenant
	case line.Namespace != nil:
		t.namespaces[line.Namespace.Name] = line.Namespace
	case line.Topic != nil:
		shared.compact(&line.Topic.Messages)
		shared.compact(&line.Topic.State)
		t.topics[line.Topic.Name] = line.Topic
	case line.Partitioned != nil:
		t.partitioned[line.Partitioned.Name] = line.Partitioned
	case line.Schemas != nil:
		for _, version := range line.Schemas.Versions {
			line.Schemas.versionBytes += version.size()
		}
		t.schemas[line.Schemas.Topic] = line.Schemas
	case line.Tombstone != nil:
		t.tombstones[line.Tombstone.Name] = line.Tombstone
	default:
		return false
	}
	return true
}
