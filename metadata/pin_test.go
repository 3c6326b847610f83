package metadata

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
)

const (
	prod   = "acme/prod"
	clicks = "persistent://acme/prod/clicks"
	plain  = "persistent://acme/prod/plain"
)

// acme makes a tenant with one of everything.
func acme() []Command {
	return []Command{
		PutTenant{Tenant: Tenant{Name: "acme"}},
		CreateNamespace{Name: prod},
		SetPartitions{Name: clicks, Partitions: 3},
		CreateTopic{Name: plain},
		AddSchema{Topic: plain, Schema: Schema{Data: []byte("a")}},
	}
}

func applyAll(t testing.TB, s *State, commands ...Command) {
	t.Helper()
	for _, c := range commands {
		if err := s.Apply(c); err != nil {
			t.Fatalf("%#v: %v", c, err)
		}
	}
}

func restored(t *testing.T, s *State) *State {
	t.Helper()
	copied := NewState()
	noError(t, copied.restore(strings.NewReader(snapshotText(t, s.snapshot()))))
	return copied
}

func TestALateCommandLeavesANewerObjectAlone(t *testing.T) {
	ttl := Policies{Retention: &Retention{}}
	for _, late := range []Command{
		PutTenant{Tenant: Tenant{Name: "acme", AdminRoles: []string{"former"}}},
		DeleteTenant{Name: "acme"},
		CreateNamespace{Name: "acme/test"},
		DeleteNamespace{Name: prod, WithTopics: true},
		SetGrant{Namespace: prod, Role: "former", Actions: []Action{Administer}},
		UpdatePolicies{Target: prod, Set: ttl},
		UpdatePolicies{Target: clicks, Set: ttl},
		UpdatePolicies{Target: plain, Set: ttl},
		CreateTopic{Name: plain + "2"},
		SetPartitions{Name: clicks, Partitions: 4},
		CreateStream{Topic: plain, Config: StreamConfig{MaxMessages: 1}},
		DeletePartitionedTopic{Name: clicks},
		AddSchema{Topic: plain, Schema: Schema{Data: []byte("b")}},
		DeleteSchemas{Topic: plain},
	} {
		for _, madeAt := range []int{1, 2} {
			s := stateAfter(t, RaiseVersion{Version: madeAt})
			applyAll(t, s, append(acme(), RaiseVersion{Version: 2})...)
			data, err := encodeCommand(Pinned{s.pinsFor(late), late})
			noError(t, err)
			pinned, err := decodeCommand(data)
			noError(t, err)
			got, want := fmt.Sprint(restored(t, s).Apply(pinned)), fmt.Sprint(restored(t, s).Apply(late))
			if got != want {
				t.Errorf("%#v in time gave %s, want %s", late, got, want)
			}

			applyAll(t, s, DeleteNamespace{Name: prod, WithTopics: true}, DeleteTenant{Name: "acme"})
			applyAll(t, s, acme()...)
			s = restored(t, s)
			before := snapshotText(t, s.snapshot())
			err = s.Apply(pinned)
			if !strings.Contains(fmt.Sprint(err), "created again") || snapshotText(t, s.snapshot()) != before {
				t.Errorf("%#v, for what was made at version %d, gave %v or changed the state", late, madeAt, err)
			}
		}
	}
}

func TestALateCommandLeavesANewerTopicOrSchemaAlone(t *testing.T) {
	s := stateAfter(t, append([]Command{RaiseVersion{Version: 2}}, acme()...)...)
	var late []Command
	for _, c := range []Command{
		DeletePartitionedTopic{Name: clicks}, UpdatePolicies{Target: clicks},
		AddSchema{Topic: clicks}, DeleteSchemas{Topic: plain},
	} {
		late = append(late, Pinned{s.pinsFor(c), c})
	}
	applyAll(t, s, DeletePartitionedTopic{Name: clicks}, SetPartitions{Name: clicks, Partitions: 3},
		DeleteSchemas{Topic: plain}, AddSchema{Topic: plain, Schema: Schema{Data: []byte("a")}})
	for _, c := range late {
		errorSays(t, s.Apply(c), "created again")
	}
}

func TestALateDeletionLeavesAnAdoptedPartition(t *testing.T) {
	name := PartitionName(ordersTopic, 1)
	for version, stays := range map[int]bool{1: false, 2: true} { // entries of version 1 replay as they first applied
		s := stateAfter(t, RaiseVersion{Version: version}, CreateTopic{Name: name},
			SetPartitions{Name: ordersTopic, Partitions: 2})
		deletion := DeleteTopic{Name: name, Incarnation: s.Topic(name).Incarnation}
		_, err := s.checkProposal(Pinned{Command: deletion}, growth{}, 0)
		errorSays(t, err, "is a partition")
		if err := s.Apply(deletion); (err != nil) != stays || (s.Topic(name) != nil) != stays {
			t.Errorf("version %d: %v", version, err)
		}
	}
}

func TestVersion1StoresNoPinNorIncarnationNorTombstone(t *testing.T) {
	s := stateAfter(t, append(acme(), DeletePartitionedTopic{Name: clicks})...)
	errorSays(t, s.Apply(Pinned{Command: DeleteTenant{}}), "weir cluster upgrade")
	errorSays(t, s.Apply(PutTenant{Tenant: Tenant{Name: "x", Incarnation: 1}}), "weir cluster upgrade")
	if text := snapshotText(t, s.snapshot()); s.Tenant("acme").Incarnation+s.Namespace(prod).Incarnation != 0 ||
		s.cluster.Incarnation != 4 || strings.Contains(text, "tombstone") {
		t.Errorf("the snapshot is %s", text)
	}
	noError(t, s.Apply(CreateTopic{Name: PartitionName(clicks, 0)})) // as the first release would
}

func TestAPinnedCommandIsDecodedStrictly(t *testing.T) {
	c := Pinned{[]Pin{{Kind: TopicPin}}, DeleteTenant{}}
	for _, opening := range []string{`"pins":[{`, `"command":{`} {
		_, err := decodeCommand(withNovelField(t, c, opening))
		errorSays(t, err, `"novel"`)
	}
	_, body, err := marshalCommand(c)
	noError(t, err)
	_, err = unmarshalCommand("Pinned", bytes.Replace(body, []byte(TopicPin), []byte("novel"), 1))
	errorSays(t, err, `"novel"`)
}

func TestTheLatestTombstonesAreKept(t *testing.T) {
	s := stateAfter(t, RaiseVersion{Version: 2})
	const count = 2*keptTombstones + 1
	for i := range count {
		applyAll(t, s, SetPartitions{Name: groupTopic(i), Partitions: 1}, DeletePartitionedTopic{Name: groupTopic(i)})
	}
	s = restored(t, s)
	if len(s.tombstones) != keptTombstones {
		t.Errorf("%d are kept", len(s.tombstones))
	}
	errorSays(t, s.Apply(CreateTopic{Name: PartitionName(groupTopic(count-keptTombstones), 0)}), "which was deleted")
	noError(t, s.Apply(CreateTopic{Name: PartitionName(groupTopic(count-keptTombstones-1), 0)}))
}

func TestASnapshotThatBringsADeletionCountsAsOne(t *testing.T) {
	behind, ahead := stateAfter(t, acme()...), stateAfter(t, append(acme(), DeletePartitionedTopic{Name: clicks})...)
	stop := behind.WatchDeletions()
	noError(t, behind.restore(strings.NewReader(snapshotText(t, ahead.snapshot()))))
	if deleted := stop(); len(deleted) != 3 {
		t.Errorf("the watch saw %v", deleted)
	}
	_, err := behind.checkProposal(Pinned{Command: CreateTopic{Name: PartitionName(clicks, 0)}}, growth{}, 0)
	errorSays(t, err, "which was deleted")
}
