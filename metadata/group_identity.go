package metadata

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"
	"go.uber.org/zap"

	"github.com/weir/weir/metadata/internal/raftstore"
)

// identity is what a metadata directory records about itself.
type identity struct {
	Node  string `json:"node"`
	Store string `json:"store"`
	origin
	// Member says that the node has been registered, so if it is no member now it was removed.
	Member bool `json:"member,omitempty"`
	// Mark is the node's [Node.Mark], and NextMark the one that a start has proposed since, if any.
	Mark     uint64 `json:"mark,omitempty"`
	NextMark uint64 `json:"nextMark,omitempty"`
	// Former is the lineage that the node was told to leave.
	Former string `json:"former,omitempty"`
}

// origin is what all nodes of a cluster share. A blank node has none.
type origin struct {
	Cluster string `json:"cluster,omitempty"`
	// Lineage equals the cluster's id until a recovery from a lost majority makes a new one. Nodes talk only to
	// nodes of their own lineage, so the lost nodes can do no harm if they come back.
	Lineage string `json:"lineage,omitempty"`
	// Every founder starts its log with the same two entries: the list of founders as Raft's servers, and Charter,
	// the commands that register them. The cluster therefore has its full size from the start.
	Founders []nodeRecord `json:"founders,omitempty"`
	Charter  []byte       `json:"charter,omitempty"`
}

// status is a node's answer to a status request, which blank nodes and upgrades send.
type status struct {
	Node   nodeRecord
	Listed []string
	Origin origin
}

// ownStatus includes the node's zone only while the node is blank. Founders need it then, and later the cluster may
// be at version 1, where no zone may be sent.
func (g *Group) ownStatus() status {
	s := status{Node: nodeRecord(g.config.Self), Listed: g.listed(), Origin: g.identity.Load().origin}
	if s.Origin.Cluster == "" {
		s.Node.Zone = g.config.Zone
	}
	return s
}

// openDirectory checks that the metadata directory belongs with the store. A first start creates the store, creates
// this directory, records the cluster here, records it in the store, and only then starts Raft. Because of that
// order, whatever a crash leaves behind passes the check, and a store that names a cluster proves that a log
// existed.
func (g *Group) openDirectory() error {
	c := g.config
	store, err := raftstore.Open(c.Dir, g.stop)
	if errors.Is(err, fs.ErrNotExist) {
		if c.ClusterID != "" {
			return fmt.Errorf("the store belongs to cluster %s, but %s holds no metadata; "+
				"mount or name the right metadata directory, "+
				"or move all of this node's directories aside to have it rejoin blank", c.ClusterID, c.Dir)
		}
		blank, _ := json.Marshal(identity{Node: c.Self.Name, Store: c.Self.Store}) // only strings
		if err := raftstore.Create(c.Dir, blank); err != nil {
			return fmt.Errorf("create the metadata in %s: %w", c.Dir, err)
		}
		store, err = raftstore.Open(c.Dir, g.stop)
	}
	if err != nil {
		return err
	}
	var self identity
	err = decodeStrictly(store.Identity, &self)
	switch {
	case err != nil:
	case self.Store != c.Self.Store:
		err = fmt.Errorf("it belongs to store %s, and this node's store is %s; "+
			"a node's directories must be kept, or wiped, together", self.Store, c.Self.Store)
	case self.Node != c.Self.Name:
		err = fmt.Errorf("it belongs to node %q, and this node is named %q; a node keeps its name for life",
			self.Node, c.Self.Name)
	case c.ClusterID != "" && self.Cluster != c.ClusterID:
		err = fmt.Errorf("it records cluster %q, and the store records %q", self.Cluster, c.ClusterID)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("cannot use the metadata in %s: %w", c.Dir, err), store.Close())
	}
	store.BeforeWrite = c.BeforeWrite
	g.store = store
	g.identity.Store(&self)
	return nil
}

func (g *Group) editIdentity(change func(*identity)) error {
	self := *g.identity.Load()
	change(&self)
	data, err := json.Marshal(self)
	if err == nil {
		err = g.store.SetIdentity(data)
	}
	if err == nil {
		g.identity.Store(&self)
	}
	return err
}

// enterCluster finds or founds a cluster, and durably records all that Raft needs before it starts.
func (g *Group) enterCluster() error {
	for pause := resendPause; g.identity.Load().Lineage == ""; pause = min(pause*5/4, idleInterval) {
		found, err := g.discover()
		g.noteObstacle(err)
		if err == nil {
			if err := g.editIdentity(func(self *identity) { self.origin = found }); err != nil {
				return err
			}
			g.config.Transport.Bind(found.Lineage, g.address)
		} else if !sleep(g.ctx, pause) {
			return errClosed
		}
	}
	self := g.identity.Load()
	if g.config.ClusterID == "" && g.config.RecordClusterID != nil {
		if err := g.config.RecordClusterID(self.Cluster); err != nil {
			return fmt.Errorf("record the cluster's id in the store: %w", err)
		}
	}
	founders := raft.Configuration{Servers: foundingServers(self.Founders)}
	_, founder := findServer(founders.Servers, g.id)
	if begun, err := raft.HasExistingState(g.store, g.store, g.store.Snapshots()); begun || err != nil || !founder {
		return err
	}
	g.log.Info("founding a cluster", zap.String("cluster", self.Cluster), zap.Strings("nodes", g.listed()))
	return g.store.StoreLogs([]*raft.Log{
		{Index: 1, Term: 1, Type: raft.LogConfiguration, Data: raft.EncodeConfiguration(founders)},
		{Index: 2, Term: 1, Type: raft.LogCommand, Data: self.Charter},
	})
}

// listed returns the names of this node and its listed peers, in order.
func (g *Group) listed() []string {
	names := append(slices.Collect(maps.Keys(g.config.Peers)), g.config.Self.Name)
	slices.Sort(names)
	return slices.Compact(names)
}

// discover asks the listed peers for their cluster, or returns why there is none to enter yet. Only the node whose
// name sorts first founds a new cluster, and only if all nodes are blank and list the same names. Two nodes that
// share a peer therefore can't both found one.
func (g *Group) discover() (origin, error) {
	self, names := g.identity.Load(), g.listed()
	statuses, errs := make([]status, len(names)), make([]error, len(names))
	var asking sync.WaitGroup
	for i, name := range names {
		asking.Go(func() { errs[i] = g.ask(g.ctx, name, request{Status: true}, &statuses[i]) })
	}
	asking.Wait()

	var (
		found    origin
		founders []nodeRecord
		waits    []string
	)
	for i, s := range statuses {
		switch theirs := s.Origin; {
		case errs[i] != nil:
			waits = append(waits, errs[i].Error())
		case self.Former != "" &&
			(theirs.Cluster != self.Cluster || theirs.Lineage == self.Former || theirs.Lineage == ""):
			waits = append(waits, fmt.Sprintf("node %s is not part of the recovered cluster", names[i]))
		case theirs.Lineage != "" && found.Lineage != "" && theirs.Lineage != found.Lineage:
			return origin{}, fmt.Errorf("the listed peers belong to different clusters, %s and %s",
				found.Lineage, theirs.Lineage)
		case theirs.Lineage != "":
			found = theirs
		case theirs.Cluster != "":
			waits = append(waits, fmt.Sprintf("node %s is waiting to rejoin its cluster", names[i]))
		case !slices.Equal(s.Listed, names):
			waits = append(waits, fmt.Sprintf(
				"node %s lists the peers %v and this node lists %v, and founders must agree",
				names[i], s.Listed, names))
		default:
			founders = append(founders, s.Node)
		}
	}
	switch {
	case found.Lineage != "":
		return found, nil
	case len(waits) > 0:
		return origin{}, errors.New(strings.Join(waits, "; "))
	case names[0] != self.Node:
		return origin{}, fmt.Errorf("node %s is to found it", names[0])
	}
	if slices.ContainsFunc(founders, func(node nodeRecord) bool { return node.MaxVersion < 2 }) {
		for i := range founders {
			founders[i].Zone = "" // a founder of the first release must choose the same voters
		}
	}
	charter, err := encodeCharter(founders)
	id := strings.ToLower(rand.Text())
	return origin{Cluster: id, Lineage: id, Founders: founders, Charter: charter}, err
}

// encodeCharter returns a new cluster's first commands. They register the founders, and raise the
// version to the highest that all of them understand. From version 2 on they set Pulsar's default schema strategy,
// and the founders' zones.
func encodeCharter(founders []nodeRecord) ([]byte, error) {
	var commands []Command
	version := founders[0].MaxVersion
	for _, node := range founders {
		node.Zone = ""
		commands, version = append(commands, RegisterNode{Node: Node(node)}), min(version, node.MaxVersion)
	}
	if version > 1 {
		commands = append(commands, RaiseVersion{Version: version}, setDefaultSchemaStrategy{SchemaFull})
	}
	for _, node := range founders {
		if node.Zone != "" {
			commands = append(commands, SetZone{Name: node.Name, Boot: node.Boot, Zone: node.Zone})
		}
	}
	charter := batch{number: 1}
	for _, c := range commands {
		command, err := encodeCommand(c)
		if err != nil {
			return nil, err
		}
		charter.commands = append(charter.commands, command)
	}
	return charter.encode(), nil
}

// sleep waits for the pause, and returns false if ctx ends first.
func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
		return true
	case <-ctx.Done():
		return false
	}
}
