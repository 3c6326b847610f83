package metadata

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// follower keeps a copy of the topics from a feed alone.
type follower struct {
	*Feed
	topics map[string]*Topic
}

func (f *follower) catchUp(t *testing.T) {
	changes := f.Take()
	if changes.Reset {
		f.topics = map[string]*Topic{}
		for _, topic := range changes.All {
			f.topics[topic.Name] = topic
		}
	}
	for _, c := range changes.Topics {
		if f.topics[c.Name] != c.Old {
			t.Fatalf("a change of %s starts from %+v, and the last ended at %+v", c.Name, c.Old, f.topics[c.Name])
		}
		f.topics[c.Name] = c.New
		if c.New == nil {
			delete(f.topics, c.Name)
		}
	}
}

func TestFeedAndIndexFollowRandomCommands(t *testing.T) {
	random, s := rand.New(rand.NewPCG(1, 2)), NewState()
	f := &follower{Feed: s.Follow(TopicSettings | TopicLogs)}
	defer f.Close()
	opened := 0
	for range 5000 {
		namespace := []string{DefaultNamespace, "public/other"}[random.IntN(2)]
		name := fmt.Sprintf("persistent://%s/t%d", namespace, random.IntN(12))
		record := cmp.Or(s.Topic(name), new(Topic))
		ref := LogRef{Topic: name, Incarnation: record.Incarnation, Kind: MessageLog}
		roll := RollLog{Log: ref, Version: record.Messages.Version, Token: random.Uint64(),
			Open: &Opening{Stores: []string{"a"}, WriteQuorum: 1, AckQuorum: 1}}
		if open := record.Messages.Open(); open != nil {
			roll.Seal = &Seal{Ledger: open.ID, Entries: 1, EndSequence: open.FirstSequence + 1}
			opened++
		}
		commands := []Command{
			CreateNamespace{Name: namespace}, CreateTopic{Name: name}, CreateTopic{Name: name}, roll, roll,
			DeleteTopic{Name: name, Incarnation: record.Incarnation}, TrimLog{Log: ref, Below: 3},
			SetPartitions{Name: name, Partitions: 2}, DeletePartitionedTopic{Name: name},
			UpdatePolicies{Target: name, Set: Policies{Deduplication: new(true)}},
			CreateStream{Topic: name, Config: StreamConfig{Subjects: []string{name}}},
		}
		_ = s.Apply(commands[random.IntN(len(commands))]) // Many are refused, and must then report nothing wrong.
		switch random.IntN(200) {
		case 0:
			_ = s.Apply(DeleteNamespace{Name: "public/other", WithTopics: true})
		case 1:
			var snapshot bytes.Buffer
			if err := s.snapshot().encode(&snapshot); err != nil || s.restore(&snapshot) != nil {
				t.Fatal("can't restore a snapshot", err)
			}
		}
		if random.IntN(5) > 0 {
			continue
		}
		f.catchUp(t)
		if !maps.Equal(f.topics, s.topics) {
			t.Fatalf("the follower has %v, and the state %v", f.topics, s.topics)
		}
		for _, b := range s.Namespace(DefaultNamespace).Bundles {
			want := slices.DeleteFunc(s.Topics(""), func(topic *Topic) bool {
				return NamespaceOf(topic.Name) != DefaultNamespace || !b.Contains(Hash(topic.Name))
			})
			got, count := sortByName(s.TopicsIn(DefaultNamespace, b)), s.TopicCountIn(DefaultNamespace, b)
			if !slices.Equal(got, want) || count != len(want) {
				t.Fatalf("bundle %s lists %d topics and counts %d, want %d", b, len(got), count, len(want))
			}
		}
	}
	if opened == 0 {
		t.Error("no ledger was ever opened")
	}
}

func TestFeedReportsOnlyWhatItWasAskedFor(t *testing.T) {
	const plain, stream = "persistent://public/default/plain", "persistent://public/default/stream"
	s := NewState()
	streams, settings := s.Follow(TopicStreams), s.Follow(TopicSettings)
	streams.Take()
	settings.Take()
	expect := func(f *Feed, c Command, want ...string) Changes {
		t.Helper()
		if err := s.Apply(c); err != nil {
			t.Fatal(err)
		}
		changes := f.Take()
		var got []string
		for _, c := range changes.Topics {
			got = append(got, c.Name)
		}
		if !slices.Equal(got, want) {
			t.Errorf("after %T the feed has %v, want %v", c, got, want)
		}
		return changes
	}
	dedup := Policies{Deduplication: new(true)}
	expect(streams, CreateStream{Topic: stream, Config: StreamConfig{Subjects: []string{"s"}}}, stream)
	expect(streams, UpdatePolicies{Target: stream, Set: dedup})
	expect(streams, SetPartitions{Name: plain, Partitions: 1})
	settings.Take()
	expect(settings, UpdatePolicies{Target: plain, Set: dedup}, PartitionName(plain, 0))

	policy := expect(settings, UpdatePolicies{Target: DefaultNamespace, Set: dedup}).Namespaces[0]
	split := expect(settings, SplitBundle{Namespace: DefaultNamespace, At: 7}).Namespaces[0]
	expect(settings, RegisterNode{Node: Node{Name: "n", Store: "s"}})
	first := s.Namespace(DefaultNamespace).Bundles[0]
	move := expect(settings, AssignBundles{[]Assignment{{DefaultNamespace, first, "n"}}}).Namespaces[0]
	if !PoliciesChanged(policy) || PoliciesChanged(split) || len(Reassigned(split)) != 0 || len(Reassigned(move)) != 1 {
		t.Errorf("a policy, a split and a move are told apart wrongly: %+v, %+v, %+v", policy, split, move)
	}
}
