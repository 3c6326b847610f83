package balance

import (
	"slices"
	"time"
)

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
	b.view.isolated = b.view.isolated && b.report.Boot != 0 // an unregistered node is just starting
	if b.view.isolated != wasIsolated || wasPaused && b.report.Serving && len(b.view.links) > 0 {
		b.stale = true
		b.catchUpDue.raise()
		b.notify()
	}
	s := b.report.selfStatus
	s.Leader, s.StoreHealth = leader, health
	s.Serving, s.Unheard = !b.stale, b.view.unheard()
	b.setStatus(s)
	if answer {
		b.answerParked()
	}
	for name, l := range b.view.links {
		b.poll(name, l)
		if b.view.late(l) {
			b.notify() // the passing of time alone may end a wait for this peer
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

// catchUp clears stale once this node is in touch and its metadata is current. Until then the node answers no
// lookups, because it might name itself as the owner of bundles that moved while it was away.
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
		ctx, cancel := b.withTimeout(b.ctx, time.Second)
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
	s := b.report.selfStatus
	s.Serving, s.Boot, s.Leader = !b.stale, b.group.Self().Boot, b.group.Leader()
	b.setStatus(s)
}
