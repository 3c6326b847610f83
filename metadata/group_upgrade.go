package metadata

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/raft"
	"go.uber.org/zap"
)

// Upgrade raises the cluster version to the highest that this node understands, and returns the
// versions before and after. It can't be undone. It returns a *[Rejection] that names every
// member that doesn't answer or runs an older release.
//
// The version that a member has registered is not enough, because that node may since have been stopped for a
// rollback. So each member must answer now, from the same boot that the state records. If one registers again
// before the raise is applied, [RaiseVersion] checks that newer record.
func (g *Group) Upgrade(ctx context.Context) (from, to int, err error) {
	if err := g.Sync(ctx); err != nil {
		return 0, 0, err
	}
	from, to = g.State().Version(), g.config.Self.MaxVersion
	if from == to {
		return from, to, nil
	}
	servers := g.servers()
	obstacles := make([]string, len(servers))
	var asking sync.WaitGroup
	for i, server := range servers {
		asking.Go(func() { obstacles[i] = g.upgradeObstacle(ctx, server.ID, to) })
	}
	asking.Wait()
	if obstacles = slices.DeleteFunc(obstacles, func(s string) bool { return s == "" }); len(obstacles) > 0 {
		return from, from, reject(Conflict, "the cluster stays at version %d: %s", from, strings.Join(obstacles, "; "))
	}
	if err := g.submitAs(proposal{ctx: ctx}, RaiseVersion{Version: to}); err != nil {
		return from, from, err
	}
	g.log.Info("raised the cluster version", zap.Int("from", from), zap.Int("to", to))
	return from, to, nil
}

// upgradeObstacle says why a Raft server stands in the way of a version, or returns "".
func (g *Group) upgradeObstacle(ctx context.Context, id raft.ServerID, version int) string {
	name := nameOf(id)
	var live status
	err := g.ask(ctx, name, request{Status: true}, &live)
	switch registered := g.State().Node(name); {
	case err != nil:
		return fmt.Sprintf("node %s doesn't answer, so start it or remove it (%v)", name, err)
	case live.Node.MaxVersion < version:
		return fmt.Sprintf("node %s understands versions up to %d, so restart it with this release",
			name, live.Node.MaxVersion)
	case serverID(Node(live.Node)) != id || registered == nil || registered.Boot != live.Node.Boot:
		return fmt.Sprintf("node %s has just started, so wait until it is ready", name)
	}
	return ""
}
