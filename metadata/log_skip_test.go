package metadata

import (
	"slices"
	"testing"
)

func TestTakeoverSkipsSequencesOnlyFromVersion2(t *testing.T) {
	for _, entries := range []int64{0, 3} {
		s, name := NewState(), "persistent://"+DefaultNamespace+"/t"
		applyAll(t, s, CreateTopic{Name: name})
		ref := LogRef{Topic: name, Incarnation: s.Topic(name).Incarnation, Kind: MessageLog}
		_, epoch, _ := s.Log(ref)
		opening := Opening{Stores: []string{"s"}, WriteQuorum: 1, AckQuorum: 1}
		applyAll(t, s, RollLog{Log: ref, Epoch: epoch, Token: 1, Open: &opening})
		seal := Seal{Ledger: 1, Entries: entries, EndSequence: entries}
		takeover := CommitTakeover{Log: ref, Epoch: epoch, Seal: seal, SkipTo: 100}
		errorSays(t, s.Apply(takeover), "weir cluster upgrade")
		applyAll(t, s, RaiseVersion{Version: 2}, takeover)
		log, _, _ := s.Log(ref)
		want := []Gap{{FromIndex: entries, ToIndex: entries, FromSequence: entries, ToSequence: 100}}
		if log.Next != 100 || len(log.Ledgers) != 1 || !slices.Equal(log.Ledgers[0].Lost, want) {
			t.Errorf("after %d entries the log is %+v", entries, log)
		}
	}
}

func TestLedgerInheritsATimeFromTheFutureOnlyAtVersion1(t *testing.T) {
	for version, want := range map[int]int64{1: 1000, 2: 20} {
		l := Log{LastTime: 1000, Ledgers: []Ledger{{ID: 1, FirstTime: 10}}}
		err := l.seal(Seal{Ledger: 1, Entries: 1, EndSequence: 1, LastTime: 20}, version)
		if err != nil || l.LastTime != want {
			t.Errorf("at version %d the last time is %d, want %d (%v)", version, l.LastTime, want, err)
		}
	}
}
