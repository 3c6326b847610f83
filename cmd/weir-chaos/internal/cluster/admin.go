package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/metadata"
)

const (
	// namespace holds all the topics of a run, since JetStream's streams can be nowhere else.
	namespace     = metadata.DefaultNamespace
	namespacePath = "/admin/v2/namespaces/" + namespace
	// queryTimeout keeps a paused node from holding up a caller that can ask another.
	queryTimeout = 5 * time.Second
)

// Admin is a client of one node's HTTP port.
type Admin struct{ *endpoint.API }

// Admins returns a client for each node.
func Admins(ctx context.Context, nodes []Node) (admins []Admin, err error) {
	for _, node := range nodes {
		e, err := endpoint.Parse(node.HTTPAddr, endpoint.HTTP)
		if err != nil {
			return nil, err
		}
		api, err := e.API(ctx)
		if err != nil {
			return nil, err
		}
		admins = append(admins, Admin{api})
	}
	return admins, nil
}

func (a Admin) get(ctx context.Context, path string, out any) error {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	return a.Do(ctx, http.MethodGet, path, nil, out)
}

// Alive returns nil if the node's process answers.
func (a Admin) Alive(ctx context.Context) error { return a.get(ctx, "/healthz", nil) }

// Ready returns why the node takes no writes, or nil.
func (a Admin) Ready(ctx context.Context) error { return a.get(ctx, "/readyz", nil) }

// Status is the cluster as one node sees it.
type Status struct {
	Leader          string
	UnderReplicated int
	Problems        []string
	Nodes           []Member
}

// Member is a node as another sees it.
type Member struct {
	Name, Store      string
	LowDisk, InDoubt bool
}

// Member returns the member of that number, or the zero Member.
func (s Status) Member(node int) Member {
	if i := slices.IndexFunc(s.Nodes, func(m Member) bool { return m.Name == Name(node) }); i >= 0 {
		return s.Nodes[i]
	}
	return Member{}
}

// Status returns the node's view.
func (a Admin) Status(ctx context.Context) (status Status, err error) {
	err = a.get(ctx, "/weir/v1/cluster", &status)
	return status, err
}

// Bundles returns the namespace's bundles.
func (a Admin) Bundles(ctx context.Context) (bundles []metadata.Bundle, err error) {
	err = a.get(ctx, "/weir/v1/namespaces/"+namespace+"/bundles", &bundles)
	return bundles, err
}

// BundleOf returns the bundle of a topic, given by its short name. It fails if that has no owner.
func (a Admin) BundleOf(ctx context.Context, topic string) (metadata.Bundle, error) {
	bundles, err := a.Bundles(ctx)
	if err != nil {
		return metadata.Bundle{}, err
	}
	for _, b := range bundles {
		if b.Contains(metadata.Hash("persistent://"+namespace+"/"+topic)) && b.Owner != "" {
			return b, nil
		}
	}
	return metadata.Bundle{}, fmt.Errorf("topic %s has no owner", topic)
}

// Split halves a bundle.
func (a Admin) Split(ctx context.Context, bundle metadata.Bundle) error {
	path := fmt.Sprintf("%s/%s/split?splitAlgorithmName=range_equally_divide", namespacePath, bundle)
	return a.Do(ctx, http.MethodPut, path, nil, nil)
}

// Move gives a bundle to a node.
func (a Admin) Move(ctx context.Context, bundle metadata.Bundle, node int) error {
	path := fmt.Sprintf("%s/%s/unload?destinationBroker=%s", namespacePath, bundle, Name(node))
	return a.Do(ctx, http.MethodPut, path, nil, nil)
}

// RemoveNode takes a node out of the cluster.
func (a Admin) RemoveNode(ctx context.Context, node int) error {
	return a.Do(ctx, http.MethodDelete, "/weir/v1/nodes/"+Name(node), nil, nil)
}

// Topic is a topic to be made.
type Topic struct {
	Name         string // the short one
	Partitions   int
	Deduplicated bool
	// Keep says that consumed messages are kept for ever. Otherwise they are not kept at all.
	Keep bool
}

func topicPath(topic string) string { return "/admin/v2/persistent/" + namespace + "/" + topic }

// CreateTopic makes a topic and sets its policies. The topic may exist already, with the same
// partitions, since an earlier attempt or a client may have made it.
func (a Admin) CreateTopic(ctx context.Context, t Topic) error {
	path := topicPath(t.Name)
	var err error
	if t.Partitions > 0 {
		err = a.Do(ctx, http.MethodPut, path+"/partitions", t.Partitions, nil)
	} else {
		err = a.Do(ctx, http.MethodPut, path, nil, nil)
	}
	if endpoint.HasStatus(err, http.StatusConflict) {
		var found struct{ Partitions int }
		if a.get(ctx, path+"/partitions", &found) == nil && found.Partitions == t.Partitions {
			err = nil
		}
	}
	if err != nil {
		return err
	}
	retention := Retention(0, 0)
	if t.Keep {
		retention = Retention(-1, -1)
	}
	return errors.Join(a.SetPolicy(ctx, t.Name, Deduplication(t.Deduplicated)), a.SetPolicy(ctx, t.Name, retention))
}

// DeleteTopic deletes a topic, and disconnects its clients.
func (a Admin) DeleteTopic(ctx context.Context, topic string, partitioned bool) error {
	path := topicPath(topic)
	if partitioned {
		path += "/partitions"
	}
	return a.Do(ctx, http.MethodDelete, path+"?force=true", nil, nil)
}
