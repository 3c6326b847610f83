package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/weir/weir/cmd/internal/endpoint"
)

// Output is written, and then acknowledged, in blocks that end at the first of these limits.
const (
	blockBytes    = 256 << 10
	blockMessages = 4096
	blockDelay    = 5 * time.Millisecond
)

type consumeCommand struct {
	Topic string `arg:"" help:"The topic."`

	Subscription string        `short:"s" placeholder:"NAME" help:"Use this durable subscription, created if it is new, and acknowledge what is printed. Without one, read and leave no cursor."`
	Type         string        `short:"t" enum:"exclusive,failover,shared,key-shared" default:"exclusive" help:"The subscription's type: ${enum}."`
	Start        position      `default:"earliest" help:"Where to begin: earliest, latest, a time (2026-01-31T08:00:00Z) or an age (15m). An existing subscription goes on where it left off."`
	Count        int64         `short:"n" placeholder:"N" help:"Exit after this many messages. 0 is no limit."`
	Idle         time.Duration `placeholder:"DURATION" help:"Exit when no message has come for this long, such as 2s."`
	JSON         bool          `help:"Print a JSON object for each message in place of its payload."`
	nodeFlags
}

// source receives messages through one of the stock clients.
type source interface {
	next(ctx context.Context) (received, error)
	// ack returns once the node has the acknowledgements.
	ack(messages []received) error
	// ping fails if the node is gone, which would otherwise look like an idle topic.
	ping() error
	close()
}

// received is a message from a source.
type received interface {
	payload() []byte
	describe() record
}

// record is a message as --json prints it.
type record struct {
	Topic         string            `json:"topic"`
	Sequence      int64             `json:"sequence"`
	Time          time.Time         `json:"time"`
	Subject       string            `json:"subject,omitempty"`
	Key           string            `json:"key,omitempty"`
	Properties    map[string]string `json:"properties,omitempty"`
	Redeliveries  uint64            `json:"redeliveries,omitempty"`
	Payload       *string           `json:"payload,omitempty"`
	PayloadBase64 []byte            `json:"payloadBase64,omitempty"`
}

func (c *consumeCommand) Validate() error {
	switch {
	case c.Count < 0 || c.Idle < 0:
		return errors.New("--count and --idle can't be negative")
	case c.Subscription == "" && c.Type != "exclusive":
		return errors.New("--type needs --subscription")
	case c.Subscription != "" && !c.Start.time.IsZero():
		return errors.New("a subscription starts at earliest or latest: to read from a time, leave out --subscription")
	}
	return nil
}

func (c *consumeCommand) Run(ctx context.Context) error {
	node, err := c.endpoint(endpoint.Pulsar)
	if err != nil {
		return err
	}
	in, err := runCancelable(ctx, func() (source, error) {
		if node.Protocol() == endpoint.NATS {
			return openNATSSource(ctx, node, c)
		}
		return openPulsarSource(ctx, node, c)
	})
	if err != nil {
		return err
	}
	defer in.close()
	if c.Count == 0 && c.Idle == 0 && isTerminal(os.Stderr) {
		notef("Following %s until Ctrl-C. To exit at its end, add --idle 1s.", printable(c.Topic))
	}
	err = c.copy(ctx, in, os.Stdout)
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, errInterrupted) {
		return nil
	}
	return err
}

// copy prints messages until the count is reached, the topic is idle or ctx ends.
func (c *consumeCommand) copy(ctx context.Context, in source, out io.Writer) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	messages := make(chan received, blockMessages/4)
	var failure error // set before messages is closed
	go func() {
		defer close(messages)
		failure = c.receive(ctx, in, messages)
	}()

	pending := block{asJSON: c.JSON}
	timer := time.NewTimer(c.Idle)
	for {
		due := timer.C
		if c.Idle == 0 && len(pending.messages) == 0 {
			due = nil
		}
		select {
		case message, open := <-messages:
			if !open {
				if err := pending.flush(out, in); err != nil {
					return err
				}
				return failure
			}
			if len(pending.messages) == 0 {
				timer.Reset(blockDelay)
			}
			pending.add(message)
			if !pending.full() {
				continue
			}
		case <-due:
			if len(pending.messages) == 0 && len(messages) == 0 {
				if err := in.ping(); err != nil {
					return fmt.Errorf("the node stopped answering, so there may be more messages: %w", err)
				}
				return nil
			}
		}
		if err := pending.flush(out, in); err != nil {
			return err
		}
		timer.Reset(c.Idle)
	}
}

func (c *consumeCommand) receive(ctx context.Context, in source, messages chan<- received) error {
	for n := int64(0); c.Count == 0 || n < c.Count; n++ {
		message, err := in.next(ctx)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			return fmt.Errorf("receive from %s: %w", c.Topic, err)
		}
		select {
		case messages <- message:
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// block is output that is neither written nor acknowledged yet.
type block struct {
	asJSON   bool
	text     bytes.Buffer
	messages []received
	ends     []int // where each message ends in text
}

func (b *block) add(message received) {
	if b.asJSON {
		r := message.describe()
		if payload := message.payload(); utf8.Valid(payload) {
			r.Payload = new(string(payload))
		} else {
			r.PayloadBase64 = payload
		}
		if year := r.Time.Year(); year < 0 || year > 9999 { // a producer can send any time, but JSON can't encode it
			r.Time = time.Time{}
		}
		encoder := json.NewEncoder(&b.text)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(r)
	} else {
		b.text.Write(message.payload())
		b.text.WriteByte('\n')
	}
	b.messages, b.ends = append(b.messages, message), append(b.ends, b.text.Len())
}

func (b *block) full() bool { return b.text.Len() >= blockBytes || len(b.messages) >= blockMessages }

// flush writes the block and acknowledges the messages that were written in full.
func (b *block) flush(out io.Writer, in source) error {
	if len(b.messages) == 0 {
		return nil
	}
	written, writeErr := out.Write(b.text.Bytes())
	whole := len(b.ends)
	for whole > 0 && b.ends[whole-1] > written {
		whole--
	}
	if whole > 0 {
		if err := in.ack(b.messages[:whole]); err != nil {
			// The error isn't wrapped, or Run would mistake a broken pipe to the node for one on standard output.
			return errors.New("the last messages printed may come again, as acknowledging them failed: " + err.Error())
		}
	}
	b.text.Reset()
	clear(b.messages)
	b.messages, b.ends = b.messages[:0], b.ends[:0]
	return writeErr
}
