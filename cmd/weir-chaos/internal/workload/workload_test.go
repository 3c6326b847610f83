package workload

import (
	"bytes"
	"testing"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

func TestAChangedPayloadIsNotTakenForItsMessage(t *testing.T) {
	for number := range 500 {
		m := history.Message{Producer: "stream-a.eager", Number: number}
		whole := payload(m)
		if got := identify(whole); got != m {
			t.Fatalf("%s reads as %s", m, got)
		}
		flipped := bytes.Clone(whole)
		flipped[number%len(flipped)] ^= 1
		for _, changed := range [][]byte{flipped, whole[:len(whole)-1], append(whole, 0), nil} {
			if got := identify(changed); got.Producer == m.Producer {
				t.Fatalf("%q reads as %s", changed, got)
			}
		}
	}
}
