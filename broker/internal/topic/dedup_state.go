package topic

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/strictjson"
	"github.com/weir/weir/broker/internal/topic/dedup"
)

const (
	// A snapshot is due after this many entries or bytes, which bounds the replay at load. But it
	// waits until dedupSnapshotRatio times the size of the last one has been published.
	dedupSnapshotEntries = 10_000
	dedupSnapshotBytes   = 16 << 20
	dedupSnapshotRatio   = 4
	// maxClaims is how many claims make a snapshot due, which then replaces them.
	maxClaims = 1000

	// At version 1 a load knows only the ids that it replays. So the replay starts heldBackSnapshots
	// earlier than it could, which covers the 64 MiB that a stock client holds for resending.
	heldBackSnapshots = 4
	// Retention may take those messages once they are resendWindow old. That is how long stock
	// clients go on resending by default.
	resendWindow = 30 * time.Second
	// The first release holds nothing back, so a load also reads some messages from before its record.
	recallMessages = 16_000
	recallBytes    = 16 << 20
	recallTimeout  = 2 * time.Second
)

// deduplication is a topic's table of ids, and what keeps it across loads: a snapshot in the state
// log, the claims since then, and the messages since then.
type deduplication struct {
	table *dedup.Table
	// end is the sequence of the next append.
	end int64
	// entries and bytes count what was appended since a snapshot was last due. A batch counts as uncompressed.
	entries, bytes int
	// version is the format of that snapshot. It never falls, even on a node that is late to see an upgrade.
	version int
	// taking counts the snapshots that wait for their appends.
	taking int

	// record is the latest snapshot whose appends are all confirmed, and claims are those made
	// since it was taken. claimsDropped counts the earlier ones.
	record        dedupSnapshot
	claims        []claim
	claimsDropped int
	// unsavedClaims counts those that are not durable yet.
	unsavedClaims int
	// durable is the through of the snapshot in the state log. Loading replays the messages from there.
	durable int64

	// heldBack is the through for a snapshot at version 1, and checkpoints are the values that it takes next.
	heldBack    int64
	checkpoints []int64

	// lostMessages says that the loaded record covers messages that the log no longer has.
	lostMessages bool

	warned [dedup.LossKinds]time.Time
}

type dedupSnapshot struct {
	kind    recordKind
	data    []byte
	through int64
}

// claim says that the frames under a producer name belong to a role from a sequence on. A frame
// doesn't name its role, since its client could forge that.
type claim struct {
	name string
	// Role is kept as bytes, since it need not be valid UTF-8.
	Role []byte `json:"role"`
	From int64  `json:"from"`
}

func newDeduplication(table *dedup.Table, through int64) *deduplication {
	return &deduplication{table: table, end: through, durable: through, heldBack: through, version: 1}
}

func (t *Topic) dedupVersion() int { return max(t.dedup.version, min(t.service.state.Version(), 2)) }

// appended counts an entry, and reports whether a snapshot is due.
func (d *deduplication) appended(e entry.Entry) (due bool) {
	d.end = e.End()
	d.entries++
	d.bytes += len(e)
	enough := d.entries >= dedupSnapshotEntries || d.bytes >= dedupSnapshotBytes
	if !enough || d.bytes < dedupSnapshotRatio*len(d.record.data) {
		return false
	}
	d.entries, d.bytes = 0, 0
	d.checkpoints = append(d.checkpoints, d.end)
	if len(d.checkpoints) > heldBackSnapshots {
		d.replayNoLower(d.checkpoints[0])
		d.checkpoints = slices.Delete(d.checkpoints, 0, 1)
	}
	return true
}

// replayNoLower makes the next snapshot give up the messages below a sequence.
func (d *deduplication) replayNoLower(sequence int64) {
	d.heldBack = max(d.heldBack, min(sequence, d.end))
}

// snapshotDedup encodes the table, and hands that to the state log once all that it describes is confirmed.
func (t *Topic) snapshotDedup() {
	d := t.dedup
	d.table.ExpireContents(d.end)
	d.version = t.dedupVersion()
	var snapshot dedupSnapshot
	if d.version == 1 {
		snapshot = dedupSnapshot{dedupRecordV1, d.table.EncodeV1(d.heldBack), d.heldBack}
	} else {
		snapshot = dedupSnapshot{dedupRecord, d.table.Encode(d.end), d.end}
		d.entries, d.bytes = 0, 0
	}
	claims := d.claimsDropped + len(d.claims)
	d.taking++
	t.afterAppends(func(err error) {
		d.taking--
		if err == nil && t.dedup == d {
			d.record, d.claims, d.claimsDropped = snapshot, slices.Clone(d.claims[claims-d.claimsDropped:]), claims
			t.state.dedupChanged()
		}
	})
}

// dedupAllowsTrim reports whether a load would do without the messages below a sequence, the
// newest of which has that age. If not, it may ask for a snapshot that lets a later trim go on.
func (t *Topic) dedupAllowsTrim(below int64, age time.Duration, lowDisk bool) bool {
	d := t.dedup
	if d == nil || below <= d.durable {
		return true
	}
	if lowDisk || age >= resendWindow {
		d.replayNoLower(below)
	}
	if d.taking == 0 && d.record.through < below && (t.dedupVersion() > 1 || d.heldBack >= below) {
		t.snapshotDedup()
	}
	return false
}

// claimName records that a role has attached under a name. At version 1 roles are told apart only
// until the next load.
func (t *Topic) claimName(name, role string) {
	d := t.dedup
	if t.dedupVersion() == 1 {
		return
	}
	c := claim{name: name, Role: []byte(role), From: d.end}
	d.claims = append(d.claims, c)
	t.state.nameClaimed(c)
	if d.version == 1 || len(d.claims) >= maxClaims && d.taking == 0 {
		t.snapshotDedup()
	}
	d.unsavedClaims++
	t.state.whenDurable(func(error) { d.unsavedClaims-- })
}

// dedupSave is a snapshot that publishes and new producers wait for.
type dedupSave struct {
	done    chan struct{}
	waiters []func(error)
	// err is why it failed. The topic then stops, and takes no publish meanwhile.
	err error
}

// saveDedupFirst writes a snapshot, or that deduplication is off, and holds publishes and new
// producers until that is durable. Otherwise a crash could lose ids that had receipts, or bring
// back forgotten ids that a new client is using again.
func (t *Topic) saveDedupFirst() {
	save := &dedupSave{done: make(chan struct{})}
	t.dedupSave = save
	if t.dedup != nil {
		t.snapshotDedup()
	} else {
		t.state.dedupChanged()
	}
	finish := func(err error) {
		if err != nil {
			go t.fail(err)
		} else if t.dedupSave == save {
			t.dedupSave = nil
		}
		save.err = err
		close(save.done)
		for _, waiter := range save.waiters {
			waiter(err)
		}
	}
	t.afterAppends(func(err error) {
		if err != nil {
			finish(err)
			return
		}
		t.state.whenDurable(finish)
	})
}

// awaitDedupSaved lets go of the lock until no save holds publishes, and reports whether that came about in time.
func (t *Topic) awaitDedupSaved(limit time.Duration) bool {
	deadline := time.Now().Add(limit)
	for save := t.dedupSave; save != nil; save = t.dedupSave {
		if save.err != nil || !time.Now().Before(deadline) {
			return false
		}
		t.mu.Unlock()
		select {
		case <-save.done:
		case <-time.After(time.Until(deadline)):
		}
		t.mu.Lock()
	}
	return true
}

// appendRecords appends all that the state log keeps of deduplication, which is off if d is nil or
// has no snapshot yet.
func (d *deduplication) appendRecords(commit []byte) (_ []byte, through int64) {
	if d == nil || d.record.data == nil {
		return appendRecord(commit, dedupRecordV1, "", nil), 0
	}
	return appendClaims(appendRecord(commit, d.record.kind, "", d.record.data), d.claims), d.record.through
}

func appendClaims(commit []byte, claims []claim) []byte {
	for _, c := range claims {
		commit = appendRecord(commit, claimRecord, c.name, mustJSON(c))
	}
	return commit
}

func decodeDedup(kind recordKind, data []byte) (*deduplication, error) {
	decode, version := dedup.Decode, 2
	if kind == dedupRecordV1 {
		if len(data) == 0 {
			return nil, nil
		}
		decode, version = dedup.DecodeV1, 1
	}
	table, through, err := decode(data, dedup.DefaultLimits)
	if err != nil {
		return nil, err
	}
	d := newDeduplication(table, through)
	d.version, d.record = version, dedupSnapshot{kind, slices.Clone(data), through}
	return d, nil
}

// restoreClaim takes a claim from the state log. It counts only after a snapshot of format 2.
func (d *deduplication) restoreClaim(name string, data []byte) error {
	c := claim{name: name}
	if err := strictjson.Unmarshal(data, &c); err != nil {
		return err
	}
	if d != nil && d.version > 1 {
		d.claims = append(d.claims, c)
	}
	return nil
}

// adoptDedup takes over what a load has restored. stale says that the state log has a record
// though deduplication is off.
func (t *Topic) adoptDedup(d *deduplication, stale bool) {
	t.setDedup(d)
	if stale {
		t.saveDedupFirst()
	}
	if d == nil {
		return
	}
	// A claim may lie past the end of the log, if the appends ahead of it were lost in a crash. It
	// would take effect amid later frames at the next load, so a snapshot replaces it first. The ids
	// of lost messages must go too, before a trim removes the gap that shows the loss.
	if d.lostMessages || slices.ContainsFunc(d.claims, func(c claim) bool { return c.From > d.end }) {
		t.saveDedupFirst()
	} else if len(d.checkpoints) > 0 {
		t.snapshotDedup() // One fell due during the replay.
	}
	t.limitDedupProducers()
}

// forgetLostIDs lets messages be sent again that the log has lost since a snapshot was taken. It
// comes before the replay.
func (t *Topic) forgetLostIDs(d *deduplication) {
	first, end := t.log.Bounds()
	lostFrom := min(d.table.SetGaps(t.dedupGaps()), end) // A restored log may just end too soon.
	if first > d.end {
		lostFrom = 0 // No trim passes the snapshot, so a recovery has skipped ledgers that it didn't know.
	}
	// A record of format 1 has no ids and no gaps.
	d.lostMessages = end < d.end || d.version > 1 && lostFrom < d.end
	if !d.lostMessages {
		return
	}
	d.durable, d.heldBack = min(d.durable, end), min(d.heldBack, end)
	t.logger().Warn("messages were lost, so deduplication forgot the ids of the producers that may have sent them",
		zap.Int64("from", lostFrom), zap.Int("producers", d.table.ForgetFrom(lostFrom)))
}

func (t *Topic) dedupGaps() (gaps []dedup.Gap) {
	for _, g := range t.gaps.runs {
		gaps = append(gaps, dedup.Gap{From: g.FromSequence, To: g.ToSequence})
	}
	return gaps
}

// replay brings a snapshot up to the end of the log.
func (d *deduplication) replay(ctx context.Context, log messageLog, maxReadBytes int) error {
	_, end := log.Bounds()
	if d.version == 1 {
		d.recall(ctx, log, maxReadBytes)
	}
	claims := d.claims
	claimUpTo := func(sequence int64) {
		for ; len(claims) > 0 && claims[0].From <= sequence; claims = claims[1:] {
			d.table.Claim(claims[0].name, string(claims[0].Role))
		}
	}
	err := eachEntry(ctx, log, d.end, end, maxReadBytes, func(e entry.Entry) {
		claimUpTo(e.First())
		d.bytes += withFrame(e, func(producer string, f *dedup.Frame) {
			if d.version == 1 {
				d.table.ReplayV1(producer, f, e.First())
			} else {
				d.table.Add(d.table.Current(producer), f, e.First())
			}
		})
		d.appended(e)
	})
	if err != nil {
		return fmt.Errorf("replay the messages from sequence %d for deduplication: %w", d.end, err)
	}
	claimUpTo(math.MaxInt64)
	d.end = end // past the sequences that an accepted loss skipped
	if d.version == 1 {
		d.table.EndReplayV1()
	}
	return nil
}

// recall reads the last messages of the log, as far as they are below the record's through. They
// only save duplicates, so the load goes on without those that can't be read.
func (d *deduplication) recall(ctx context.Context, log messageLog, maxReadBytes int) {
	_, from := log.Bounds()
	messages, bytes := int64(recallMessages), int64(recallBytes)
	for _, l := range slices.Backward(log.Ledgers()) {
		count := l.EndSequence - l.FirstSequence
		if count == 0 {
			continue
		}
		size := l.Bytes/count + 1
		taken := min(count, messages, bytes/size+1)
		from, messages, bytes = l.EndSequence-taken, messages-taken, bytes-taken*size
		if taken < count || bytes <= 0 {
			break
		}
	}
	ctx, cancel := context.WithTimeout(ctx, recallTimeout)
	defer cancel()
	_ = eachEntry(ctx, log, from, d.end, maxReadBytes, func(e entry.Entry) { withFrame(e, d.table.Recall) })
}

// eachEntry visits the entries that hold the sequences [from, to).
func eachEntry(ctx context.Context, log messageLog, from, to int64, maxReadBytes int, visit func(entry.Entry)) error {
	for from < to {
		entries, err := log.Read(ctx, from, dedupSnapshotEntries, maxReadBytes)
		if err != nil || len(entries) == 0 {
			return err
		}
		for _, e := range entries {
			if e.First() >= to || ctx.Err() != nil {
				return ctx.Err()
			}
			visit(e)
			from = e.End()
		}
	}
	return nil
}

// withFrame calls use for an entry that came from a Pulsar producer. It returns how much opening
// the entry added to its size.
func withFrame(e entry.Entry, use func(producer string, f *dedup.Frame)) (inflatedBytes int) {
	info, err := message.Peek(e.Body())
	if err != nil {
		return 0
	}
	in := publication{entry: e, info: info}
	defer in.release()
	in.open()
	if in.batch == nil && info.Batched && string(info.Producer) == natsProducer {
		return 0
	}
	f := in.frame()
	use(string(info.Producer), &f)
	return in.inflatedBytes()
}
