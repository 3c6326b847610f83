package workload

import (
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestAnAckListNeverMixesTwoDeliveriesOfABatch(t *testing.T) {
	for want, places := range map[int][][2]int32{
		1: {{7, 1}, {7, 1}},
		2: {{7, 1}, {9, 0}, {7, 0}, {7, 1}},
		3: {{7, 0}, {7, 1}, {9, 0}},
	} {
		var ids []pulsar.MessageID
		for _, place := range places {
			ids = append(ids, pulsar.NewMessageID(1, int64(place[0]), place[1], 0))
		}
		if got := untilRepeat(ids); got != want {
			t.Errorf("untilRepeat(%v) = %d, want %d", places, got, want)
		}
	}
}
