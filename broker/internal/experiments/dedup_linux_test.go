package experiments

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/pierrec/lz4/v4"

	"github.com/weir/weir/broker/internal/message"
	"github.com/weir/weir/broker/internal/message/field"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// numberedLoad is what one producer sends: messages of 100 bytes with sequence ids.
type numberedLoad struct {
	name            string
	messages, batch int // batch is 0 for single messages
	step            int // between one id and the next
	lz4             bool
}

// frame returns the publish that starts at a message, in the form that the Go client gives it.
func (l numberedLoad) frame(t *testing.T, first int) []byte {
	number := func(b []byte, tag, value int) []byte {
		return field.AppendNumber(b, uint64(tag)<<3|field.Varint, uint64(value))
	}
	body := func(i int) []byte { return fmt.Appendf(nil, "%0100d", i) }
	metadata := number(number(field.AppendBytes(nil, 1<<3|field.Delimited, "p"), 2, first*l.step), 3, 1)
	payload := body(first)
	if l.batch > 0 {
		metadata, payload = number(metadata, 11, l.batch), nil
		for i := first; i < first+l.batch; i++ {
			member := number(number(nil, 3, len(body(i))), 8, i*l.step)
			payload = append(append(binary.BigEndian.AppendUint32(payload, uint32(len(member))), member...), body(i)...)
		}
	}
	metadata = number(metadata, 9, len(payload))
	if l.lz4 {
		block := make([]byte, lz4.CompressBlockBound(len(payload)))
		n, err := lz4.CompressBlock(payload, block, nil)
		must(t, err)
		metadata, payload = number(metadata, 8, 1), block[:n]
	}
	header := binary.BigEndian.AppendUint32(make([]byte, message.ChecksumSize), uint32(len(metadata)))
	frame := slices.Concat(header, metadata, payload)
	message.Seal(frame)
	return frame
}

// TestDeduplication compares the publish rate with deduplication on and off. The frames are made
// beforehand, so that the node is the limit, and the two settings take turns.
func TestDeduplication(t *testing.T) {
	r := begin(t, "Publishes of 100 B", "Messages a second, off", "On", "On / off, median of 7 pairs",
		"Lowest", "Highest", "CPU for a message, off", "On")
	const pairs, producer, firstID = 7, 1, 100
	node, topics := startProcesses(t, weirBinary(t), 1)[0], 0
	for _, load := range []numberedLoad{
		{name: "Unbatched", messages: 500_000, step: 1},
		{name: "Unbatched, ids with gaps", messages: 500_000, step: 1000},
		{name: "Batches of 100", messages: 2_000_000, batch: 100, step: 1},
		{name: "Batches of 100, LZ4", messages: 2_000_000, batch: 100, step: 1, lz4: true},
	} {
		var stream []byte
		frames := shrunk(load.messages / max(load.batch, 1))
		for i := range frames {
			frame := load.frame(t, i*max(load.batch, 1))
			stream = wire.AppendFrame(stream, wire.TypeSend, numbers(producer, uint64(firstID+i)), len(frame))
			stream = append(stream, frame...)
		}
		cpu := map[bool]*timings{false: {}, true: {}}
		rate := func(on bool) float64 {
			topics++
			name := topicName(defaultNamespace, topics)
			path := fmt.Sprint("/admin/v2/persistent/public/default/topic-", topics)
			node.mustRequest(http.MethodPut, path, "")
			node.mustRequest(http.MethodPost, path+"/deduplicationEnabled", fmt.Sprint(on))
			c, id := mustDial(t, node.pulsar), uint64(producer)
			open := &wire.CommandProducer{Topic: &name, ProducerName: new("p"), ProducerId: &id, RequestId: &id}
			must(t, c.call(id, wire.Encode(wire.TypeProducer, open)))
			c.mu.Lock()
			for i := range frames {
				c.answers[uint64(firstID+i)] = func(error) {}
			}
			c.mu.Unlock()
			started, used := time.Now(), node.cpu()
			must(t, c.call(uint64(firstID+frames-1), stream))
			elapsed := time.Since(started)
			cpu[on].add((node.cpu() - used) / time.Duration(frames*max(load.batch, 1)))
			c.close()
			var stats struct{ MsgInCounter int }
			must(t, json.Unmarshal(node.mustRequest(http.MethodGet, path+"/stats", ""), &stats))
			if sent := frames * max(load.batch, 1); stats.MsgInCounter != sent {
				t.Fatalf("%d of %d messages are stored", stats.MsgInCounter, sent)
			}
			node.mustRequest(http.MethodDelete, path+"?force=true", "")
			return float64(frames*max(load.batch, 1)) / elapsed.Seconds()
		}
		rate(false) // warms the node up
		profiled := node.profile(fmt.Sprint("load", topics), 5*time.Second)
		var off, on, ratios []float64
		for i := range pairs {
			rates := map[bool]float64{}
			for _, setting := range []bool{i%2 == 0, i%2 != 0} {
				rates[setting] = rate(setting)
			}
			off, on = append(off, rates[false]), append(on, rates[true])
			ratios = append(ratios, rates[true]/rates[false])
		}
		profiled()
		slices.Sort(off)
		slices.Sort(on)
		slices.Sort(ratios)
		r.row("%s | %.0f | %.0f | %.2f | %.2f | %.2f | %.0f ns | %.0f ns", load.name, off[pairs/2], on[pairs/2],
			ratios[pairs/2], ratios[0], ratios[pairs-1], 1e6*cpu[false].percentile(50), 1e6*cpu[true].percentile(50))
	}
}
