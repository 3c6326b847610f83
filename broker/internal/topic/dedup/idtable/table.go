package idtable

import (
	"cmp"
	"slices"
)

// Limits bound a table. A list may grow a quarter past its limit, and is then cut back to it.
type Limits struct {
	// Runs bounds the runs of consecutive ids of one producer.
	Runs int
	// Depth is how many runs may lie above a new id before the producer's ids count as unordered.
	Depth int
	// Marks bounds each of a producer's lists of checksums.
	Marks int
	// Items bounds the runs and checksums of all producers together. Each takes 16 bytes.
	Items int
	// Producers bounds the producers that are remembered though they are not attached.
	Producers int
}

// DefaultLimits are those of a topic.
var DefaultLimits = Limits{Runs: 100_000, Depth: 4000, Marks: 16_000, Items: 1_000_000, Producers: 10_000}

// LossKind is a way in which a table forgets something to stay within its limits.
type LossKind int

// The kinds of loss. Only RaisedFloor can cause a new message to be dropped.
const (
	// RaisedFloor counts the runs below a producer's new floor. The ids between them now count as stored.
	RaisedFloor LossKind = iota
	// ForgotIDs counts runs of ids.
	ForgotIDs
	// ForgotBatches counts checksums of batches and chunks.
	ForgotBatches
	// ForgotProducers counts producers.
	ForgotProducers
	// LossKinds is the number of kinds.
	LossKinds
)

// Table holds the producers of one topic.
type Table struct {
	// OnLoss, if set, is told what the table forgets. The name is empty if it concerns many producers.
	OnLoss func(kind LossKind, name string, count int)

	limits                     Limits
	names                      map[string]*name
	items, producers, attached int
	// textBytes is the length of all names and roles.
	textBytes int
	// hasRoles says that some name has had a role, here or in the records that were loaded.
	hasRoles bool
	// gaps are the sequences that the log is known to lack. The table has no ids from them.
	gaps runs
}

// name is all that is known of a producer name. One client at a time may have it attached.
type name struct {
	text string
	// roles has a producer for each role that has used the name. The last is the latest to attach.
	roles    []*Producer
	attached bool
	// seen is the sequence of the name's last frame, or -1.
	seen    int64
	highest highestIDs
	// loaded is what a load from format 1 found, under whatever role, and loadedLast is its highest id or -1.
	loaded     contents
	loadedLast int64
}

// NewTable returns an empty table.
func NewTable(limits Limits) *Table { return &Table{limits: limits, names: map[string]*name{}} }

func (t *Table) name(text string) *name {
	n := t.names[text]
	if n == nil {
		n = &name{text: text, seen: -1, highest: highestIDs{ID: -1, Reach: -1}, loadedLast: -1}
		t.names[text] = n
		t.textBytes += len(text)
	}
	return n
}

// Claim says that a role uses a name from now on, and returns their producer.
func (t *Table) Claim(text, role string) *Producer {
	n := t.name(text)
	t.hasRoles = t.hasRoles || role != ""
	p := &Producer{name: n, role: role, last: -1}
	if i := slices.IndexFunc(n.roles, func(p *Producer) bool { return p.role == role }); i >= 0 {
		p = n.roles[i]
		n.roles = slices.Delete(n.roles, i, i+1)
	} else {
		t.producers++
		t.textBytes += len(role)
	}
	n.roles = append(n.roles, p)
	return p
}

// Current returns the producer that claimed a name last. An unclaimed name has the empty role.
func (t *Table) Current(text string) *Producer {
	if n := t.names[text]; n != nil && len(n.roles) > 0 {
		return n.roles[len(n.roles)-1]
	}
	return t.Claim(text, "")
}

// Attach claims a name and keeps it from being forgotten. A new client, unlike one that reconnects, will go on
// from [Producer.Last]. If claimed is true, the caller must store the claim before it adds a frame. Otherwise a
// replay would attribute the producer's frames to another role.
func (t *Table) Attach(text, role string, newClient bool) (p *Producer, claimed bool) {
	if n := t.names[text]; n != nil && len(n.roles) > 0 {
		claimed = n.roles[len(n.roles)-1].role != role
	} else {
		claimed = role != "" || t.hasRoles
	}
	p = t.Claim(text, role)
	if !p.name.attached {
		p.name.attached = true
		t.attached++
	}
	if newClient {
		p.contents.endDoubt()
		p.name.loaded.endDoubt()
	}
	return p, claimed
}

// Detach undoes Attach. A name that has stored nothing is dropped.
func (t *Table) Detach(p *Producer) {
	n := p.name
	if n.attached {
		n.attached = false
		t.attached--
	}
	if n.seen < 0 {
		t.drop(n)
	}
}

func (t *Table) drop(n *name) {
	t.items -= n.items()
	t.producers -= len(n.roles)
	t.textBytes -= len(n.text)
	for _, p := range n.roles {
		t.textBytes -= len(p.role)
	}
	delete(t.names, n.text)
}

func (n *name) items() int {
	items := n.loaded.items()
	for _, p := range n.roles {
		items += p.items()
	}
	return items
}

// LimitProducers forgets the producers that have been silent longest, if there are too many. A client of a
// forgotten name counts from 0 again, so the caller must make sure that no later load replays the frames below
// the returned sequence.
func (t *Table) LimitProducers() (below int64, forgot bool) {
	if !overflows(t.producers-t.attached, t.limits.Producers) {
		return 0, false
	}
	var idle []*name
	for _, n := range t.names {
		if !n.attached {
			idle = append(idle, n)
		}
	}
	slices.SortFunc(idle, func(a, b *name) int {
		return cmp.Or(cmp.Compare(a.seen, b.seen), cmp.Compare(a.text, b.text))
	})
	before := t.producers
	for _, n := range idle {
		if t.producers-t.attached <= t.limits.Producers {
			break
		}
		t.drop(n)
		below = n.seen + 1
	}
	t.forgot(ForgotProducers, nil, before-t.producers)
	return below, t.producers < before
}

// limitItems shortens the longest lists if the table has too many items. It raises no floor, because a shortened
// list may cover fewer ids than its client has in flight, and a floor would drop the late ones.
func (t *Table) limitItems() {
	if overflows(t.items, t.limits.Items) {
		t.shortenTo(t.limits.Items)
	}
}

func (t *Table) shortenTo(items int) {
	runs, checksums := 0, 0
	for length := t.limits.Runs; t.items > items; length = length * 3 / 4 {
		t.items = 0
		for _, n := range t.names {
			checksums += n.loaded.keepLast(length)
			for _, p := range n.roles {
				runs += p.ids.keepLast(length)
				checksums += keepLast(&p.batches, length) + keepLast(&p.chunks, length) + p.contents.keepLast(length)
			}
			t.items += n.items()
		}
	}
	t.forgot(ForgotIDs, nil, runs)
	t.forgot(ForgotBatches, nil, checksums)
}

func (t *Table) forgot(kind LossKind, n *name, count int) {
	switch {
	case count == 0 || t.OnLoss == nil:
	case n == nil:
		t.OnLoss(kind, "", count)
	default:
		t.OnLoss(kind, n.text, count)
	}
}
