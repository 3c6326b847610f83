package wire

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/broker/internal/message"
)

const testLine, testPayload = 100, 1 << 20

// readAll returns each operation as text, and then the error.
func readAll(t *testing.T, source io.Reader) (all []string) {
	r := &Reader{Source: source, MaxLine: testLine, MaxPayload: testPayload}
	for {
		var op Op
		ok, err := r.Next(&op)
		if !ok && err == nil {
			err = r.Fill()
		}
		if err != nil {
			return append(all, err.Error())
		}
		if tokens := slices.Concat(op.Subject, op.Reply, op.SID, op.Queue); ok && bytes.ContainsAny(tokens, " \t\r\n") {
			t.Fatalf("the tokens %q hold a separator", tokens)
		}
		if len(r.buffer) > testPayload+2*testLine {
			t.Fatalf("the buffer has grown to %d bytes", len(r.buffer))
		}
		if ok {
			all = append(all, fmt.Sprintf("%d|%s|%s|%s|%s|%d|%s|%s", op.Verb, op.Subject, op.Reply, op.SID, op.Queue,
				op.Max, op.Header, op.Payload))
		}
	}
}

var samples = map[string]string{
	"PUB a 2\r\nhi\r\npub\ta  b 0\r\n\r\n":    "1|a||||0||hi 1|a|b|||0|| EOF",
	"HPUB a b 1 3\r\nhxy\r\n":                 "1|a|b|||0|h|xy EOF",
	"MSG a 7 b 1\r\nx\r\nHMSG a 7 1 1\nh\r\n": "2|a|b|7||0||x 2|a||7||0|h| EOF",
	"SUB a  1\r\nSUB a q 2\r\n":               "3|a||1||0|| 3|a||2|q|0|| EOF",
	"UNSUB 1 \r\nUNSUB 1 5\r\nPING\r\nPONG\n": "4|||1||0|| 4|||1||5|| 5|||||0|| 6|||||0|| EOF",
	"CONNECT {\"a\": 1}\n":                    `7|||||0|| {"a": 1} EOF`,
	"PUB a 5\r\nhi":                           "EOF",
	"\r\n":                                    string(ErrUnknown),
	"PUB a b c 1\r\n":                         string(ErrSyntax),
	"PUB a 99999999999999999999\r\n":          string(ErrSyntax),
	"PUB a 1048577\r\n":                       string(ErrPayload),
	"UNSUB 1 x\r\n":                           string(ErrSyntax),
	strings.Repeat("x", testLine+2):           string(ErrLine),
}

func TestReader(t *testing.T) {
	for input, want := range samples {
		if got := strings.Join(readAll(t, strings.NewReader(input)), " "); got != want {
			t.Errorf("%q: got %q, want %q", input, got, want)
		}
	}
}

func TestWhatIsWrittenIsReadAtAnySize(t *testing.T) {
	var input []byte
	var want []string
	for _, size := range []int{0, idleBuffer, testPayload - 1, 1, busyBuffer, 5} {
		m := Message{
			Subject: []byte("a"), Reply: []byte("b"), Header: []byte("h"), Payload: bytes.Repeat([]byte("\n"), size),
		}
		input = AppendMsg(AppendPub(input, &m), "7", &m)
		want = append(want, "1|a|b|||0|h|"+string(m.Payload), "2|a|b|7||0|h|"+string(m.Payload))
	}
	if got := readAll(t, iotest.HalfReader(bytes.NewReader(input))); !slices.Equal(got, append(want, "EOF")) {
		t.Errorf("read %d operations that differ from the %d written", len(got)-1, len(want))
	}
}

func FuzzReader(f *testing.F) {
	for input := range samples {
		f.Add([]byte(input))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		whole, trickled := readAll(t, bytes.NewReader(input)), readAll(t, iotest.OneByteReader(bytes.NewReader(input)))
		if !slices.Equal(whole, trickled) {
			t.Fatalf("at once: %q; byte by byte: %q", whole, trickled)
		}
	})
}

// Whatever a property holds, the stock client sees exactly one header, and no status.
func FuzzHeader(f *testing.F) {
	f.Add("name", "value")
	f.Add("Status", "404")
	f.Add("a:\r\nb", "\r\n\r\nPING\r\n")
	f.Add("", "NATS/1.0\r\na: b\r\n\r\n")
	f.Fuzz(func(t *testing.T, name, value string) {
		block := AppendHeader(nil, &message.Message{Properties: []message.Property{{Name: name, Value: value}}})
		header, err := nats.DecodeHeadersMsg(block)
		if err != nil || len(header) != 1 || header.Get("Status") != "" || bytes.Count(block, []byte("\n")) != 3 {
			t.Fatalf("the client reads %q as %q, %v", block, header, err)
		}
		if fields, err := ParseHeader(block); err != nil || len(fields) != 1 {
			t.Fatalf("%q parses as %q, %v", block, fields, err)
		}
		if fields, err := ParseHeader([]byte(value)); err == nil && len(fields) > strings.Count(value, ":") {
			t.Fatalf("%q parses as %q", value, fields)
		}
	})
}
