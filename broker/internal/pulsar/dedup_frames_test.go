package pulsar_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/message/field"
	"github.com/weir/weir/broker/internal/pulsar/wire"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/topic"
	"github.com/weir/weir/metadata"
)

// singleFrame returns an unbatched frame, with any further fields of metadata.
func singleFrame(producer string, id, published uint64, payload string, more ...byte) []byte {
	metadata := field.AppendBytes(nil, 1<<3|field.Delimited, producer)
	metadata = field.AppendNumber(field.AppendNumber(metadata, 2<<3|field.Varint, id), 3<<3|field.Varint, published)
	metadata = append(metadata, more...)
	frame := binary.BigEndian.AppendUint32(make([]byte, message.ChecksumSize), uint32(len(metadata)))
	frame = append(append(frame, metadata...), payload...)
	message.Seal(frame)
	return frame
}

// chunkFrame returns one byte of a text as a chunk of message 0.
func chunkFrame(text string, chunk int, published uint64) []byte {
	more := field.AppendNumber(nil, 9<<3|field.Varint, uint64(len(text))) // the size without compression
	more = field.AppendBytes(more, 26<<3|field.Delimited, "p-0")
	for number, value := range []int{27: len(text), 28: len(text), 29: chunk} {
		if number >= 27 {
			more = field.AppendNumber(more, uint64(number)<<3|field.Varint, uint64(value))
		}
	}
	return singleFrame("p", 0, published, text[chunk:chunk+1], more...)
}

// sendAs sends frames through a producer of topic t, waits for their receipts, and closes it.
func (r *raw) sendAs(name string, attempt uint64, frames ...[]byte) (last int64) {
	r.t.Helper()
	open := producerRequest("t", 0)
	open.ProducerName, open.Epoch = &name, &attempt
	last = r.openProducer(open).GetLastSequenceId()
	for i, frame := range frames {
		r.write(sendFrame(0, uint64(i), frame))
	}
	for range frames {
		r.next(wire.TypeSendReceipt)
	}
	r.closeProducer(0)
	r.next(wire.TypeSuccess)
	return last
}

// Some consumers give a message up if one of its chunks comes twice.
func TestResentChunksAreStoredOnce(t *testing.T) {
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		s := start(t, version)
		setDeduplication(t, s.node, true)
		chunks := func(text string, published uint64, numbers ...int) (frames [][]byte) {
			for _, chunk := range numbers {
				frames = append(frames, chunkFrame(text, chunk, published))
			}
			return frames
		}
		// The first client dies amid its message, so the next has the same id for another.
		connect(t, s.node).sendAs("p", 0, chunks("ab___", 1, 0, 1)...)
		if last := connect(t, s.node).sendAs("p", 0, chunks("abcde", 2, 0, 1)...); last != -1 {
			t.Errorf("an unfinished message has used up id %d", last)
		}
		connect(t, s.node).sendAs("p", 1, chunks("abcde", 2, 0, 1, 2)...)
		s.node.Restart()
		connect(t, s.node).sendAs("p", 2, chunks("abcde", 2, 1, 2, 3)...)
		openTopic(t, s.node, "t").Unload(brokertest.Context(t))
		connect(t, s.node).sendAs("p", 3, chunks("abcde", 2, 2, 3, 4)...)
		connect(t, s.node).sendAs("p", 4, chunks("abcde", 2, 3, 4)...)
		connect(t, s.node).sendAs("p", 0, chunks("abcde", 3, 0, 1, 2, 3, 4)...)
		expectStored(t, s.node, 2+5)
		if got := receive(t, s.consumer(pulsar.ConsumerOptions{})).Payload(); string(got) != "abcde" {
			t.Errorf("the consumer got %q", got)
		}
		waitForMemoryRelease(t, s.node)
	})
}

// A client may number only its batches, so the ids of their members can't be inferred.
func TestBatchesWithoutMemberIDsMatchOnlyThemselves(t *testing.T) {
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		s := start(t, version)
		setDeduplication(t, s.node, true)
		unnumbered := func(id int64, payload string) []byte {
			var b message.Builder
			for range 3 {
				b.Add(message.Message{Payload: []byte(payload)})
			}
			return b.Finish("p", id, time.Now()).Body()
		}
		connect(t, s.node).sendAs("p", 0,
			unnumbered(0, "x"), unnumbered(1, "x"), singleFrame("p", 2, 1, "x"), unnumbered(1, "x"))
		expectStored(t, s.node, 7)
		s.node.Restart()
		connect(t, s.node).sendAs("p", 1, unnumbered(0, "x"), unnumbered(1, "y"))
		expectStored(t, s.node, 10)
	})
}

func TestAFrameCannotUseUpTheIDsOfAnotherName(t *testing.T) {
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		t.Parallel()
		n := startWithTwoRoles(t, version)
		as := func(role string) *raw {
			return connectWith(t, n, offer(brokertest.Token(role, time.Time{})))
		}
		as("billing").sendAs("p", 0, singleFrame("p", 0, 1, "bill"))
		forged := singleFrame("p", 1, 1, "bill")
		as("intruder").sendAs("other", 0, forged)
		n.Restart()
		if last := as("billing").sendAs("p", 0, forged); last != 0 {
			t.Errorf("the producer is told to go on from %d, want 0", last)
		}
		as("intruder").sendAs("other", 1, forged) // a resend
		expectStored(t, n, 3)
		waitForMemoryRelease(t, n)
	})
}

func TestPublishesInFlightAtTheSwitchAreRemembered(t *testing.T) {
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		t.Parallel()
		disk := new(brokertest.SlowDisk)
		n := brokertest.Start(t, version, func(n *brokertest.Node) {
			n.Hooks.Store = func(c *store.Config) { c.FS = disk }
		})
		r, open := connect(t, n), producerRequest("t", 0)
		open.ProducerName = new("p")
		r.openProducer(open)
		frame := func(id uint64) []byte { return sendFrame(0, id, singleFrame("p", id, 1, "x")) }
		disk.Delay(time.Hour)
		r.write(frame(0))
		r.sync()
		setDeduplication(t, n, true)
		_, confirmed := openTopic(t, n, "t").View().Bounds()
		disk.Delay(0)
		if confirmed != 0 {
			t.Fatal("the publish was not in flight")
		}
		r.write(append(frame(0), frame(1)...))
		for range 3 {
			r.next(wire.TypeSendReceipt)
		}
		n.Restart()
		connect(t, n).sendAs("p", 1, singleFrame("p", 0, 1, "x"), singleFrame("p", 1, 1, "x"))
		expectStored(t, n, 2)
	})
}

// Until its claim is durable, a replay would take a role's messages for those of the role before it.
func TestProducerWaitsForTheClaimOfAnAttemptThatGaveUp(t *testing.T) {
	t.Parallel()
	disk := new(brokertest.SlowDisk)
	n := brokertest.Start(t, func(n *brokertest.Node) {
		n.Hooks.Store = func(c *store.Config) { c.FS = disk }
	})
	setDeduplication(t, n, true)
	connect(t, n).sendAs("p", 0, singleFrame("p", 0, 1, "x"))
	loaded := openTopic(t, n, "t")
	attach := func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		p, err := loaded.AddProducer(ctx, topic.ProducerOptions{Name: "p", Role: "other"}, nil)
		if err == nil {
			p.Close(nil)
		}
		return err
	}
	disk.Delay(time.Hour)
	first, second := attach(50*time.Millisecond), attach(50*time.Millisecond)
	disk.Delay(0)
	if first == nil || second == nil {
		t.Errorf("while the disk syncs nothing, the attempts gave %v and %v", first, second)
	}
	must(t, attach(brokertest.Timeout))
}

func TestForgottenProducersStayForgottenAfterACrash(t *testing.T) {
	brokertest.Slow(t, "it opens thousands of producers or consumers")
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		s := start(t, version)
		setDeduplication(t, s.node, true)
		r := connect(t, s.node)
		r.sendAs("p", 0, singleFrame("p", 0, 1, "x"), singleFrame("p", 1, 1, "x"))
		const others = 12_500
		for i := range uint64(others) {
			open := producerRequest("t", i)
			open.ProducerName = new(fmt.Sprint(i))
			r.openProducer(open)
		}
		for i := range uint64(others) {
			r.write(sendFrame(i, 0, singleFrame(fmt.Sprint(i), 0, 1, "x")))
		}
		for range others {
			r.next(wire.TypeSendReceipt)
		}
		r.socket.Close()
		brokertest.Eventually(t, "the producers have left", func() bool {
			return s.node.Topics.Totals().Producers == 0
		})
		connect(t, s.node).sendAs("one too many", 0)
		if got := s.node.Dedup.Totals().ForgottenProducers; got != others+1-10_000 {
			t.Errorf("%d producers count as forgotten", got)
		}
		if s.node.Logs.FilterMessageSnippet("forgot the producers").Len() != 1 {
			t.Error("the log doesn't say that producers were forgotten")
		}
		if last := connect(t, s.node).sendAs("p", 0, singleFrame("p", 0, 2, "x")); last != -1 {
			t.Fatalf("the oldest producer is told to go on from %d", last)
		}
		s.node.Restart()
		connect(t, s.node).sendAs("p", 1, singleFrame("p", 0, 2, "x"), singleFrame("p", 1, 2, "x"))
		expectStored(t, s.node, 2+others+2)
	})
}

// If the C++ client reconnects before its first receipt, it resends what it has sent, and then
// numbers new messages from the id that it was told.
func TestClientThatCountsFromTheStartAgainLosesNothing(t *testing.T) {
	s := start(t)
	setDeduplication(t, s.node, true)
	frames := func(published uint64, ids ...uint64) (frames [][]byte) {
		for _, id := range ids {
			frames = append(frames, singleFrame("p", id, published, "always the same"))
		}
		return frames
	}
	cpp := func() *raw { return connectAs(t, s.node, "Pulsar-CPP-v3.7.2") }
	cpp().sendAs("p", 0, frames(1, 0)...)
	cpp().sendAs("p", 1, append(frames(1, 0, 1, 2, 3), frames(2, 1, 2)...)...)
	expectStored(t, s.node, 6)
	cpp().sendAs("p", 2, frames(2, 1, 2, 3, 4)...)
	expectStored(t, s.node, 8)
	cpp().sendAs("p", 0, frames(3, 0, 4, 5, 5)...) // A new client is deduplicated by ids alone.
	expectStored(t, s.node, 9)
}

// The same client names a batch by its last id, so a closed one doesn't show that it holds id 0.
func TestClientThatCountsFromTheStartAgainLosesNothingInClosedBatches(t *testing.T) {
	s := start(t)
	setDeduplication(t, s.node, true)
	closed := func(lastID int64, count int) []byte {
		var b message.Builder
		for range count {
			b.Add(message.Message{Payload: []byte("x")})
		}
		return b.Finish("p", lastID, time.Now()).Body()
	}
	connectAs(t, s.node, "Pulsar-CPP-v3.7.2").sendAs("p", 1, closed(2, 3), closed(1, 2), singleFrame("p", 2, 1, "y"))
	expectStored(t, s.node, 6)
}

// The first release knows no roles, so after a rollback it would drop the ids below another role's.
func TestOnlyVersion1TellsARoleToGoOnFromAnothersID(t *testing.T) {
	brokertest.AtEachVersion(t, func(t *testing.T, version brokertest.Option) {
		t.Parallel()
		n := brokertest.Start(t, version, brokertest.WithTokens)
		n.Grant("billing", metadata.Produce)
		setDeduplication(t, n, true)
		connectWith(t, n, offer(brokertest.Token("root", time.Time{}))).sendAs("p", 0, singleFrame("p", 9, 1, "x"))
		want := map[int]int64{1: 9, 2: -1}[n.Group.State().Version()]
		if last := connectWith(t, n, offer(brokertest.Token("billing", time.Time{}))).sendAs("p", 0); last != want {
			t.Errorf("the second role is told to go on from %d, want %d", last, want)
		}
	})
}
