package admin

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

const maxTopicsPage = 1000

// topicRow has figures only if State is "loaded". The other states are "idle", and "unknown" when
// the owner doesn't answer.
type topicRow struct {
	Name        string  `json:"name"`
	Owner       string  `json:"owner"`
	State       string  `json:"state"`
	RateIn      float64 `json:"rateIn"`
	RateOut     float64 `json:"rateOut"`
	StoredBytes int64   `json:"storedBytes"`
	Producers   int     `json:"producers"`
	Consumers   int     `json:"consumers"`
	// These are of the subscription that is furthest behind.
	Backlog int64  `json:"backlog"`
	Reason  string `json:"reason,omitempty"`
}

// topicOrders give the figure by which rows are sorted, highest first. Names break ties.
var topicOrders = map[string]func(*topicRow) float64{
	"name":    func(*topicRow) float64 { return 0 },
	"backlog": func(t *topicRow) float64 { return float64(t.Backlog) },
	"rate":    func(t *topicRow) float64 { return t.RateIn + t.RateOut },
	"size":    func(t *topicRow) float64 { return float64(t.StoredBytes) },
}

// topicQuery asks for the rows [from, to) of the topics that match.
type topicQuery struct {
	namespace, search string
	order             func(*topicRow) float64
	from, to          int
}

func (r *request) topicQuery() (topicQuery, error) {
	offset, offsetErr := r.queryNumber("offset", 0, 0, math.MaxInt32)
	limit, err := r.queryNumber("limit", 50, 1, maxTopicsPage)
	order := topicOrders[cmp.Or(r.query.Get("sort"), "name")]
	if order == nil {
		err = badRequest("sort is %.100q; it must be name, backlog, rate or size", r.query.Get("sort"))
	}
	search := strings.ToLower(r.query.Get("search"))
	return topicQuery{r.query.Get("namespace"), search, order, int(offset), int(offset + limit)}, cmp.Or(offsetErr, err)
}

func (q topicQuery) matches(name string) bool {
	text := name
	if !strings.Contains(q.search, "://") {
		_, text, _ = strings.Cut(name, "://") // or a search for "sist" would find all
	}
	return (q.namespace == "" || metadata.NamespaceOf(name) == q.namespace) &&
		strings.Contains(strings.ToLower(text), q.search)
}

// leading returns the rows up to the end of the page.
func (q topicQuery) leading(rows []*topicRow) []*topicRow {
	slices.SortFunc(rows, func(a, b *topicRow) int {
		return cmp.Or(cmp.Compare(q.order(b), q.order(a)), strings.Compare(a.Name, b.Name))
	})
	return rows[:min(q.to, len(rows))]
}

// nodeTopics holds a node's leading rows, among which are all that it has on the page.
type nodeTopics struct {
	Node string      `json:"node"`
	Rows []*topicRow `json:"rows"`
}

func (r *request) loadedTopics(q topicQuery) nodeTopics {
	var rows []*topicRow
	for _, t := range r.Topics.Loaded() {
		if q.matches(string(t.Name())) {
			rows = append(rows, r.rowOf(t.Stats()))
		}
	}
	return nodeTopics{r.self, q.leading(rows)}
}

func (r *request) rowOf(s topic.Stats) *topicRow {
	row := &topicRow{Name: string(s.Name), Owner: r.self, State: "loaded",
		RateIn: s.In.MessageRate, RateOut: s.Out.MessageRate, StoredBytes: s.StoredBytes, Producers: len(s.Producers)}
	for _, sub := range s.Subscriptions {
		row.Consumers += len(sub.Consumers)
		if sub.Backlog > row.Backlog {
			row.Backlog = sub.Backlog
			row.Reason, _ = explainStall(sub)
		}
	}
	return row
}

func peerTopics(r *request) (any, error) {
	q, err := r.topicQuery()
	if err != nil {
		return nil, err
	}
	return r.loadedTopics(q), nil
}

// pageTopics takes the names from metadata and asks each node once for figures. It loads no topic.
func pageTopics(r *request) (any, error) {
	r.query.Set("namespace", r.namespace)
	q, err := r.topicQuery()
	if err == nil && r.namespace != "" {
		_, err = r.Catalog.Namespace(r.namespace)
	}
	if err != nil {
		return nil, err
	}
	answers := append([]nodeTopics{r.loadedTopics(q)},
		askNodes[nodeTopics](r, loadedTopicsPath+"?"+r.query.Encode())...)
	answered := map[string]bool{"": true} // a topic without an owner is idle
	byName := map[string]*topicRow{}
	for _, answer := range answers {
		answered[answer.Node] = true
		for _, row := range answer.Rows {
			byName[row.Name] = row
		}
	}
	rows := []*topicRow{}
	for _, record := range r.state.Topics(r.namespace) {
		if !q.matches(record.Name) {
			continue
		}
		row := byName[record.Name]
		if row == nil {
			bundle, _ := r.state.BundleOf(record.Name)
			row = &topicRow{Name: record.Name, Owner: bundle.Owner, State: "idle"}
			if !answered[bundle.Owner] {
				row.State = "unknown"
			}
		}
		rows = append(rows, row)
	}
	return map[string]any{"total": len(rows), "topics": q.leading(rows)[min(q.from, len(rows)):]}, nil
}
