package admin

import (
	"fmt"
	"time"

	"github.com/weir/weir/broker/internal/balance"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/topic"
)

// maxHoldWarnings bounds the held topics that the cluster's status names. A recovery holds them all.
const maxHoldWarnings = 10

// warnings lists what needs an operator though the cluster is healthy: wrong clocks and held topics.
func (r *request) warnings(nodes []balance.NodeStatus) []string {
	found := []string{}
	for _, n := range nodes {
		if skew := time.Duration(n.ClockSkew) * time.Second; skew > 0 {
			found = append(found, fmt.Sprintf("the clock of node %s is %v ahead; set it right", n.Name, skew))
		} else if skew < 0 {
			found = append(found, fmt.Sprintf("the clock of node %s is %v behind; set it right", n.Name, -skew))
		}
	}
	held := r.Catalog.Held()
	for _, name := range held[:min(len(held), maxHoldWarnings)] {
		found = append(found, topic.HoldNotice(name))
	}
	if len(held) > maxHoldWarnings {
		const summary = "%d topics are held in all; `weir topic release-hold --all` releases them"
		found = append(found, fmt.Sprintf(summary, len(held)))
	}
	return found
}

// listHolds names the topics that remove no messages, after a loss in their state logs.
func listHolds(r *request) (any, error) {
	return append([]naming.Topic{}, r.Catalog.Held()...), nil
}

// releaseHolds releases a topic or each of its partitions, and names those that were held.
func releaseHolds(r *request) (any, error) { return joinLists[naming.Topic](r, noneHarmless) }

func releaseHold(r *request, t *topic.Topic) (any, error) {
	wasHeld, err := t.ReleaseHold(r.ctx)
	if !wasHeld {
		return []naming.Topic{}, err
	}
	return []naming.Topic{t.Name()}, err
}
