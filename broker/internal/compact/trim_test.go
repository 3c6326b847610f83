package compact_test

import (
	"errors"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/ledger"
	"github.com/weir/weir/metadata"
)

// lostTrims is metadata that no trim of a message log reaches, as if the node had crashed just before.
type lostTrims struct {
	ledger.Metadata
	lost *atomic.Bool
}

func (m lostTrims) Propose(c metadata.Command, done func(error)) {
	if trim, ok := c.(metadata.TrimLog); ok && trim.Log.Kind == metadata.MessageLog {
		m.lost.Store(true)
		go done(errors.New("the test lost this proposal"))
		return
	}
	m.Metadata.Propose(c, done)
}

// A run passes over what is trimmed. If a crash brought that back, plain and compacted readers would disagree.
func TestWhatWasTrimmedBeforeTheFirstRunStaysGoneAfterACrash(t *testing.T) {
	brokertest.Slow(t, "it waits for ticks")
	const keepAll = `{"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}`
	var lost atomic.Bool
	r := start(t, func(n *brokertest.Node) {
		n.Hooks.Ledger = func(c *ledger.Config) { c.Metadata = lostTrims{c.Metadata, &lost} }
	})
	r.call("POST", namespacePath+"/retention", keepAll)
	r.singly("a=trimmed", "b=trimmed")
	r.call("PUT", topicPath+"/unload", "") // That seals their ledger.
	r.open()
	r.call("POST", namespacePath+"/retention", keepNothing)
	brokertest.Eventually(t, "a trim is proposed", lost.Load)
	r.call("POST", namespacePath+"/retention", keepAll)
	r.singly("a=1", "a=2")
	r.expectPlain("a=1", "a=2")
	r.compact()

	r.crash()
	if first, _ := r.open().Log().Bounds(); first != 0 {
		t.Fatalf("the log starts at %d, so the trim was not lost", first)
	}
	r.expectPlain("a=1", "a=2")
	r.expectCompacted("a=2")
}
