package balance

import (
	"encoding/json"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/peer"
	"github.com/weir/weir/broker/internal/strictjson"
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
	Bundles []bundleLoad `json:"bundles,omitempty"` // those that have load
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
	// Clock is the peer's wall clock as it answered, in Unix nanoseconds. It is sent from version 2 on.
	Clock int64 `json:"clock,omitempty"`
}

func (b *Balancer) serveHeartbeat(from string, body []byte, reply func([][]byte, error)) {
	var request heartbeatRequest
	if err := strictjson.Unmarshal(body, &request); err != nil {
		reply(nil, err)
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		reply(nil, errClosed)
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
		if b.comparesClocks() {
			response.Clock = b.config.Clock.Wall().UnixNano()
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
	b.countClocks()
	sent := time.Now()
	request, _ := json.Marshal(heartbeatRequest{l.report.Version, l.history}) // two integers can't fail
	b.config.Peers.Call(name, methodHeartbeat, [][]byte{request}, b.config.Tuning.Silence, func(body []byte, err error) {
		var response heartbeatResponse
		if err == nil {
			err = strictjson.Unmarshal(body, &response)
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		l.polling = false
		if err != nil {
			b.view.missed(l, err) // the next tick tries again
		} else if b.view.links[name] == l {
			if response.Clock != 0 && time.Since(sent) <= maxClockDelay {
				b.config.Clock.Observe(name, time.Unix(0, response.Clock))
			}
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
	b.countClocks()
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
