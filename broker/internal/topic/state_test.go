package topic

import (
	"strings"
	"testing"

	"github.com/weir/weir/broker/internal/statelog"
	"github.com/weir/weir/broker/internal/topic/records"
	"github.com/weir/weir/cursor"
)

type sampleFields struct {
	Zebra bool `json:"zebra,omitempty"`
	Ant   int  `json:"ant,omitempty"`
}

func TestExtraFieldsKeepTheirBytes(t *testing.T) {
	for _, record := range []string{
		`{}`, `{"start":4}`, `{"zebra":true}`, `{"producerEpoch":1,"terminated":true,"start":4,"zebra":true,"ant":2}`,
	} {
		var state persistentState
		if err := state.Apply(topicRecord, "", []byte(record)); err != nil {
			t.Fatal(err)
		}
		if got := state.extra.EncodeWith(&state); len(got) != len(record) {
			t.Errorf("before its fields were claimed, %s was written back as %s", record, got)
		}
		if err := state.extra.Claim(new(sampleFields)); err != nil {
			t.Fatal(err)
		}
		if got := string(state.extra.EncodeWith(&state)); got != record {
			t.Errorf("%s was written back as %s", record, got)
		}
	}
}

func TestUnknownFieldsAreRefusedByName(t *testing.T) {
	var l Locked
	if err := l.persistent.Apply(topicRecord, "", []byte(`{"start":1,"frozen":true}`)); err != nil {
		t.Fatal(err)
	}
	unclaimed := l.checkExtras()
	for _, err := range []error{unclaimed, l.Extra().Claim(new(sampleFields))} {
		if err == nil || !strings.Contains(err.Error(), `"frozen"`) {
			t.Errorf("got %v", err)
		}
	}

	if err := l.Subscriptions.Apply(records.Subscription, "s", []byte(`{"filter":"x"}`)); err != nil {
		t.Fatal(err)
	}
	l.Subscriptions.byName.Set("s", &Subscription{Extra: l.Subscriptions.Restored["s"].Extra})
	if err := l.checkExtras(); err == nil || !strings.Contains(err.Error(), `"filter"`) {
		t.Errorf("a subscription's unknown field gave %v", err)
	}
}

func FuzzSubscriptionRecord(f *testing.F) {
	f.Add(byte(records.Cursor), cursor.New(7).Snapshot())
	f.Add(byte(records.Subscription), []byte(`{"properties":{"a":"b"},"stream":1}`))
	f.Fuzz(func(t *testing.T, kind byte, data []byte) {
		var section Subscriptions
		if section.Apply(statelog.Kind(kind), "s", data) != nil {
			return
		}
		if s := section.Restored["s"]; s != nil && s.Cursor.Floor() < 0 {
			t.Errorf("the floor is %d", s.Cursor.Floor())
		}
	})
}
