// Package lines splits text into lines, however it was saved.
//
// A line ends at LF or CRLF, or at CR in a text that has no LF at all. The last line needs no ending.
// A leading byte order mark is dropped, and UTF-16 that has one becomes UTF-8. Other bytes pass unchanged.
package lines

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"

	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
)

const bufferBytes = 256 << 10

// Options says how to split.
type Options struct {
	// MaxBytes bounds a line, and with it the memory used.
	MaxBytes int
	// Exact splits at LF alone and keeps every other byte.
	Exact bool
}

// Split yields the lines of r, each in memory of its own, and ends after the first error.
// It never waits for input beyond the line that it is about to yield.
func Split(r io.Reader, options Options) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		reader := bufio.NewReaderSize(r, bufferBytes)
		if !options.Exact {
			var err error
			if reader, err = decode(reader); err != nil {
				yield(nil, err)
				return
			}
		}
		for first := true; ; first = false {
			line, ended, err := readLine(reader, options.MaxBytes)
			if err != nil {
				yield(nil, err)
				return
			}
			if !ended && len(line) == 0 {
				return
			}
			if !options.Exact {
				line = bytes.TrimSuffix(line, []byte("\r"))
			}
			if len(line) > options.MaxBytes {
				yield(nil, tooLong(options.MaxBytes))
				return
			}
			if first && !ended && !options.Exact {
				for part := range bytes.SplitSeq(line, []byte("\r")) {
					if !yield(part, nil) {
						break
					}
				}
				return
			}
			if !yield(line, nil) || !ended {
				return
			}
		}
	}
}

func tooLong(limit int) error {
	return fmt.Errorf("it is longer than the limit of %s", humanize.IBytes(uint64(limit)))
}

// readLine returns the bytes before the next LF, and whether there was one.
func readLine(reader *bufio.Reader, limit int) (line []byte, ended bool, err error) {
	for {
		part, err := reader.ReadSlice('\n')
		line = append(line, part...)
		switch {
		case err == nil:
			return line[:len(line)-1], true, nil
		case errors.Is(err, io.EOF):
			return line, false, nil
		case !errors.Is(err, bufio.ErrBufferFull):
			return nil, false, err
		case len(line) > limit+len("\r"):
			return nil, false, tooLong(limit)
		}
	}
}

// decode drops a leading byte order mark, and converts UTF-16 to UTF-8.
func decode(reader *bufio.Reader) (*bufio.Reader, error) {
	var failure error
	// It peeks one byte at a time, so that a short first line on a pipe isn't held back.
	startsWith := func(mark string) bool {
		for n := 1; n <= len(mark) && failure == nil; n++ {
			head, err := reader.Peek(n)
			if !errors.Is(err, io.EOF) {
				failure = err
			}
			if string(head) != mark[:n] {
				return false
			}
		}
		return failure == nil
	}
	switch {
	case startsWith("\xef\xbb\xbf"):
		_, failure = reader.Discard(3)
	case startsWith("\xff\xfe\x00\x00"), startsWith("\x00\x00\xfe\xff"):
		failure = errors.New("the text is UTF-32: save it as UTF-8")
	case startsWith("\xff\xfe"), startsWith("\xfe\xff"):
		decoder := unicode.UTF16(unicode.LittleEndian, unicode.ExpectBOM).NewDecoder()
		reader = bufio.NewReaderSize(decoder.Reader(reader), bufferBytes)
	}
	return reader, failure
}
