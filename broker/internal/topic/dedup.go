package topic

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/message"
)

const (
	// maxDedupProducers is how many producers a topic remembers. Past it, those that have been
	// silent longest and aren't connected are forgotten.
	maxDedupProducers = 10_000
	// A snapshot is due after this many entries or bytes, which bounds the replay at load.
	dedupSnapshotEntries = 10_000
	dedupSnapshotBytes   = 16 << 20
)

// dedup remembers the highest sequence id of each producer, so that a resend is stored once.
// A nil *dedup, which is deduplication switched off, accepts everything.
type dedup struct {
	producers map[string]*producerSequence
	// through is the sequence up to which the stored ids are complete, and durable is the same
	// for the last snapshot in the state log. Loading replays the messages from there.
	through, durable int64
	// What has been confirmed since the last snapshot.
	entries, bytes int
}

type producerSequence struct {
	accepted sequenceMark // of what was appended
	Stored   sequenceMark `json:"stored"` // of what is confirmed
	Seen     int64        `json:"seen"`   // the topic's sequence when it last published
}

// sequenceMark is how far a producer has come. Go and C++ name only the first id of a batch, so
// beside the highest ID that was named there is the Reach of the batches, had their ids no gaps.
type sequenceMark struct {
	ID    int64 `json:"id"`
	Reach int64 `json:"reach"`
	// Frame is the checksum of the last frame, by which its resend is known whatever its ids.
	Frame uint32 `json:"frame,omitempty"`
}

type dedupSnapshot struct {
	Through   int64                        `json:"through"`
	Producers map[string]*producerSequence `json:"producers"`
}

func newDedup(through int64) *dedup {
	return &dedup{producers: map[string]*producerSequence{}, through: through, durable: through}
}

func (d *dedup) lastAccepted(producer string) int64 {
	if d == nil || d.producers[producer] == nil {
		return -1
	}
	return d.producers[producer].accepted.ID
}

// accept reports whether a publish is new, and if so notes in item what confirm will need.
func (d *dedup) accept(producer string, info message.Info, item *pending) bool {
	if d == nil {
		return true
	}
	sequence := d.producers[producer]
	if sequence == nil {
		none := sequenceMark{ID: -1, Reach: -1}
		sequence = &producerSequence{accepted: none, Stored: none, Seen: d.through}
		d.producers[producer] = sequence
	}
	// A batch that only overlaps what is stored is kept: a duplicate is better than a loss.
	was, reach := sequence.accepted, max(info.HighestSequenceID, info.SequenceID+int64(info.Count-1))
	mark := sequenceMark{ID: max(was.ID, info.HighestSequenceID), Reach: max(was.Reach, reach)}
	mark.Frame = binary.BigEndian.Uint32(item.entry.Body()[message.ChecksumSize-4:])
	if info.HighestSequenceID >= 0 && mark.ID == was.ID && mark.Reach == was.Reach {
		if mark.Frame == was.Frame || info.Count == 1 {
			return false
		}
		if mark.Reach = lastSequenceID(item.entry); mark.Reach <= was.Reach {
			return false
		}
	}
	// All chunks of a message share its id, so only the last may use it up.
	if info.Chunks == 0 || info.ChunkID == info.Chunks-1 {
		sequence.accepted, item.sequence, item.mark = mark, sequence, mark
	}
	return true
}

// lastSequenceID looks inside a batch that seems to be a duplicate, since ids with gaps, such as
// file offsets, may reach further than its count suggests. It is -1 for one that can't be read.
func lastSequenceID(e entry.Entry) int64 {
	messages, err := message.Unpack(e.Body(), maxUnpackedBytes)
	if err != nil {
		return -1
	}
	return messages[len(messages)-1].SequenceID
}

func (d *dedup) confirm(item pending) {
	if d == nil {
		return
	}
	if item.sequence != nil {
		item.sequence.Stored, item.sequence.Seen = item.mark, item.entry.First()
	}
	d.through = item.entry.End()
	d.entries++
	d.bytes += len(item.entry)
}

func (d *dedup) snapshotDue() bool {
	return d != nil && (d.entries >= dedupSnapshotEntries || d.bytes >= dedupSnapshotBytes)
}

// snapshot encodes the confirmed state, after forgetting the producers that are too many.
func (d *dedup) snapshot(connected map[string]*Producer) []byte {
	if d == nil {
		return nil
	}
	if excess := len(d.producers) - maxDedupProducers; excess > 0 {
		names := slices.SortedFunc(maps.Keys(d.producers), func(a, b string) int {
			return cmp.Compare(d.producers[a].Seen, d.producers[b].Seen)
		})
		for _, name := range names[:excess] {
			if s := d.producers[name]; connected[name] == nil && s.accepted == s.Stored {
				delete(d.producers, name)
			}
		}
	}
	d.entries, d.bytes = 0, 0
	return mustJSON(dedupSnapshot{Through: d.through, Producers: d.producers})
}

// decodeDedup undoes snapshot.
func decodeDedup(data []byte) (*dedup, error) {
	if len(data) == 0 {
		return nil, nil
	}
	var snapshot dedupSnapshot
	if err := json.Unmarshal(data, &snapshot); err != nil {
		return nil, fmt.Errorf("deduplication state: %w", err)
	}
	d := newDedup(snapshot.Through)
	for name, sequence := range snapshot.Producers {
		if sequence != nil {
			sequence.accepted = sequence.Stored
			d.producers[name] = sequence
		}
	}
	return d, nil
}

// replay brings a snapshot up to the end of the log.
func (d *dedup) replay(ctx context.Context, log messageLog, maxReadBytes int) error {
	for {
		entries, err := log.Read(ctx, d.through, dedupSnapshotEntries, maxReadBytes)
		if err != nil || len(entries) == 0 {
			_, d.through = log.Bounds() // past the sequences that an accepted loss skipped
			return err
		}
		for _, e := range entries {
			item := pending{entry: e}
			if info, err := message.Peek(e.Body()); err == nil {
				d.accept(string(info.Producer), info, &item)
			}
			d.confirm(item)
		}
	}
}
