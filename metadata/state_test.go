package metadata

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
	"time"
)

const ordersTopic = "persistent://public/default/orders"

// catalogHistory touches every table. Each command is valid after those before it.
func catalogHistory() []Command {
	return []Command{
		RegisterNode{Node: Node{Name: "n1", Store: "s1", Boot: 1, MaxVersion: 2}},
		RaiseVersion{Version: 2},
		PutTenant{Tenant: Tenant{Name: "acme", AdminRoles: []string{"ops"}}},
		CreateNamespace{Name: "acme/prod", Bundles: 3},
		CreateTopic{Name: ordersTopic, Properties: map[string]string{"team": "sales"}},
		SetPartitions{Name: "persistent://acme/prod/clicks", Partitions: 2},
		SetPartitions{Name: "persistent://acme/prod/clicks", Partitions: 3},
		UpdatePolicies{Target: "acme/prod", Set: Policies{Deduplication: new(true), TTL: new(time.Hour)}},
		AddSchema{Topic: ordersTopic, Schema: Schema{Type: 2, Data: []byte("{}")}},
		SplitBundle{Namespace: "acme/prod", At: 77},
		SetNodeState{Name: "n1", Boot: 1, State: Draining},
	}
}

func stateAfter(t testing.TB, commands ...Command) *State {
	t.Helper()
	s := NewState()
	applyAll(t, s, commands...)
	return s
}

func snapshotText(t testing.TB, tables tables) string {
	t.Helper()
	var text bytes.Buffer
	if err := tables.encode(&text); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestRepeatingACommandChangesNothing(t *testing.T) {
	s := NewState()
	for _, c := range catalogHistory() {
		applyAll(t, s, c)
		once := snapshotText(t, s.snapshot())
		if err := s.Apply(c); err != nil || snapshotText(t, s.snapshot()) != once {
			t.Errorf("repeating %#v gave %v or changed the state", c, err)
		}
	}
}

func TestCommandsLeaveEarlierSnapshotsAlone(t *testing.T) {
	s := NewState()
	for _, c := range catalogHistory() {
		before := s.snapshot()
		want := snapshotText(t, before)
		_ = s.Apply(c)
		if snapshotText(t, before) != want {
			t.Errorf("%#v changed a record in place", c)
		}
	}
}

func TestSnapshotRestoresWholeOrNotAtAll(t *testing.T) {
	text := snapshotText(t, stateAfter(t, catalogHistory()...).snapshot())
	restored := NewState()
	blank := snapshotText(t, restored.snapshot())
	for cut := range len(text) - 1 {
		if restored.restore(strings.NewReader(text[:cut])) == nil || snapshotText(t, restored.snapshot()) != blank {
			t.Fatalf("the first %d of %d bytes were restored", cut, len(text))
		}
	}
	if err := restored.restore(strings.NewReader(text)); err != nil || snapshotText(t, restored.snapshot()) != text {
		t.Fatalf("restore gave %v or another state", err)
	}
	newer := strings.Replace(text, `"format":1`, `"format":2`, 1)
	err := restored.restore(strings.NewReader(newer))
	if err == nil || !strings.Contains(err.Error(), "newer version") {
		t.Errorf("a newer format gave %v", err)
	}
}

func TestRejectedCommandsChangeNothing(t *testing.T) {
	s := stateAfter(t, catalogHistory()...)
	before := snapshotText(t, s.snapshot())
	for _, test := range []struct {
		command Command
		want    Reason
	}{
		{CreateTopic{Name: "persistent://no/such/topic"}, NotFound},
		{CreateTopic{Name: "persistent://acme/prod/clicks"}, Conflict},
		{CreateTopic{Name: "persistent://acme/prod/clicks-partition-3"}, NotFound},
		{SetPartitions{Name: "persistent://acme/prod/clicks", Partitions: 2}, Conflict},
		{SetPartitions{Name: "persistent://acme/prod/x", Partitions: MaxPartitions + 1}, Invalid},
		{SetPartitions{Name: ordersTopic, Partitions: 2}, Conflict},
		{CreateNamespace{Name: "nobody/prod"}, NotFound},
		{CreateNamespace{Name: "acme/wide", Bundles: MaxBundles + 1}, Invalid},
		{DeleteNamespace{Name: "acme/prod"}, Conflict},
		{DeleteTenant{Name: "acme"}, Conflict},
		{UpdatePolicies{Target: ordersTopic, Set: Policies{Replication: &Replication{2, 3, 2}}}, Invalid},
		{UpdatePolicies{Target: "acme/test"}, NotFound},
		{AddSchema{Topic: ordersTopic, Schema: Schema{Data: make([]byte, maxSchemaBytes+1)}}, Invalid},
		{SetNodeState{Name: "n1", Boot: 2, State: Active}, Conflict},
		{RaiseVersion{Version: 3}, Conflict},
	} {
		if err := s.Apply(test.command); !Rejected(err, test.want) || snapshotText(t, s.snapshot()) != before {
			t.Errorf("%T gave %v, want %s and no change", test.command, err, test.want)
		}
	}
}

func TestRecreatedTopicIsAnotherIncarnation(t *testing.T) {
	s := stateAfter(t, CreateTopic{Name: ordersTopic})
	deletion := DeleteTopic{Name: ordersTopic, Incarnation: s.Topic(ordersTopic).Incarnation}
	applyAll(t, s, deletion, CreateTopic{Name: ordersTopic}, deletion)
	if topic := s.Topic(ordersTopic); topic == nil || topic.Incarnation <= deletion.Incarnation {
		t.Fatalf("after a late repeat of the deletion the topic is %+v", topic)
	}
}

func TestTopicPoliciesLieOverThoseOfTheirNamespace(t *testing.T) {
	s := stateAfter(t, append(catalogHistory(),
		UpdatePolicies{Target: clicks, Set: Policies{TTL: new(time.Minute), Deduplication: new(false)}},
		UpdatePolicies{Target: clicks, Unset: Policies{Deduplication: new(false)}},
	)...)
	want := Policies{Deduplication: new(true), TTL: new(time.Minute)}
	if got := s.PoliciesOf(PartitionName(clicks, 1)); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

func TestSchemaVersionsAreSharedByPartitionsAndNeverReused(t *testing.T) {
	s := stateAfter(t,
		AddSchema{Topic: PartitionName(ordersTopic, 0), Schema: Schema{Data: []byte("a")}},
		DeleteSchemas{Topic: ordersTopic},
		AddSchema{Topic: PartitionName(ordersTopic, 1), Schema: Schema{Data: []byte("b")}},
	)
	if got := s.Schemas(ordersTopic); len(got) != 1 || got[0].Version != 1 {
		t.Errorf("got %+v, want version 1 alone", got)
	}
}

func FuzzCommandEncoding(f *testing.F) {
	for _, c := range catalogHistory() {
		data, err := encodeCommand(c)
		if err != nil {
			f.Fatal(err)
		}
		if decoded, err := decodeCommand(data); err != nil || !reflect.DeepEqual(decoded, c) {
			f.Fatalf("%#v came back as %#v, %v", c, decoded, err)
		}
		f.Add(data, uint(9))
	}
	f.Fuzz(func(t *testing.T, data []byte, bit uint) {
		if _, err := decodeCommand(data); err != nil {
			return
		}
		damaged := bytes.Clone(data)
		damaged[bit/8%uint(len(data))] ^= 1 << (bit % 8)
		if _, err := decodeCommand(damaged); err == nil {
			t.Error("a flipped bit went unnoticed")
		}
	})
}

func FuzzSnapshotDecoding(f *testing.F) {
	f.Add(snapshotText(f, stateAfter(f, catalogHistory()...).snapshot()))
	f.Fuzz(func(t *testing.T, text string) {
		if tables, err := decodeTables(strings.NewReader(text)); err == nil {
			if _, err := decodeTables(strings.NewReader(snapshotText(t, tables))); err != nil {
				t.Errorf("what was read can't be written and read again: %v", err)
			}
		}
	})
}
