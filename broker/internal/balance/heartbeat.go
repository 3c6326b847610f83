package balance

import (
	"encoding/json"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/peer"
)

// A heartbeat is a long poll. The peer answers when it has news, or else within two ticks, and the
// next call follows at once. So news spreads without delay, and since a call is always open, so
// does the reset of a dead peer's connection.
const methodHeartbeat peer.Method = "balance.heartbeat"

// report is what a node says of itself. Its slices are replaced, never modified.
type report struct {
	Version uint64 `json:"version"`
	standing
	Usage   Usage        `json:"usage"`
	Bundles []BundleLoad `json:"bundles,omitempty"` // those that have load
}

type standing struct {
	Boot uint64 `json:"boot"` // zero until the node has registered
	// Serving says that the node has caught up and is not cut off.
	Serving bool     `json:"serving"`
	Leader  string   `json:"leader,omitempty"`
	Unheard []string `json:"unheard,omitempty"`
	StoreHealth
}

// heartbeatRequest gives the versions that the caller has.
type heartbeatRequest struct {
	Report  uint64 `json:"report"`
	History uint64 `json:"history"`
}

// heartbeatResponse holds what the caller lacks.
type heartbeatResponse struct {
	Report  *report   `json:"report,omitempty"`
	History *eventLog `json:"history,omitempty"`
}

func (b *Balancer) serveHeartbeat(from string, body []byte, reply func([][]byte, error)) {
	var request heartbeatRequest
	if err := json.Unmarshal(body, &request); err != nil {
		reply(nil, err)
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		reply(nil, ErrClosed)
		return
	}
	answer := func() {
		var response heartbeatResponse
		if request.Report != b.report.Version {
			response.Report = &b.report
		}
		if request.History != b.history.Version {
			response.History = &b.history
		}
		body, err := json.Marshal(response)
		reply([][]byte{body}, err)
	}
	if l := b.view.links[from]; l != nil {
		b.poll(from, l) // a peer that has just come back is heard without waiting for a tick
	}
	if request.Report != b.report.Version || request.History != b.history.Version {
		answer()
		return
	}
	if former := b.parked[from]; former != nil {
		former()
	}
	b.parked[from] = answer
}

// answerParked answers the heartbeats that wait. The caller holds mu.
func (b *Balancer) answerParked() {
	for _, answer := range b.parked {
		answer()
	}
	clear(b.parked)
}

// poll sends a heartbeat, unless one is open. The caller holds mu.
func (b *Balancer) poll(name string, l *link) {
	if l.polling || b.ctx.Err() != nil {
		return
	}
	l.polling = true
	request, _ := json.Marshal(heartbeatRequest{l.report.Version, l.history}) // two integers can't fail
	b.config.Peers.Call(name, methodHeartbeat, [][]byte{request}, b.config.Tuning.Silence, func(body []byte, err error) {
		var response heartbeatResponse
		if err == nil {
			err = json.Unmarshal(body, &response)
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		l.polling = false
		if err != nil {
			b.view.missed(l, err) // the next tick tries again
		} else if b.view.links[name] == l {
			b.receive(l, response)
			b.poll(name, l)
		}
	})
}

func (b *Balancer) receive(l *link, response heartbeatResponse) {
	news := b.view.late(l)
	if r := response.Report; r != nil {
		news = news || !reflect.DeepEqual(r.standing, l.report.standing)
		l.report = *r
	}
	if h := response.History; h != nil {
		l.history = h.Version
		b.history.merge(h.Events)
	}
	b.view.heard(l)
	if news {
		b.publish()
		b.notify()
		b.evacuateDue.raise()
	}
}

// publish brings this node's report up to date with its view. The caller holds mu.
func (b *Balancer) publish() {
	s := b.report.standing
	s.Serving, s.Unheard = !b.stale, b.view.unheard()
	b.setStanding(s)
}

func (b *Balancer) setStanding(s standing) {
	old := b.report.standing
	if reflect.DeepEqual(s, old) {
		return
	}
	for _, name := range s.Unheard {
		if !slices.Contains(old.Unheard, name) {
			b.config.Log.Warn("a node has stopped answering", zap.String("peer", name), zap.Error(b.view.links[name].err))
		}
	}
	for _, name := range old.Unheard {
		if !slices.Contains(s.Unheard, name) && b.view.links[name] != nil {
			b.config.Log.Info("a node answers again", zap.String("peer", name))
		}
	}
	b.report.standing = s
	b.report.Version++
	b.answerParked()
	b.notify()
}

// watch keeps the view in step with time and with the list of members.
func (b *Balancer) watch() {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var nodes uint64
	registered := b.group.Registered()
	for ticks, last := 0, time.Now(); ; {
		committed := b.group.Changed()
		if revision := b.state.Revisions().Nodes; revision != nodes {
			nodes = revision
			b.followMembers()
		}
		select {
		case <-committed:
		case <-registered:
			registered = nil
			b.followMembers()
			b.resume()
		case <-ticker.C:
			ticks++
			b.onTick(ticks%2 == 0, time.Since(last) > b.config.Tuning.Silence/2)
			last = time.Now()
		case <-b.ctx.Done():
			return
		}
	}
}

func (b *Balancer) followMembers() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for name := range b.view.links {
		if b.state.Node(name) == nil {
			delete(b.view.links, name)
		}
	}
	for _, node := range b.state.Nodes() {
		if node.Name != b.config.Self && b.view.links[node.Name] == nil {
			b.view.links[node.Name] = &link{}
			b.poll(node.Name, b.view.links[node.Name])
		}
	}
	b.publish()
	b.notify()
	b.evacuateDue.raise()
}

func (b *Balancer) onTick(answer, wasPaused bool) {
	health, leader, voters := b.config.StoreHealth(), b.group.Leader(), b.voters()
	b.mu.Lock()
	defer b.mu.Unlock()
	wasIsolated := b.view.isolated
	b.view.advance(voters, leader)
	b.view.isolated = b.view.isolated && b.report.Boot != 0 // until then the node is merely starting
	if b.view.isolated != wasIsolated || wasPaused && b.report.Serving && len(b.view.links) > 0 {
		b.stale = true
		b.catchUpDue.raise()
		b.notify()
	}
	s := b.report.standing
	s.Leader, s.StoreHealth = leader, health
	s.Serving, s.Unheard = !b.stale, b.view.unheard()
	b.setStanding(s)
	if answer {
		b.answerParked()
	}
	for name, l := range b.view.links {
		b.poll(name, l)
		if b.view.late(l) {
			b.notify() // what waits on this peer may now be decided by time alone
		}
		if leader == b.config.Self && b.view.failed(name) {
			b.failOverDue.raise()
		}
	}
}

func (b *Balancer) voters() (names []string) {
	for _, member := range b.group.Members() {
		if member.Voter {
			names = append(names, member.Name)
		}
	}
	return slices.Compact(names) // a wiped node is listed twice for a while
}

// catchUp ends staleness: it waits until this node is in touch and its metadata is current, so that
// it never names itself as the owner of bundles that went elsewhere while it was away.
func (b *Balancer) catchUp() {
	for b.ctx.Err() == nil {
		b.mu.RLock()
		stale, isolated := b.stale, b.view.isolated
		b.mu.RUnlock()
		if isolated {
			b.config.Log.Warn("this node is cut off from the cluster and closes its clients; it will rejoin by itself")
			b.config.Host.Isolated()
		}
		if isolated || !stale {
			return
		}
		ctx, cancel := b.bounded(b.ctx, time.Second)
		if b.group.Sync(ctx) == nil {
			b.resume()
		} else {
			<-ctx.Done()
		}
		cancel()
	}
}

// resume starts to serve, unless this node has been cut off meanwhile.
func (b *Balancer) resume() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stale = b.view.isolated
	s := b.report.standing
	s.Serving, s.Boot, s.Leader = !b.stale, b.group.Self().Boot, b.group.Leader()
	b.setStanding(s)
}
