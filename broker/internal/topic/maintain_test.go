package topic_test

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/metadata"
)

func TestUnreadableFirstEntryStopsNoMaintenance(t *testing.T) {
	brokertest.Slow(t, "it waits for timers that take seconds")
	s := startNode(t)
	ctx := brokertest.Context(t)
	names := []string{"ttl", "quota", "young", "max-age", "max-bytes"}
	for _, name := range names {
		s.subscribe(name, "s", nil)
		s.publish(name, 1000, 1010)
		s.seal(name)
		s.publish(name, 10, 20)
	}
	s.setClock(time.Hour)
	s.damage(brokertest.Payload(1000))
	for _, name := range names {
		if _, err := s.open(name).View().Read(ctx, 0, 1); err == nil {
			t.Fatalf("the first entry of %s can be read", name)
		}
	}

	s.setPolicies("ttl", metadata.Policies{TTL: new(time.Minute), Retention: &metadata.Retention{}})
	s.setPolicies("quota", metadata.Policies{TTL: new(24 * time.Hour),
		SizeQuota: &metadata.BacklogQuota{Limit: 1, Action: metadata.EvictBacklog}})
	s.setPolicies("young", metadata.Policies{TTL: new(24 * time.Hour)})
	js := s.jetStream()
	got(js.CreateStream(ctx, jetstream.StreamConfig{Name: "max-age", MaxAge: time.Minute}))
	got(js.CreateStream(ctx, jetstream.StreamConfig{Name: "max-bytes", MaxAge: 24 * time.Hour, MaxBytes: 300}))
	for _, name := range []string{"ttl", "max-age", "max-bytes"} {
		brokertest.Eventually(t, name+" trims the damaged ledger", func() bool {
			ledgers := s.open(name).Stats().Ledgers
			return len(ledgers) == 0 || ledgers[0].FirstSequence > 0
		})
	}
	brokertest.Eventually(t, "the size quota evicts", func() bool { return s.backlog("quota", "s") == 0 })

	// Measuring this stream fails at each maintenance, since its damaged ledger stays.
	young := got(js.CreateStream(ctx, jetstream.StreamConfig{Name: "young", MaxAge: 24 * time.Hour, MaxBytes: 1 << 20}))
	firstStateLedger := s.record("young").State.Ledgers[0].ID
	for _, subscription := range []string{"a", "b", "c", "d", "e"} {
		s.seal("young")
		s.subscribe("young", subscription, nil)
	}
	brokertest.Eventually(t, "the state log is trimmed", func() bool {
		return s.record("young").State.Ledgers[0].ID != firstStateLedger
	})
	if backlog := s.backlog("young", "s"); backlog != 20 {
		t.Errorf("messages within their TTL have expired: the backlog is %d of 20", backlog)
	}
	if info := got(young.Info(ctx)); info.State.Msgs != 20 {
		t.Errorf("a stream whose first entry is unreadable has the state %+v", info.State)
	}
}
