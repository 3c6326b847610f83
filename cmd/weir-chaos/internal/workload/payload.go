package workload

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

const sizeMark = "~"

// payload is 30 to 400 bytes, and now and then 20 KiB. It compresses to about half, so that a
// compressed message can still need several chunks. A sender whose name ends in sizeMark and a number sends that size.
func payload(m history.Message) []byte {
	size := 30 + m.Number*37%370
	if m.Number%211 == 210 {
		size = 20 << 10
	}
	if _, digits, sized := strings.Cut(m.Producer, sizeMark); sized {
		asked, _ := strconv.Atoi(digits) // a garbled name gives a payload that doesn't match
		size = min(asked, maxJobSize)
	}
	unit := fmt.Appendf(nil, "%s %d ", m.Producer, m.Number)
	for random := rand.NewPCG(uint64(m.Number), 0); len(unit) < size/2; {
		unit = strconv.AppendUint(unit, random.Uint64(), 36)
	}
	return bytes.Repeat(unit, 2)
}

// identify undoes payload. Anything else gets a name that no producer has.
func identify(data []byte) history.Message {
	producer, rest, _ := bytes.Cut(data, []byte(" "))
	digits, _, _ := bytes.Cut(rest, []byte(" "))
	number, err := strconv.ParseUint(string(digits), 10, 31)
	m := history.Message{Producer: string(producer), Number: int(number)}
	if err == nil && bytes.Equal(data, payload(m)) {
		return m
	}
	return history.Message{Producer: fmt.Sprintf("garbled %.40q", data)}
}
