package lines

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

func collect(r io.Reader, options Options) ([]string, error) {
	var got []string
	for line, err := range Split(r, options) {
		if err != nil {
			return got, err
		}
		got = append(got, string(line))
	}
	return got, nil
}

func TestSplit(t *testing.T) {
	long := strings.Repeat("x", 2*bufferBytes-1)
	for _, c := range []struct {
		name, input string
		exact       bool
		want        []string
		failure     string
	}{
		{name: "empty"},
		{name: "only a mark", input: "\xef\xbb\xbf"},
		{name: "LF", input: "a\nb\n", want: []string{"a", "b"}},
		{name: "CRLF", input: "a\r\nb\r\n", want: []string{"a", "b"}},
		{name: "CR", input: "a\r\rb\r", want: []string{"a", "", "b"}},
		{name: "CR inside a line", input: "a\rb\nc\rd", want: []string{"a\rb", "c\rd"}},
		{name: "no final newline", input: "a\nb", want: []string{"a", "b"}},
		{name: "empty lines", input: "\n\r\na\n\n", want: []string{"", "", "a", ""}},
		{name: "UTF-8 mark", input: "\xef\xbb\xbfa\n", want: []string{"a"}},
		{name: "half a mark", input: "\xef\xbb", want: []string{"\xef\xbb"}},
		{name: "UTF-16LE", input: "\xff\xfe\xe9\x00\r\x00\n\x00\x0a\x01", want: []string{"é", "Ċ"}},
		{name: "UTF-16BE", input: "\xfe\xff\x00\xe9\x00\n\xd8\x3d\xde\x00", want: []string{"é", "😀"}},
		{name: "UTF-32", input: "\xff\xfe\x00\x00a\x00\x00\x00", failure: "UTF-32"},
		{name: "not UTF-8", input: "caf\xe9\x00\n", want: []string{"caf\xe9\x00"}},
		{name: "exact", input: "\xef\xbb\xbfa\r\nb\r", exact: true, want: []string{"\xef\xbb\xbfa\r", "b\r"}},
		{name: "at the limit, CRLF across buffers", input: long + "\r\nb", want: []string{long, "b"}},
		{name: "past the limit", input: "a\n" + long + "x\nb", want: []string{"a"}, failure: "longer than"},
	} {
		t.Run(c.name, func(t *testing.T) {
			whole, byByte := strings.NewReader(c.input), iotest.OneByteReader(strings.NewReader(c.input))
			for _, r := range []io.Reader{whole, byByte} {
				got, err := collect(r, Options{MaxBytes: len(long), Exact: c.exact})
				hasCause := err == nil || strings.Contains(err.Error(), c.failure)
				if !slices.Equal(got, c.want) || (err != nil) != (c.failure != "") || !hasCause {
					t.Fatalf("got %.20q, %v; want %.20q, %q", got, err, c.want, c.failure)
				}
			}
		})
	}
}

func TestReadErrorIsNotAnEnd(t *testing.T) {
	broken := errors.New("broken")
	for _, before := range []string{"", "\xef", "half a line"} {
		got, err := collect(io.MultiReader(strings.NewReader(before), iotest.ErrReader(broken)), Options{MaxBytes: 100})
		if len(got) != 0 || !errors.Is(err, broken) {
			t.Errorf("after %q: got %q, %v", before, got, err)
		}
	}
}

func TestShortLineIsNotHeldBack(t *testing.T) {
	input := io.MultiReader(strings.NewReader("\n"), iotest.ErrReader(errors.New("would block")))
	got, _ := collect(input, Options{MaxBytes: 100})
	if len(got) != 1 {
		t.Fatalf("got %q before the next read", got)
	}
}

func FuzzSplit(f *testing.F) {
	for _, seed := range []string{"a\r\nb", "\xff\xfea\x00\n\x00", "\xef\xbb\xbf\r\r", "\n\n"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		exact, err := collect(bytes.NewReader(input), Options{MaxBytes: len(input), Exact: true})
		if err != nil || strings.Join(exact, "\n") != strings.TrimSuffix(string(input), "\n") {
			t.Fatalf("exact lines %q, %v", exact, err)
		}
		decoded, _ := collect(bytes.NewReader(input), Options{MaxBytes: 16})
		for _, line := range decoded {
			if len(line) > 16 || strings.Contains(line, "\n") {
				t.Fatalf("line %q", line)
			}
		}
	})
}
