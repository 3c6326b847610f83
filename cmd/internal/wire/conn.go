package wire

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/weir/weir/cmd/internal/endpoint"
)

// Kind is the type of a command. It is also the number of the field that holds the command's body.
type Kind uint64

// The commands that a connection or a producer uses.
const (
	Connect           Kind = 2
	Connected         Kind = 3
	Producer          Kind = 5
	Send              Kind = 6
	SendReceipt       Kind = 7
	SendError         Kind = 8
	Success           Kind = 13
	Error             Kind = 14
	CloseProducer     Kind = 15
	ProducerSuccess   Kind = 17
	Ping              Kind = 18
	Pong              Kind = 19
	Lookup            Kind = 23
	LookupResponse    Kind = 24
	AddSchema         Kind = 39
	AddSchemaResponse Kind = 40
)

// The commands that a consumer uses.
const (
	Subscribe     Kind = 4
	Message       Kind = 9
	Ack           Kind = 10
	Flow          Kind = 11
	CloseConsumer Kind = 16
	AckResponse   Kind = 38
)

const (
	protocolVersion = 21
	// patience is how long a server may be silent, though it is pinged.
	patience     = 30 * time.Second
	pingInterval = patience / 3
	// framePadding is how far a frame may exceed the largest message.
	framePadding          = 10 << 10
	defaultMaxMessageSize = 5 << 20
	readBufferBytes       = 32 << 10
)

var errGarbled = errors.New("the answer is not in Pulsar's protocol: check the port, and whether it has TLS")

// Refusal is an error that a server has answered with.
type Refusal struct {
	Code   uint64
	Reason string
}

// The codes of a [Refusal] that a mirror tells apart.
const (
	Unauthenticated    = 3
	Forbidden          = 4
	Terminated         = 15
	ProducerBusy       = 16
	InvalidName        = 17
	IncompatibleSchema = 18
	NotAllowed         = 22
	ProducerFenced     = 25
)

// Refused reads a refusal from a command whose reason follows its code.
func Refused(f Fields, code protowire.Number) *Refusal {
	return &Refusal{f.Number(code), string(f.Bytes(code + 1))}
}

func (r *Refusal) Error() string { return r.Reason }

// Final reports whether asking again would bring the same answer.
func (r *Refusal) Final() bool {
	switch r.Code {
	case Unauthenticated, Forbidden, Terminated, InvalidName, IncompatibleSchema, NotAllowed:
		return true
	}
	return false
}

// Frame is a command that has been read. Its bytes are the reader's to keep.
type Frame struct {
	Kind    Kind
	Fields  Fields
	Payload []byte
}

// Conn is a connection with one reader. Any goroutine may write to it.
type Conn struct {
	// MaxMessageSize is the server's bound on an entry's metadata and payload together.
	MaxMessageSize int
	// Server is the name and version that the server gives.
	Server string

	socket net.Conn
	in     *bufio.Reader
	close  context.CancelFunc
	// pinged holds a ping that awaits its answer. The reader never writes, so that a full socket can't stop it.
	pinged chan struct{}
}

// connect returns a connection that closes when ctx ends. If behind is set, e is a proxy for that broker.
func connect(ctx context.Context, e endpoint.Endpoint, behind string) (*Conn, error) {
	socket, host, err := e.Socket(ctx)
	if err != nil {
		return nil, err
	}
	c := &Conn{MaxMessageSize: defaultMaxMessageSize, socket: socket, pinged: make(chan struct{}, 1)}
	c.in = bufio.NewReaderSize(patient{socket}, readBufferBytes)
	ctx, c.close = context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	hello := Body{}.Text(1, "weir-mirror").Number(4, protocolVersion)
	if e.Token != "" {
		hello = hello.Text(3, e.Token).Text(5, "token")
	}
	if behind != "" {
		hello = hello.Text(6, behind)
	}
	answer, err := c.Ask(Connect, hello, Connected)
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("connect to %s: %w", host, err)
	}
	if size := int32(answer.Number(3)); size > 0 {
		c.MaxMessageSize = int(size)
	}
	c.Server = string(answer.Bytes(1))
	go c.keepAlive(ctx)
	return c, nil
}

// patient fails a read for which nothing arrives in time.
type patient struct{ net.Conn }

func (p patient) Read(b []byte) (int, error) {
	_ = p.SetReadDeadline(time.Now().Add(patience)) // A dead socket fails the read too.
	return p.Conn.Read(b)
}

func (c *Conn) keepAlive(ctx context.Context) {
	for tick := time.Tick(pingInterval); ; {
		kind := Ping
		select {
		case <-ctx.Done():
			return
		case <-c.pinged:
			kind = Pong
		case <-tick:
		}
		_ = c.Write(kind, nil) // The reader notices a broken connection.
	}
}

// Close ends the connection, and any read or write that waits.
func (c *Conn) Close() {
	c.close()
	_ = c.socket.Close()
}

// AppendFrame appends a command, up to where payloadSize bytes must follow.
func AppendFrame(out []byte, kind Kind, body Body, payloadSize int) []byte {
	start := len(out)
	out = Body(append(out, make([]byte, 8)...)).Number(1, uint64(kind)).Bytes(protowire.Number(kind), body)
	binary.BigEndian.PutUint32(out[start:], uint32(len(out)-start-4+payloadSize))
	binary.BigEndian.PutUint32(out[start+4:], uint32(len(out)-start-8))
	return out
}

// Write sends a command that has no payload.
func (c *Conn) Write(kind Kind, body Body) error {
	return c.WriteFrames(AppendFrame(nil, kind, body, 0))
}

// WriteFrames sends whole frames.
func (c *Conn) WriteFrames(frames []byte) error {
	_, err := c.socket.Write(frames)
	return err
}

// Buffered reports whether some of the next frame has arrived.
func (c *Conn) Buffered() bool { return c.in.Buffered() > 0 }

// Read returns the next command other than a ping or its answer. An error command is returned as a *Refusal.
func (c *Conn) Read() (Frame, error) {
	for {
		f, err := c.next()
		switch {
		case errors.Is(err, io.EOF):
			return f, errors.New("the server closed the connection")
		case err != nil:
			return f, err
		case f.Kind == Error:
			return f, Refused(f.Fields, 2)
		case f.Kind == Ping:
			select {
			case c.pinged <- struct{}{}:
			default:
			}
		case f.Kind != Pong:
			return f, nil
		}
	}
}

func (c *Conn) next() (f Frame, err error) {
	prefix, err := c.in.Peek(4)
	if err != nil {
		return f, err
	}
	size := int64(binary.BigEndian.Uint32(prefix))
	if size > int64(max(c.MaxMessageSize, defaultMaxMessageSize))+framePadding {
		return f, errGarbled
	}
	frame := make([]byte, 4+size)
	if _, err := io.ReadFull(c.in, frame); err != nil {
		return f, err
	}
	command, payload, ok := cutSized(frame[4:])
	if f.Kind = Kind(Parse(command).Number(1)); !ok || f.Kind == 0 {
		return f, errGarbled
	}
	f.Fields, f.Payload = Parse(command).Bytes(protowire.Number(f.Kind)), payload
	return f, nil
}

// Ask sends a request and reads up to its answer. It passes over any other command.
func (c *Conn) Ask(kind Kind, body Body, answer Kind) (Fields, error) {
	if err := c.Write(kind, body); err != nil {
		return nil, err
	}
	for {
		if f, err := c.Read(); err != nil || f.Kind == answer {
			return f.Fields, err
		}
	}
}
