package metadata

import (
	"encoding/base64"
	"encoding/json"
	"reflect"
	"unicode/utf8"
)

// usage measures what clients have put into a State. It is derived from the tables, and the setters below keep it
// up to date, so that checking a limit needs no pass over the tables.
type usage struct {
	// bytes is the sum of the records' sizes, and schemaBytes the schemas' part of it, by namespace.
	bytes       int64
	schemaBytes map[string]int64
	// partitions counts the topics that are named as partitions of each name, and so use its schemas.
	partitions map[string]int
	// schemasWithoutTopic holds the names of the schema histories that no topic uses.
	schemasWithoutTopic map[string]struct{}
}

// A record's size is at least what it takes in a snapshot, not counting ledger lists. These constants are the parts
// of a size that don't depend on the record's strings.
const (
	recordOverhead = 128
	// itemOverhead is for a string in a list or a map, which takes more in memory than in JSON.
	itemOverhead = 24
	// Each policy that is set counts as policySize, and all of a record together as policiesSize at most.
	policySize     = 128
	policiesSize   = 2048
	streamOverhead = 512
	// namespaceOverhead has room for all policies and bundles, so that setting or splitting one adds nothing.
	namespaceOverhead = policiesSize + MaxBundles*150
)

// textSize returns the most bytes that encoding/json makes of a text.
func textSize(text string) int64 {
	size := len(text)
	for _, r := range text {
		switch {
		case r == '"' || r == '\\':
			size++
		case r < ' ' || r == '<' || r == '>' || r == '&' || r == '\u2028' || r == '\u2029' || r == utf8.RuneError:
			size += len(`\u0000`) - 1
		}
	}
	return int64(size)
}

func listSize[T ~string](texts ...T) (size int64) {
	for _, text := range texts {
		size += itemOverhead + textSize(string(text))
	}
	return size
}

func mapSize(m map[string]string) (size int64) {
	for key, value := range m {
		size += listSize(key, value)
	}
	return size
}

func (p Policies) size() int64 {
	if p == (Policies{}) {
		return 0
	}
	size, fields := int64(0), reflect.ValueOf(p)
	for i := range fields.NumField() {
		if !fields.Field(i).IsNil() {
			size += policySize
		}
	}
	return min(size, policiesSize)
}

// The size of a nil record is 0.

func (t *Tenant) size() int64 {
	if t == nil {
		return 0
	}
	return recordOverhead + textSize(t.Name) + listSize(t.AdminRoles...)
}

func (n *Namespace) size() int64 {
	if n == nil {
		return 0
	}
	return namespaceOverhead + textSize(n.Name) + grantsSize(n.Grants) + mapSize(n.Properties)
}

func (t *Topic) size() int64 {
	if t == nil {
		return 0
	}
	return recordOverhead + textSize(t.Name) + mapSize(t.Properties) + grantsSize(t.Grants) +
		t.Policies.size() + t.Stream.size()
}

func (p *PartitionedTopic) size() int64 {
	if p == nil {
		return 0
	}
	return recordOverhead + textSize(p.Name) + mapSize(p.Properties) + grantsSize(p.Grants) + p.Policies.size()
}

func (s *Stream) size() int64 {
	if s == nil {
		return 0
	}
	size := mapSize(s.Metadata) + listSize(s.Subjects...) +
		listSize(s.Name, s.Description, s.Storage, string(s.Retention), string(s.Discard))
	if s.Version() > 1 {
		// These settings nest deeply, and sources alone may take a MiB, so they are measured as they are stored.
		text, _ := json.Marshal(s.StreamConfig) // A command that can't be encoded is refused anyway.
		size = max(size, int64(len(text)))
	}
	return streamOverhead + size
}

func (s Schema) size() int64 {
	return recordOverhead + textSize(s.Name) + int64(base64.StdEncoding.EncodedLen(len(s.Data))) + mapSize(s.Properties)
}

func (h *schemaHistory) size() int64 {
	if h == nil {
		return 0
	}
	return recordOverhead + textSize(h.Topic) + h.versionBytes
}

// replace puts a record into its table, or for nil removes it, and returns the change in size.
func replace[T any, Record interface {
	*T
	size() int64
}](table map[string]*T, name string, record Record) int64 {
	change := record.size() - Record(table[name]).size()
	if record == nil {
		delete(table, name)
	} else {
		table[name] = record
	}
	return change
}

// addTo changes a count, and deletes it if it reaches 0.
func addTo[N int | int64](counts map[string]N, key string, change N) {
	counts[key] += change
	if counts[key] == 0 {
		delete(counts, key)
	}
}

// Every change to a record's size goes through one of these setters. Nil deletes the record.

func (s *State) setTenant(name string, t *Tenant) { s.usage.bytes += replace(s.tenants, name, t) }

func (s *State) setNamespace(name string, n *Namespace) {
	s.reportNamespace(name, n)
	s.usage.bytes += replace(s.namespaces, name, n)
}

// editNamespace replaces a namespace with a copy that the caller may change, as edit does, and tells the feeds.
func (s *State) editNamespace(name string) *Namespace {
	copied := *s.namespaces[name]
	s.setNamespace(copied.Name, &copied)
	return &copied
}

func (s *State) setTopic(name string, t *Topic) {
	before, old := len(s.topics), s.topics[name]
	if t != nil {
		name = t.Name // so that the table's key shares its bytes
	}
	what := TopicSettings
	if old.stream() != t.stream() {
		what |= TopicStreams
	}
	if t == nil {
		what |= TopicLogs
	}
	s.reportTopic(what, name, t)
	s.index.replace(name, old, t)
	s.usage.bytes += replace(s.topics, name, t)
	parent, index := SplitPartition(name)
	if index >= 0 {
		addTo(s.usage.partitions, parent, len(s.topics)-before)
	}
	s.recountSchemas(parent)
}

func (s *State) setPartitioned(name string, p *PartitionedTopic) {
	s.usage.bytes += replace(s.partitioned, name, p)
	for i := 0; p != nil && len(s.feeds) > 0 && i < p.Partitions; i++ {
		partition := PartitionName(name, i)
		s.reportTopic(TopicSettings, partition, s.topics[partition])
	}
}

func (s *State) setSchemas(topic string, h *schemaHistory) {
	change := replace(s.schemas, topic, h)
	s.usage.bytes += change
	addTo(s.usage.schemaBytes, NamespaceOf(topic), change)
	s.recountSchemas(topic)
}

// usesSchemas reports whether some topic would use the schemas that are kept under a name.
func (s *State) usesSchemas(name string) bool {
	_, index := SplitPartition(name) // a partition uses those of its parent
	return index < 0 && s.topics[name] != nil || s.usage.partitions[name] > 0
}

func (s *State) recountSchemas(name string) {
	if s.schemas[name] != nil && !s.usesSchemas(name) {
		s.usage.schemasWithoutTopic[name] = struct{}{}
	} else {
		delete(s.usage.schemasWithoutTopic, name)
	}
}

// derive computes the usage and the index of tables from scratch.
func derive(t tables) (usage, topicIndex) {
	s := &State{tables: emptyTables(), index: newTopicIndex(), usage: usage{
		schemaBytes: map[string]int64{}, partitions: map[string]int{}, schemasWithoutTopic: map[string]struct{}{},
	}}
	s.topics = make(map[string]*Topic, len(t.topics))
	setAll(t.tenants, s.setTenant)
	setAll(t.namespaces, s.setNamespace)
	setAll(t.topics, s.setTopic)
	setAll(t.partitioned, s.setPartitioned)
	setAll(t.schemas, s.setSchemas)
	return s.usage, s.index
}

func setAll[T any](table map[string]*T, set func(string, *T)) {
	for name, record := range table {
		set(name, record)
	}
}
