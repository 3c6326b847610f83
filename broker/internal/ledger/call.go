package ledger

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/weir/weir/broker/internal/store"
)

// send passes a request to a store.
func (m *Manager) send(s *member, req store.Request, done func(store.Response)) {
	req.Store, req.Format = s.identity, m.storeFormat()
	switch {
	case s.identity == m.self:
		m.cfg.Local.Do(req, done)
	case s.node == "":
		m.cfg.Sched.Go(func() {
			done(store.Response{Status: store.WrongStore, Err: errors.New("it was wiped or removed from the cluster")})
		})
	default:
		m.cfg.Stores.Do(s.node, req, done)
	}
}

// storeFormat returns the newest format that the cluster's version allows, as far as this node has seen.
func (m *Manager) storeFormat() store.Format {
	if m.atLatestFormat.Load() { // A version never falls, so most calls need not lock the metadata.
		return store.LatestFormat
	}
	format := min(store.Format(m.cfg.Metadata.State().Version()), store.LatestFormat)
	if format == store.LatestFormat {
		m.atLatestFormat.Store(true)
	}
	return format
}

// callTimeouts is the wait for one answer, in units of StoreTimeout. It is long because a busy store answers
// late. That slows nothing, since each step of the protocol goes on as soon as it has enough answers.
const callTimeouts = 4

// call is send with a timeout. Failures count against the store.
func (m *Manager) call(s *member, req store.Request, done func(store.Response)) {
	var answered atomic.Bool
	answer := func(r store.Response) {
		if answered.Swap(true) {
			return
		}
		if r.Status == store.Failed {
			m.tracker.countError(s)
		}
		done(r)
	}
	timeout := callTimeouts * m.cfg.StoreTimeout
	timer := m.cfg.Sched.AfterFunc(timeout, func() {
		answer(store.Response{Status: store.Failed, Err: fmt.Errorf("no answer in %s", timeout)})
	})
	m.send(s, req, func(r store.Response) {
		timer.Stop()
		answer(r)
	})
}

// callEach sends a request to each store, and passes on the answers once it has all.
func (m *Manager) callEach(stores []*member, req store.Request, done func([]store.Response)) {
	answers := make([]store.Response, len(stores))
	var waiting atomic.Int32
	waiting.Store(int32(len(stores)))
	for i, s := range stores {
		m.call(s, req, func(r store.Response) {
			answers[i] = r
			if waiting.Add(-1) == 0 {
				done(answers)
			}
		})
	}
}

// refusal returns an error that names a store and says why its answer was of no use.
func refusal(s *member, r store.Response) error {
	switch {
	case r.Err != nil:
		return fmt.Errorf("%s: %w", s, r.Err)
	case r.Status == store.OK || r.Status == store.Absent:
		return fmt.Errorf("%s has no copy", s)
	}
	return fmt.Errorf("%s: %s", s, r.Status)
}
