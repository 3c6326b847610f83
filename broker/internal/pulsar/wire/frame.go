package wire

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weir/weir/broker/internal/message/field"
)

const (
	// Padding is how far a frame may exceed the largest message: the command and the metadata add to its size.
	Padding = 10 << 10

	// BufferSize is the most that Peek returns.
	BufferSize = 64 << 10

	prefixSize = 8
	// idleSize holds most commands whole, and is all that an idle connection keeps.
	idleSize = 512

	tagType = 1<<3 | field.Varint
)

var (
	// ErrMalformed reports bytes that break the protocol. The text says how.
	ErrMalformed = errors.New("malformed frame")
	// ErrHTTP reports an HTTP request where a frame should be.
	ErrHTTP = malformed("this looks like HTTP on the Pulsar port")
)

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}

// Frame is a command that has been read.
type Frame struct {
	Type Type
	// Body is valid until the next call of the reader.
	Body []byte
	// PayloadSize bytes follow, which the caller must Read or Discard before the next frame.
	PayloadSize int
}

var buffers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, BufferSize) }}

// Reader reads frames. While it waits between frames it holds no large buffer.
type Reader struct {
	source prefixed
	buffer *bufio.Reader // nil when nothing is buffered
	idle   [idleSize]byte
}

// prefixed reads what arrived in the idle buffer, and then the connection.
type prefixed struct {
	head []byte
	conn io.Reader
}

func (p *prefixed) Read(b []byte) (int, error) {
	if len(p.head) == 0 {
		return p.conn.Read(b)
	}
	n := copy(b, p.head)
	p.head = p.head[n:]
	return n, nil
}

// NewReader returns a reader of the frames on conn.
func NewReader(conn io.Reader) *Reader { return &Reader{source: prefixed{conn: conn}} }

// Next reads up to the payload of the next frame, which may take at most limit bytes in all.
// It returns io.EOF only between frames.
func (r *Reader) Next(limit int) (Frame, error) {
	if err := r.waitForData(); err != nil {
		return Frame{}, err
	}
	prefix, err := r.take(prefixSize)
	if err != nil {
		return Frame{}, err
	}
	size, commandSize := int64(binary.BigEndian.Uint32(prefix)), int64(binary.BigEndian.Uint32(prefix[4:]))
	if size > int64(limit) {
		return Frame{}, oversized(prefix, size, limit)
	}
	if commandSize+4 > size {
		return Frame{}, malformed("a command of %d bytes in a frame of %d", commandSize, size)
	}
	command, err := r.take(int(commandSize))
	if err != nil {
		return Frame{}, err
	}
	f, err := openEnvelope(command)
	f.PayloadSize = int(size - 4 - commandSize)
	return f, err
}

// oversized returns the error for a frame that is over the limit. TLS or HTTP on this port looks like such a
// frame.
func oversized(prefix []byte, size int64, limit int) error {
	switch string(prefix[:3]) {
	case "\x16\x03\x01", "\x16\x03\x03":
		return malformed("this looks like TLS on a plain port")
	case "GET", "PUT", "POS", "DEL", "HEA":
		return ErrHTTP
	}
	return malformed("%d bytes, and the limit is %d", size, limit)
}

// waitForData waits until a byte has arrived, without a buffer if none is needed yet.
func (r *Reader) waitForData() error {
	if r.buffered() > 0 {
		return nil
	}
	if r.buffer != nil {
		r.buffer.Reset(nil)
		buffers.Put(r.buffer)
		r.buffer = nil
	}
	n, err := io.ReadAtLeast(r.source.conn, r.idle[:], 1)
	if err != nil {
		return err
	}
	r.source.head, r.buffer = r.idle[:n], buffers.Get().(*bufio.Reader)
	r.buffer.Reset(&r.source)
	return nil
}

func (r *Reader) take(n int) ([]byte, error) {
	if n > BufferSize {
		var large bytes.Buffer // grows with what arrives
		_, err := io.CopyN(&large, r.buffer, int64(n))
		return large.Bytes(), midFrame(err)
	}
	b, err := r.Peek(n)
	if err != nil {
		return nil, err
	}
	return b, r.Discard(n)
}

// buffered returns the number of bytes that can be read without waiting.
func (r *Reader) buffered() int {
	if r.buffer == nil {
		return 0
	}
	return r.buffer.Buffered() + len(r.source.head)
}

// Peek waits for the next n bytes of a payload, or as many as the buffer holds, and leaves them unread.
func (r *Reader) Peek(n int) ([]byte, error) {
	b, err := r.buffer.Peek(min(n, BufferSize))
	return b, midFrame(err)
}

// Read reads what follows a command. A large read goes straight from the connection into b.
func (r *Reader) Read(b []byte) (int, error) {
	n, err := r.buffer.Read(b)
	return n, midFrame(err)
}

// Discard skips n bytes of a payload.
func (r *Reader) Discard(n int) error {
	_, err := r.buffer.Discard(n)
	return midFrame(err)
}

func midFrame(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func openEnvelope(command []byte) (Frame, error) {
	var f Frame
	var bodyTag uint64
	s := field.Scan(command)
	for s.Next() {
		if s.Tag == tagType {
			f.Type = Type(s.Number)
		} else if s.Tag&7 == field.Delimited {
			f.Body, bodyTag = s.Bytes, s.Tag
		}
	}
	switch {
	case s.Broken || f.Type == 0:
		return Frame{}, malformed("the command is not protobuf, or has no type")
	case f.Body != nil && bodyTag != f.Type.tag():
		return Frame{}, malformed("a command of type %d with a body of type %d", f.Type, bodyTag>>3)
	}
	return f, nil
}

func (t Type) tag() uint64 { return uint64(t)<<3 | field.Delimited }

// Body is a generated command.
type Body interface {
	MarshalVT() ([]byte, error)
	UnmarshalVT([]byte) error
}

// Decode fills body, which keeps no reference to the frame.
func (f Frame) Decode(body Body) error {
	if err := body.UnmarshalVT(f.Body); err != nil {
		return malformed("command %d: %v", f.Type, err)
	}
	return nil
}

// Encode returns the frame of a command. It panics if a required field is unset.
func Encode(t Type, body Body) []byte {
	encoded, err := body.MarshalVT()
	if err != nil {
		panic(fmt.Sprintf("wire: command %d: %v", t, err))
	}
	return AppendFrame(make([]byte, 0, len(encoded)+2*prefixSize), t, encoded, 0)
}

// AppendFrame appends the frame of an encoded body, up to where payloadSize bytes must follow.
func AppendFrame(b []byte, t Type, body []byte, payloadSize int) []byte {
	size := 1 + protowire.SizeVarint(uint64(t)) + protowire.SizeVarint(t.tag()) + protowire.SizeBytes(len(body))
	b = binary.BigEndian.AppendUint32(b, uint32(4+size+payloadSize))
	b = binary.BigEndian.AppendUint32(b, uint32(size))
	return field.AppendBytes(field.AppendNumber(b, tagType, uint64(t)), t.tag(), body)
}
