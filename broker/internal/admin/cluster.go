package admin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

// clusterName is what Pulsar's tools are told. They assume this one unless they are configured.
const clusterName = "standalone"

func live(*request) (any, error) { return text(http.StatusOK, "ok"), nil }

func ready(r *request) (any, error) {
	if err := r.Ready(); err != nil {
		return nil, failure(http.StatusServiceUnavailable, "%s", strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	return text(http.StatusOK, "ok"), nil
}

type clusterReport struct {
	ID string `json:"id"`
	// Node is the one that answered: the report is its view.
	Node            string               `json:"node"`
	Leader          string               `json:"leader"`
	Healthy         bool                 `json:"healthy"`
	Problems        []string             `json:"problems"`
	Nodes           []balance.NodeStatus `json:"nodes"`
	Topics          int                  `json:"topics"`
	Ledgers         int                  `json:"ledgers"`
	UnderReplicated int                  `json:"underReplicated"`
	Lost            []lostLedger         `json:"lost"`
	Events          []balance.Event      `json:"events"`
}

type lostLedger struct {
	Topic  string `json:"topic"`
	Ledger uint64 `json:"ledger"`
	Cause  string `json:"cause"`
}

// report doesn't wait for metadata to sync, since it must work when Raft has no leader.
func (r *request) report() clusterReport {
	status, health := r.Balancer.Status(), r.Ledgers.Health()
	report := clusterReport{
		ID: r.Group.ClusterID(), Node: r.self, Leader: status.Leader, Nodes: status.Nodes, Topics: r.state.TopicCount(),
		Ledgers: health.Ledgers, UnderReplicated: health.UnderReplicated,
		Lost: lostIn(health), Events: append([]balance.Event{}, r.Balancer.Events()...),
	}
	for _, answer := range r.askNodes(lostPath) {
		var lost []lostLedger
		if json.Unmarshal(answer.body, &lost) == nil {
			report.Lost = append(report.Lost, lost...)
		}
	}
	slices.SortFunc(report.Lost, func(a, b lostLedger) int { return cmp.Compare(a.Ledger, b.Ledger) })
	report.Lost = slices.CompactFunc(report.Lost, func(a, b lostLedger) bool { return a.Ledger == b.Ledger })
	report.Problems = problems(report, health, r.Group.Ready())
	report.Healthy = len(report.Problems) == 0
	return report
}

func lostIn(health ledger.Health) []lostLedger {
	return collect(health.Lost, func(l ledger.LostLedger) lostLedger { return lostLedger(l) })
}

func lostLedgers(r *request) (any, error) { return lostIn(r.Ledgers.Health()), nil }

func problems(report clusterReport, health ledger.Health, metadataErr error) []string {
	found := []string{}
	note := func(when bool, format string, args ...any) {
		if when {
			found = append(found, fmt.Sprintf(format, args...))
		}
	}
	note(metadataErr != nil, "node %s: %v", report.Node, metadataErr)
	for _, n := range report.Nodes {
		note(!n.Alive, "node %s is down", n.Name)
		note(n.Alive && !n.Serving, "node %s is not in step with the cluster", n.Name)
		note(n.State != metadata.Active, "node %s is %s", n.Name, n.State)
		note(n.Alive && n.LowDisk, "node %s is low on disk", n.Name)
		note(n.Alive && n.InDoubt, "the store of node %s is damaged, and in doubt about some ledgers", n.Name)
	}
	for _, s := range health.Stores {
		note(s.Alive && s.Failing != "", "the store of node %s is failing: %s", s.Node, s.Failing)
		note(s.Alive && !s.QuarantinedUntil.IsZero(), "the store of node %s is quarantined until %s", s.Node, s.QuarantinedUntil.UTC().Format(time.RFC3339))
	}
	note(health.Writable != nil, "publishes must wait: %v", health.Writable)
	note(report.UnderReplicated > 0, "%d of %d ledgers are under-replicated", report.UnderReplicated, report.Ledgers)
	for _, l := range report.Lost {
		note(true, "ledger %d of topic %s can't be read (%s): bring its store back, or run weir topic accept-loss", l.Ledger, l.Topic, l.Cause)
	}
	return found
}

func clusterStatus(r *request) (any, error) { return r.report(), nil }

func clusterHealth(r *request) (any, error) {
	if report := r.report(); !report.Healthy {
		return nil, failure(http.StatusServiceUnavailable, "%s", strings.Join(report.Problems, "; "))
	}
	return text(http.StatusOK, "ok"), nil
}

func drainNode(r *request) (any, error) {
	return nil, r.Balancer.Drain(r.ctx, r.http.PathValue("node"))
}

func removeNode(r *request) (any, error) {
	return r.spread(r.Balancer.Remove(r.ctx, r.http.PathValue("node")))
}

// addresses are a node's URLs, under the names that a lookup gives them.
type addresses struct {
	Broker    string `json:"brokerUrl,omitempty"`
	BrokerTLS string `json:"brokerUrlTls,omitempty"`
	HTTP      string `json:"httpUrl,omitempty"`
	HTTPTLS   string `json:"httpUrlTls,omitempty"`
}

func addressesOf(node metadata.Node) addresses {
	if node.TLS {
		return addresses{BrokerTLS: "pulsar+ssl://" + node.PulsarAddr, HTTPTLS: "https://" + node.HTTPAddr}
	}
	return addresses{Broker: "pulsar://" + node.PulsarAddr, HTTP: "http://" + node.HTTPAddr}
}

func listClusters(*request) (any, error) { return []string{clusterName}, nil }

func (r *request) checkCluster() error {
	if name := r.http.PathValue("cluster"); name != "" && name != clusterName {
		return failure(http.StatusNotFound, "%.300q is neither a route nor this cluster's name, which is %s", name, clusterName)
	}
	return nil
}

// checkClusters takes any one name for this cluster's, so that existing scripts keep theirs.
func checkClusters(names []string) error {
	if len(names) > 1 {
		return fmt.Errorf("%d clusters are named: %w", len(names), unsupported(geoReplication))
	}
	return nil
}

func getCluster(r *request) (any, error) {
	a := addressesOf(r.Group.Self())
	return map[string]string{
		"serviceUrl": a.HTTP, "serviceUrlTls": a.HTTPTLS, "brokerServiceUrl": a.Broker, "brokerServiceUrlTls": a.BrokerTLS,
	}, r.checkCluster()
}

func listBrokers(r *request) (any, error) {
	alive := slices.DeleteFunc(r.state.Nodes(), func(n *metadata.Node) bool { return !r.Balancer.Peer(n.Name).Alive })
	return collect(alive, func(n *metadata.Node) string { return n.HTTPAddr }), r.checkCluster()
}

func leaderBroker(r *request) (any, error) {
	leader := r.state.Node(r.Group.Leader())
	if leader == nil {
		return nil, failure(http.StatusServiceUnavailable, "the cluster has no leader")
	}
	a := addressesOf(*leader)
	return map[string]string{"brokerId": leader.HTTPAddr, "serviceUrl": cmp.Or(a.HTTP, a.HTTPTLS)}, nil
}
