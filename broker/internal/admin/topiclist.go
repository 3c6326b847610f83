package admin

import (
	"strings"

	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/registry"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/txn"
	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// topicRow describes a topic. Its State is "loaded", "idle" if it isn't, or "unknown" if the owner doesn't answer.
type topicRow struct {
	Name        string  `json:"name"`
	Owner       string  `json:"owner"`
	State       string  `json:"state"`
	RateIn      float64 `json:"rateIn"`
	RateOut     float64 `json:"rateOut"`
	StoredBytes int64   `json:"storedBytes"`
	Producers   int     `json:"producers"`
	Consumers   int     `json:"consumers"`
	// Pulls counts the JetStream pulls that are waiting, from cluster version 2 on.
	Pulls int `json:"pulls,omitempty"`
	// The node that puts the page together sets these. For a partition, Partitions is how many its topic has.
	Partitions int  `json:"partitions,omitempty"`
	Stream     bool `json:"stream,omitempty"`
	// These are of the subscription that is furthest behind. Backlog is null while it isn't known.
	Backlog *int64 `json:"backlog"`
	Reason  string `json:"reason,omitempty"`
}

func (t *topicRow) knownBacklog() int64 {
	if t.Backlog == nil {
		return 0
	}
	return *t.Backlog
}

// topicOrders give the figure by which rows are sorted, highest first. Names break ties.
var topicOrders = map[string]func(*topicRow) float64{
	"name":    func(*topicRow) float64 { return 0 },
	"backlog": func(t *topicRow) float64 { return float64(t.knownBacklog()) },
	"rate":    func(t *topicRow) float64 { return t.RateIn + t.RateOut },
	"size":    func(t *topicRow) float64 { return float64(t.StoredBytes) },
}

// topicQuery asks for a page of the topics that match.
type topicQuery struct {
	topicFilter
	paging[*topicRow]
}

func (r *request) topicQuery() (topicQuery, error) {
	byName := func(a, b *topicRow) int { return strings.Compare(a.Name, b.Name) }
	p, err := readPaging(r, topicOrders, "name, backlog, rate or size", byName)
	return topicQuery{topicFilter{r.query.Get("namespace"), strings.ToLower(r.query.Get("search"))}, p}, err
}

// topicFilter matches the topics of a namespace whose names contain a text in lower case. Either may be empty.
type topicFilter struct{ namespace, search string }

func (q topicFilter) matches(name string) bool {
	if q.search == "" && q.namespace == "" {
		return true
	}
	text := name
	if !strings.Contains(q.search, "://") {
		_, text, _ = strings.Cut(name, "://") // or a search for "sist" would find all
	}
	return (q.namespace == "" || metadata.NamespaceOf(name) == q.namespace) &&
		strings.Contains(strings.ToLower(text), q.search)
}

// eachMatch visits the topics that match a filter and lie in a bundle whose owner is wanted.
func (r *request) eachMatch(q topicFilter, wanted func(owner string) bool, visit func(*metadata.Topic, string)) {
	for _, namespace := range r.state.Namespaces() {
		for _, bundle := range namespace.Bundles {
			if q.namespace != "" && q.namespace != namespace.Name || !wanted(bundle.Owner) {
				continue
			}
			for _, record := range r.state.TopicsIn(namespace.Name, bundle) {
				if q.matches(record.Name) {
					visit(record, bundle.Owner)
				}
			}
		}
	}
}

func (r *request) isSelf(node string) bool { return node == r.self }

// idleRow has what metadata alone says of a topic.
func idleRow(record *metadata.Topic, owner string) *topicRow {
	row := &topicRow{Name: record.Name, Owner: owner, State: "idle"}
	row.StoredBytes = ledger.List(record.Messages.Ledgers).BytesFrom(0)
	if !registry.MayHaveBacklog(record) {
		row.Backlog = new(int64)
	}
	return row
}

// nodeTopics holds one node's rows, up to the end of the page.
type nodeTopics struct {
	Node string      `json:"node"`
	Rows []*topicRow `json:"rows"`
}

// ownTopics leaves out the topics of which this node knows no more than metadata does.
func (r *request) ownTopics(q topicQuery) nodeTopics {
	var rows []*topicRow
	r.eachMatch(q.topicFilter, r.isSelf, func(record *metadata.Topic, _ string) {
		name := naming.Topic(record.Name)
		if t := r.Topics.Find(name); t != nil && t.Serving() {
			rows = q.add(rows, r.rowOf(t))
		} else if backlogs, known := r.Topics.UnloadedBacklogs(name); known && registry.MayHaveBacklog(record) {
			row := idleRow(record, r.self)
			row.Backlog = new(int64)
			for _, b := range backlogs {
				sub := topic.SubscriptionStats{Backlog: b.Messages, Stall: dispatcher.StallNoConsumer}
				row.noteBacklog(sub, txn.TopicStats{})
			}
			rows = q.add(rows, row)
		}
	})
	return nodeTopics{r.self, q.leading(rows)}
}

func (r *request) rowOf(t *topic.Topic) *topicRow {
	s, transactions := t.Stats(), txn.StatsOf(t)
	row := &topicRow{Name: string(s.Name), Owner: r.self, State: "loaded", Backlog: new(int64),
		RateIn: s.In.MessageRate, RateOut: s.Out.MessageRate, StoredBytes: s.StoredBytes, Producers: len(s.Producers)}
	for _, sub := range s.Subscriptions {
		row.Consumers += len(sub.Consumers)
		row.noteBacklog(sub, transactions)
	}
	if r.state.Version() >= 2 {
		u := t.Usage()
		row.Pulls = u.Clients - u.Producers - u.Consumers
	}
	return row
}

func (t *topicRow) noteBacklog(sub topic.SubscriptionStats, transactions txn.TopicStats) {
	if sub.Backlog > *t.Backlog {
		*t.Backlog = sub.Backlog
		t.Reason, _ = explainWithTransactions(naming.Topic(t.Name), sub, transactions)
	}
}

func peerTopics(r *request) (any, error) {
	q, err := r.topicQuery()
	if err != nil {
		return nil, err
	}
	return r.ownTopics(q), nil
}

// queryInNamespace reads the query of a list, and confines it to the namespace in the path, which must exist. A path
// without one lists all namespaces. The namespace replaces any in r.query, which is passed on to the other nodes.
func queryInNamespace[Q any](r *request, read func() (Q, error)) (Q, error) {
	r.query.Set("namespace", r.namespace)
	q, err := read()
	if err == nil && r.namespace != "" {
		_, err = r.Catalog.Namespace(r.namespace)
	}
	return q, err
}

// pageTopics takes the names from metadata and asks each node once for figures. It loads no topic.
func pageTopics(r *request) (any, error) {
	q, err := queryInNamespace(r, r.topicQuery)
	if err != nil {
		return nil, err
	}
	answers := append([]nodeTopics{r.ownTopics(q)},
		askNodes[nodeTopics](r, loadedTopicsPath+"?"+r.query.Encode())...)
	answered := map[string]bool{"": true} // a topic without an owner is idle
	byName := map[string]*topicRow{}
	for _, answer := range answers {
		answered[answer.Node] = true
		for _, row := range answer.Rows {
			byName[row.Name] = row
		}
	}
	rows, total := []*topicRow{}, 0
	r.eachMatch(q.topicFilter, func(string) bool { return true }, func(record *metadata.Topic, owner string) {
		row := byName[record.Name]
		if row == nil {
			row = idleRow(record, owner)
			if !answered[owner] {
				row.State = "unknown"
			}
		}
		row.Stream = record.Stream != nil
		if parent, index := metadata.SplitPartition(record.Name); index >= 0 {
			if p := r.state.PartitionedTopic(parent); p != nil {
				row.Partitions = p.Partitions
			}
		}
		rows, total = q.add(rows, row), total+1
	})
	return map[string]any{"total": total, "topics": q.page(rows)}, nil
}
