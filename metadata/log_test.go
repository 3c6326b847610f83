package metadata

import (
	"reflect"
	"slices"
	"testing"
)

// logFixture is a state with one topic, whose message log has ledger 1 open.
type logFixture struct {
	*testing.T
	*State
	ref LogRef
}

var oneStore = Opening{Stores: []string{"s1"}, WriteQuorum: 1, AckQuorum: 1}

func newLogFixture(t *testing.T) logFixture {
	f := logFixture{t, NewState(), LogRef{"persistent://public/default/a", 1, MessageLog}}
	f.accepts(CreateTopic{Name: f.ref.Topic})
	f.accepts(RollLog{Log: f.ref, Token: 1, Open: &oneStore})
	return f
}

func (f logFixture) current() Log { return f.Topic(f.ref.Topic).Messages }

// accepts applies a command after encoding and decoding it, as Raft would.
func (f logFixture) accepts(c Command) {
	f.Helper()
	data, err := encodeCommand(c)
	if err == nil {
		c, err = decodeCommand(data)
	}
	if err == nil {
		err = f.Apply(c)
	}
	if err != nil {
		f.Fatalf("%+v: %v", c, err)
	}
}

func (f logFixture) refuses(reason Reason, c Command) {
	f.Helper()
	before, counter := f.current(), f.cluster.Ledger
	before.Ledgers = slices.Clone(before.Ledgers)
	err := f.Apply(c)
	if !Rejected(err, reason) || !reflect.DeepEqual(before, f.current()) || counter != f.cluster.Ledger {
		f.Fatalf("%+v gave %v, want %s and no change; the log is %+v", c, err, reason, f.current())
	}
}

func (f logFixture) lists(ids ...uint64) {
	f.Helper()
	if !slices.EqualFunc(f.current().Ledgers, ids, func(ledger Ledger, id uint64) bool { return ledger.ID == id }) {
		f.Fatalf("the log is %+v, want ledgers %v", f.current(), ids)
	}
}

func TestRollLogMayBeRepeatedButNotReplayed(t *testing.T) {
	f := newLogFixture(t)
	before := f.current()
	roll := RollLog{Log: f.ref, Version: 1, Token: 2,
		Seal: &Seal{Ledger: 1, Entries: 2, EndSequence: 5, LastTime: 9}, Open: &oneStore}
	f.accepts(roll)
	f.accepts(roll)
	f.lists(1, 2)
	if f.current().Open().FirstSequence != 5 || before.Ledgers[0].Sealed {
		t.Fatalf("the log is %+v, and a reader's copy %+v", f.current(), before)
	}
	rival := roll
	rival.Token = 3
	f.refuses(Conflict, rival)

	f.accepts(RollLog{Log: f.ref, Version: 3, Token: 4, Seal: &Seal{Ledger: 2, EndSequence: 5}})
	f.lists(1)
	f.refuses(Conflict, roll)
	f.refuses(Conflict, RollLog{Log: f.ref, Token: 1, Open: &oneStore})

	f.accepts(TrimLog{Log: f.ref, Below: 4})
	f.lists(1)
	f.accepts(TrimLog{Log: f.ref, Below: 5})
	f.lists()
	if f.current().Next != 5 || f.current().LastTime != 9 {
		t.Errorf("the trimmed log is %+v", f.current())
	}
}

func TestLogCommandsRefuseWhatIsWrong(t *testing.T) {
	f := newLogFixture(t)
	seal := Seal{Ledger: 1, Entries: 1, EndSequence: 1}
	f.refuses(Invalid, RollLog{Log: f.ref, Version: 1, Seal: &Seal{Ledger: 1, Entries: 2, EndSequence: 1}})
	f.refuses(Invalid, RollLog{Log: f.ref, Version: 1, Seal: &seal,
		Open: &Opening{Stores: []string{"s", "s"}, WriteQuorum: 2, AckQuorum: 2}})
	f.refuses(Conflict, RollLog{Log: f.ref, Version: 1, Open: &oneStore})
	f.refuses(NotFound, TrimLog{Log: LogRef{f.ref.Topic, 2, MessageLog}})
	f.refuses(Conflict, RepairLedger{Log: f.ref, Ledger: 1, Stores: []string{"s2"}, WriteQuorum: 1})
	for _, c := range []Command{
		RollLog{Log: f.ref, Epoch: 7, Version: 1, Seal: &seal}, ReserveLedger{Log: f.ref, Epoch: 7, Open: 1},
		CommitTakeover{Log: f.ref, Epoch: 7, Seal: seal}, TrimLog{Log: f.ref, Epoch: 7},
		AcceptLoss{Log: f.ref, Epoch: 7, Ledger: 1, Seal: &seal},
	} {
		f.refuses(Superseded, c)
	}
}

func TestTakeoverNeedsItsReservation(t *testing.T) {
	f := newLogFixture(t)
	f.accepts(ReserveLedger{Log: f.ref, Open: 1, Token: 5})
	f.accepts(ReserveLedger{Log: f.ref, Open: 1, Token: 5})
	f.accepts(ReserveLedger{Log: f.ref, Open: 1, Token: 6})
	commit := func(pending uint64) Command {
		return CommitTakeover{Log: f.ref, Seal: Seal{Ledger: 1, Entries: 1, EndSequence: 1},
			Recovered: &Recovered{Opening: oneStore, Seal: Seal{Ledger: pending, Entries: 1, EndSequence: 4}}}
	}
	f.refuses(Conflict, commit(2))
	f.accepts(commit(3))
	f.lists(1, 3)
	f.refuses(Conflict, commit(3))
	f.refuses(Conflict, ReserveLedger{Log: f.ref, Open: 1, Token: 5})
	f.refuses(Conflict, RollLog{Log: f.ref, Version: 1, Token: 6, Seal: &Seal{Ledger: 1}})
	topics, next := f.LedgerHolders()
	if len(topics) != 1 || next != 4 || f.current().Pending != 0 || f.current().Next != 4 {
		t.Errorf("the next ledger is %d, and the log %+v", next, f.current())
	}
}

func TestSuspicionUndoesARepairUnderWay(t *testing.T) {
	f := newLogFixture(t)
	f.accepts(RollLog{Log: f.ref, Version: 1, Token: 2,
		Seal: &Seal{Ledger: 1, Entries: 3, EndSequence: 3, Unchecked: 1}})
	repair := RepairLedger{Log: f.ref, Ledger: 1, Stores: []string{"s1", "s2"}, WriteQuorum: 2}
	f.accepts(SuspectLedger{Log: f.ref, Ledger: 1})
	f.refuses(Conflict, repair)
	repair.Revision = 1
	f.accepts(repair)
	f.refuses(Conflict, repair)
	if ledger := f.current().Ledgers[0]; ledger.Suspect || ledger.Unchecked != 0 || ledger.WriteQuorum != 2 {
		t.Errorf("the repaired ledger is %+v", ledger)
	}
}

func TestSkippedSequencesFollowTheSeal(t *testing.T) {
	f := newLogFixture(t)
	f.skipSequences()
	f.accepts(CommitTakeover{Log: f.ref, Seal: Seal{Ledger: 1, Entries: 2, EndSequence: 5}})
	f.skipSequences()
	const end = 5 + 2*unseenSequences
	if log := f.current(); log.Next != end || log.Ledgers[0].EndSequence != end ||
		!slices.Equal(log.Ledgers[0].Lost, []Gap{{2, 2, 5, end}}) {
		t.Errorf("the log is %+v", log)
	}
}
