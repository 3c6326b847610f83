package admin

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strings"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/registry"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/broker/internal/txn"
	"github.com/weir/weir/dispatcher"
	"github.com/weir/weir/metadata"
)

// ownSubscriptionsPath is served to peers only.
const ownSubscriptionsPath = "/peer/subscriptions"

func subscriptionListRoutes() []route {
	return []route{
		{"GET /weir/v1/subscriptions", auth.Superuser, here(pageSubscriptions)},
		{"GET /weir/v1/namespaces/{tenant}/{namespace}/subscriptions", auth.Admin, here(pageSubscriptions)},
	}
}

// subscriptionRow describes a durable subscription. Its State is "loaded" or "idle", as its topic's is.
type subscriptionRow struct {
	Topic        naming.Topic `json:"topic"`
	Subscription string       `json:"subscription"`
	Owner        string       `json:"owner"`
	State        string       `json:"state"`
	// Backlog and Age are those of the metrics, and null while they aren't known.
	Backlog *int64   `json:"backlog"`
	Age     *float64 `json:"ageSeconds"`
	// Delayed counts the messages that are left out of the backlog because they aren't due.
	Delayed   int64  `json:"delayed"`
	Consumers int    `json:"consumers"`
	Reason    string `json:"reason,omitempty"`
}

// subscriptionOrders give the figure by which rows are sorted, highest first. Names break ties.
var subscriptionOrders = map[string]func(*subscriptionRow) float64{
	"name":    func(*subscriptionRow) float64 { return 0 },
	"backlog": func(s *subscriptionRow) float64 { return orInfinity(s.Backlog) },
	"age":     func(s *subscriptionRow) float64 { return orInfinity(s.Age) },
}

// orInfinity puts an unknown figure first, since it may be the worst.
func orInfinity[N int64 | float64](figure *N) float64 {
	if figure == nil {
		return math.Inf(1)
	}
	return float64(*figure)
}

// subscriptionQuery asks for a page of the subscriptions whose name or topic matches.
type subscriptionQuery struct {
	topics topicFilter
	paging[*subscriptionRow]
}

func (r *request) subscriptionQuery() (subscriptionQuery, error) {
	p, err := readPaging(r, subscriptionOrders, "name, backlog or age", func(a, b *subscriptionRow) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Subscription, b.Subscription))
	})
	search := strings.ToLower(strings.TrimSpace(r.query.Get("search")))
	return subscriptionQuery{topicFilter{r.query.Get("namespace"), search}, p}, err
}

// scope matches the topics that may have a matching subscription.
func (q subscriptionQuery) scope() topicFilter { return topicFilter{namespace: q.topics.namespace} }

func (q subscriptionQuery) matches(b registry.Backlog) bool {
	return q.topics.matches(string(b.Topic)) || strings.Contains(strings.ToLower(b.Subscription), q.topics.search)
}

// subscriptionPage is a page of the list, or one node's rows up to the end of that page.
type subscriptionPage struct {
	Node  string `json:"node,omitempty"`
	Total int    `json:"total"`
	// UnknownTopics counts the topics whose subscriptions are missing, because their owner doesn't answer or has yet
	// to visit them.
	UnknownTopics int                `json:"unknownTopics"`
	Rows          []*subscriptionRow `json:"subscriptions"`
}

func (r *request) ownSubscriptions(q subscriptionQuery) subscriptionPage {
	page, env, scope := subscriptionPage{Node: r.self}, r.Topics.Env(), q.scope()
	now := env.Clock.Now()
	add := func(b registry.Backlog, state string) {
		if b.Lag.Internal || !q.matches(b) {
			return
		}
		row := &subscriptionRow{Topic: b.Topic, Subscription: b.Subscription, Owner: r.self, State: state}
		if !b.Lag.Uncounted {
			row.Backlog = new(b.Lag.Due(now))
			row.Delayed = b.Lag.Messages - *row.Backlog
		}
		if age, known := b.Lag.Age(env); known {
			row.Age = new(math.Floor(age.Seconds()))
		}
		page.Total, page.Rows = page.Total+1, q.add(page.Rows, row)
	}
	ctx, cancel := context.WithTimeout(r.ctx, nodesTimeout/2)
	defer cancel()
	loaded := r.Topics.LoadedBacklogs(ctx, func(name naming.Topic) bool { return scope.matches(string(name)) },
		func(b registry.Backlog) { add(b, "loaded") })
	r.eachMatch(scope, r.isSelf, func(record *metadata.Topic, _ string) {
		if name := naming.Topic(record.Name); loaded[name] == nil && registry.MayHaveBacklog(record) {
			backlogs, known := r.Topics.UnloadedBacklogs(name)
			page.UnknownTopics += oneIf(!known)
			for _, b := range backlogs {
				add(b, "idle")
			}
		}
	})
	page.Rows = q.leading(page.Rows)
	explainRows(page.Rows, loaded)
	return page
}

// explainRows gives each row its consumers, and the reason why it is behind.
func explainRows(rows []*subscriptionRow, loaded map[naming.Topic]*topic.Topic) {
	stats := map[naming.Topic][]topic.SubscriptionStats{}
	transactions := map[naming.Topic]txn.TopicStats{}
	for _, row := range rows {
		if t := loaded[row.Topic]; t != nil && stats[row.Topic] == nil {
			stats[row.Topic], transactions[row.Topic] = t.Stats().Subscriptions, txn.StatsOf(t)
		}
		s := topic.SubscriptionStats{Backlog: 1, Stall: dispatcher.StallNoConsumer}
		if i, found := slices.BinarySearchFunc(stats[row.Topic], row.Subscription, compareSubscription); found {
			s = stats[row.Topic][i]
		}
		if t := loaded[row.Topic]; t != nil {
			row.Consumers = clientsOf(t, row.Subscription)
		}
		if row.Backlog != nil && *row.Backlog > 0 {
			row.Reason, _ = explainWithTransactions(row.Topic, s, transactions[row.Topic])
		}
	}
}

// clientsOf counts a JetStream consumer's waiting pulls too, which stats don't list.
func clientsOf(t *topic.Topic, subscription string) int {
	l := t.Lock()
	defer l.Unlock()
	if sub := l.Subscriptions.Get(subscription); sub != nil && sub.Sink() != nil {
		return sub.Sink().Clients()
	}
	return 0
}

func compareSubscription(s topic.SubscriptionStats, name string) int {
	return cmp.Compare(s.Name, name)
}

func peerSubscriptions(r *request) (any, error) {
	q, err := r.subscriptionQuery()
	if err != nil {
		return nil, err
	}
	return r.ownSubscriptions(q), nil
}

// pageSubscriptions asks each node once. It loads no topic.
func pageSubscriptions(r *request) (any, error) {
	q, err := queryInNamespace(r, r.subscriptionQuery)
	if err == nil && len(r.state.Nodes()) > 1 {
		err = r.state.RequireVersion(2, "listing the subscriptions of several nodes")
	}
	if err != nil {
		return nil, err
	}
	page, answered := subscriptionPage{Rows: []*subscriptionRow{}}, map[string]bool{}
	answers := askNodes[subscriptionPage](r, ownSubscriptionsPath+"?"+r.query.Encode())
	for _, answer := range append(answers, r.ownSubscriptions(q)) {
		answered[answer.Node] = true
		page.Total, page.UnknownTopics = page.Total+answer.Total, page.UnknownTopics+answer.UnknownTopics
		page.Rows = append(page.Rows, answer.Rows...)
	}
	r.eachMatch(q.scope(), func(owner string) bool { return !answered[owner] }, func(record *metadata.Topic, _ string) {
		page.UnknownTopics += oneIf(registry.MayHaveBacklog(record))
	})
	page.Rows = q.page(page.Rows)
	return page, nil
}
