package metadata

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"runtime"
)

// lineBatchBytes is about how much of a snapshot one goroutine decodes at a time.
const lineBatchBytes = 256 << 10

// lineBatch is some lines of a snapshot, with the error that follows them.
type lineBatch struct {
	lines []snapshotLine
	err   error
}

// eachLine decodes a snapshot's lines on all cores, since that is most of what a start takes. It visits them in order,
// until visit reports false. A stream that ends first gives io.ErrUnexpectedEOF.
func eachLine(r *bufio.Reader, visit func(*snapshotLine) (more bool)) error {
	var decoding []chan lineBatch
	for readErr := error(nil); ; {
		for readErr == nil && len(decoding) < 2*runtime.GOMAXPROCS(0) {
			var text []byte
			text, readErr = readLines(r)
			decoded := make(chan lineBatch, 1)
			decoding = append(decoding, decoded)
			go func() { decoded <- decodeLines(text) }()
		}
		if len(decoding) == 0 {
			return readErr
		}
		batch := <-decoding[0]
		decoding = decoding[1:]
		for i := range batch.lines {
			if !visit(&batch.lines[i]) {
				return nil
			}
		}
		if batch.err != nil {
			return batch.err
		}
	}
}

// readLines returns whole lines, unless the stream ends inside one.
func readLines(r *bufio.Reader) ([]byte, error) {
	text := make([]byte, 0, 4096)
	for {
		part, err := r.ReadSlice('\n')
		text = append(text, part...)
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case errors.Is(err, io.EOF):
			return text, io.ErrUnexpectedEOF
		case err != nil, len(text) >= lineBatchBytes:
			return text, err
		}
	}
}

func decodeLines(text []byte) (batch lineBatch) {
	batch.lines = make([]snapshotLine, 0, bytes.Count(text, []byte{'\n'}))
	for decoder := newStrictDecoder(bytes.NewReader(text)); ; {
		var line snapshotLine
		if err := decoder.Decode(&line); err != nil {
			if !errors.Is(err, io.EOF) {
				batch.err = err
			}
			return batch
		}
		batch.lines = append(batch.lines, line)
	}
}
