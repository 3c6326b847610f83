package balance

import (
	"fmt"
	"io"
	"syscall"
	"testing"

	"github.com/weir/weir/broker/internal/peer"
)

const testSilence = 12

var testVoters = []string{"a", "b", "c"}

// observer is the view of node a, which has heard from b and c.
type observer struct {
	view
	following string
}

func newObserver(leader string) *observer {
	o := &observer{view{self: "a", silence: testSilence, links: map[string]*link{"b": {}, "c": {}}}, leader}
	o.says("b", leader)
	o.says("c", leader)
	return o
}

func (o *observer) says(name, leader string, unheard ...string) {
	o.links[name].report = report{Version: 1,
		selfStatus: selfStatus{Boot: 1, Serving: true, Leader: leader, Unheard: unheard}}
	o.heard(o.links[name])
}

// pass lets ticks go by, during which the named peers repeat their last reports.
func (o *observer) pass(ticks int, answering ...string) {
	for range ticks {
		for _, name := range answering {
			o.heard(o.links[name])
		}
		o.advance(testVoters, o.following)
	}
}

func expect(t *testing.T, what string, got, want bool) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestBrokenConnectionIsQuickEvidence(t *testing.T) {
	o := newObserver("a")
	o.missed(o.links["b"], io.EOF)
	expect(t, "named in lookups at once", o.serves("b", 1, "a"), false)
	o.pass(brokenTicks-1, "c")
	expect(t, "failed before it could reconnect", o.failed("b"), false)
	o.pass(1, "c")
	expect(t, "failed", o.failed("b"), true)
	o.says("b", "a")
	expect(t, "serves once it answers", o.serves("b", 1, "a"), true)
	expect(t, "serves under a boot that metadata doesn't know", o.serves("b", 2, "a"), false)
}

func TestSlowPeerGetsTheWholeSilence(t *testing.T) {
	o := newObserver("a")
	o.missed(o.links["b"], fmt.Errorf("node b: %w", peer.ErrTimeout))
	o.pass(testSilence, "c")
	expect(t, "named in lookups", o.serves("b", 1, "a"), false)
	expect(t, "failed within the silence", o.failed("b"), false)
	o.pass(1, "c")
	expect(t, "failed after it", o.failed("b"), true)
}

func TestPeerThatIsStillStartingGetsTheWholeSilence(t *testing.T) {
	o := newObserver("a")
	o.links["b"] = &link{}
	o.missed(o.links["b"], syscall.ECONNREFUSED)
	o.pass(testSilence, "c")
	expect(t, "failed", o.failed("b"), false)
}

func TestIsolation(t *testing.T) {
	t.Run("not for lack of a leader", func(t *testing.T) {
		o := newObserver("")
		o.pass(10*testSilence, "b", "c")
		expect(t, "isolated", o.isolated, false)
	})
	t.Run("not for the leader's death", func(t *testing.T) {
		o := newObserver("b")
		o.missed(o.links["b"], io.EOF)
		o.says("c", "b", "b")
		o.following = ""
		o.pass(10*testSilence, "c")
		expect(t, "isolated", o.isolated, false)
		expect(t, "c serves", o.serves("c", 1, "b"), true)
	})
	t.Run("without a majority, until it is back", func(t *testing.T) {
		o := newObserver("b")
		o.pass(testSilence + 1)
		expect(t, "isolated", o.isolated, true)
		expect(t, "others may serve", o.othersMayServe(), true)
		o.missed(o.links["b"], syscall.ECONNREFUSED)
		o.missed(o.links["c"], syscall.ECONNREFUSED)
		expect(t, "others may serve though they refuse connections", o.othersMayServe(), false)
		o.says("c", "")
		o.pass(1, "c")
		expect(t, "isolated with a peer back", o.isolated, false)
	})
	t.Run("from a leader that the others follow", func(t *testing.T) {
		o := newObserver("b")
		o.pass(2*testSilence, "c")
		expect(t, "isolated", o.isolated, true)
	})
	t.Run("when only Raft has stalled here", func(t *testing.T) {
		o := newObserver("b")
		o.following = ""
		o.pass(testSilence, "b", "c")
		expect(t, "isolated", o.isolated, true)
	})
	t.Run("from a leader that can't hear this node", func(t *testing.T) {
		o := newObserver("b")
		o.says("b", "b", "a")
		o.pass(testSilence, "b", "c")
		expect(t, "isolated", o.isolated, true)
	})
}

func TestLeaderFailsAPeerThatCannotHearIt(t *testing.T) {
	o := newObserver("a")
	o.says("b", "a", "a")
	expect(t, "given bundles", o.serves("b", 1, "a"), false)
	o.pass(testSilence+1, "b", "c")
	expect(t, "failed", o.failed("b"), true)
	expect(t, "reported as unheard, which would keep both from ever recovering", len(o.unheard()) > 0, false)
}

func TestOwnerBeyondABrokenPathIsNamedOnTheLeadersWord(t *testing.T) {
	o := newObserver("c")
	o.missed(o.links["b"], io.EOF)
	o.pass(testSilence, "c")
	expect(t, "named before the leader could have noticed a death", o.leaderStillHears("b", "c"), false)
	o.pass(2*testSilence, "c")
	expect(t, "named", o.leaderStillHears("b", "c"), true)
	expect(t, "isolated", o.isolated, false)
	o.says("c", "c", "b")
	expect(t, "named once the leader has lost it too", o.leaderStillHears("b", "c"), false)
}
