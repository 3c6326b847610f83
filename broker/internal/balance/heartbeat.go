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

// A heartbeat is a long poll. The peer answers as soon as something has changed, or else within two ticks, and the
// next call follows at once. Changes therefore reach peers without delay. Since a call is always open, a node also
// notices at once when a dead peer's connection is reset.
const methodHeartbeat peer.Method = "balance.heartbeat"

// report is a node's description of itself. Its slices are replaced, never modified.
type report struct {
	Version uint64 `json:"version"`
	selfStatus
	Usage   Usage        `json:"usage"`
	Bundles []bundleLoad `json:"bundles,omitempty"` // those that have load
}

// selfStatus is the part of a report that peers hear of as soon as it changes.
type selfStatus struct {
	Boot uint64 `json:"boot"` // zero until the node has registered
	// Serving says that the node has caught up and is not cut off.
	Serving bool     `json:"serving"`
	Leader  string   `json:"leader,omitempty"`
	Unheard []string `json:"unheard,omitempty"` // the peers that it finds down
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
		b.poll(from, l) // the caller may have just come back, so don't wait for a tick to poll it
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

// poll sends a heartbeat to a peer, unless one is already in flight. The caller holds mu.
func (b *Balancer) poll(name string, l *link) {
	if l.polling || b.ctx.Err() != nil {
		return
	}
	l.polling = true
	b.countClocks()
	sent := time.Now()
	request, _ := json.Marshal(heartbeatRequest{l.report.Version, l.history}) // two integers can't fail
	timeout := b.config.Tuning.Silence
	b.config.Peers.Call(name, methodHeartbeat, [][]byte{request}, timeout, func(body []byte, err error) {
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
	changed := b.view.late(l)
	if r := response.Report; r != nil {
		changed = changed || !reflect.DeepEqual(r.selfStatus, l.report.selfStatus)
		l.report = *r
	}
	if h := response.History; h != nil {
		l.history = h.Version
		b.history.merge(h.Events)
	}
	b.view.heard(l)
	if changed {
		b.publish()
		b.notify()
		b.evacuateDue.raise()
	}
}

// publish brings this node's report up to date with its view. The caller holds mu.
func (b *Balancer) publish() {
	b.countClocks()
	s := b.report.selfStatus
	s.Serving, s.Unheard = !b.stale, b.view.unheard()
	b.setStatus(s)
}

func (b *Balancer) setStatus(s selfStatus) {
	old := b.report.selfStatus
	if reflect.DeepEqual(s, old) {
		return
	}
	for _, name := range s.Unheard {
		if !slices.Contains(old.Unheard, name) {
			b.config.Log.Warn("a node has stopped answering",
				zap.String("peer", name), zap.Error(b.view.links[name].err))
		}
	}
	for _, name := range old.Unheard {
		if !slices.Contains(s.Unheard, name) && b.view.links[name] != nil {
			b.config.Log.Info("a node answers again", zap.String("peer", name))
		}
	}
	b.report.selfStatus = s
	b.report.Version++
	b.answerParked()
	b.notify()
}
