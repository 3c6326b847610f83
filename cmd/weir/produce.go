package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/internal/lines"
)

// maxLineBytes bounds the memory that one line of input can take.
const maxLineBytes = 64 << 20

type produceCommand struct {
	Topic    string   `arg:"" help:"The topic, created if it is new."`
	Messages []string `arg:"" optional:"" help:"Messages to publish. Without any, each line of input is one."`

	File       string            `short:"f" placeholder:"FILE" help:"Read lines from this file. Default: standard input."`
	Exact      bool              `help:"Split at LF only, and keep carriage returns and byte order marks."`
	Key        string            `short:"k" placeholder:"KEY" help:"The key of every message."`
	Properties map[string]string `name:"property" short:"p" mapsep:"none" placeholder:"NAME=VALUE" help:"A property of every message. Repeat it for more."`
	Subject    string            `placeholder:"SUBJECT" help:"With a nats:// URL, the subject. Default: the stream's first."`
	BatchSize  byteSize          `default:"16KiB" help:"Send a batch once it is this large. 0 turns batching off."`
	Linger     time.Duration     `default:"5ms" help:"Send a batch that isn't full after this long."`
	Timeout    time.Duration     `default:"30s" help:"Fail if a message isn't acknowledged in this time. 0 waits for ever."`
	nodeFlags
	outputFlags
}

// sink publishes messages in order through one of the stock clients.
type sink interface {
	// send may block for room. It calls done once, with nil when the node has acknowledged the message.
	send(ctx context.Context, payload []byte, done func(error))
	// flush sends what is waiting for a batch to fill.
	flush(ctx context.Context)
	close()
}

func (c *produceCommand) Validate() error {
	switch {
	case c.File != "" && len(c.Messages) > 0:
		return errors.New("give messages or --file, not both")
	case c.Linger <= 0:
		return errors.New("--linger must be above 0; --batch-size 0 turns batching off")
	case c.Timeout < 0:
		return errors.New("--timeout can't be negative")
	case c.BatchSize > maxLineBytes:
		return fmt.Errorf("--batch-size is at most %s", byteSize(maxLineBytes))
	}
	return nil
}

func (c *produceCommand) Run(ctx context.Context) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	messages, release, err := c.input(ctx)
	if err != nil {
		return err
	}
	out, err := runCancelable(ctx, func() (sink, error) { return c.open(ctx) })
	if err != nil {
		release()
		return err
	}
	started := time.Now()
	sent := receipts{stop: stop}
	err = publish(ctx, out, messages, &sent)
	release()
	if err != nil {
		// The client is left open: closing it would send more of what follows the failure.
		return sent.explain(err)
	}
	out.close()
	if c.JSON {
		return c.print(map[string]any{"topic": c.Topic, "messages": sent.count, "bytes": sent.bytes}, nil)
	}
	notef("Published %s (%s) to %s in %s.", counted(sent.count, "message"), humanize.IBytes(uint64(sent.bytes)),
		printable(c.Topic), time.Since(started).Round(time.Millisecond))
	return nil
}

func (c *produceCommand) open(ctx context.Context) (sink, error) {
	node, err := c.endpoint(endpoint.Pulsar)
	switch {
	case err != nil:
		return nil, err
	case node.Protocol() == endpoint.NATS:
		return openNATSSink(ctx, node, c)
	case c.Subject != "":
		return nil, errors.New("--subject needs a nats:// URL")
	}
	return openPulsarSink(ctx, node, c)
}

// input returns the messages to publish, and a function that closes their file and clears the progress bar.
func (c *produceCommand) input(ctx context.Context) (iter.Seq2[[]byte, error], func(), error) {
	if len(c.Messages) > 0 {
		return func(yield func([]byte, error) bool) {
			for _, message := range c.Messages {
				if !yield([]byte(message), nil) {
					return
				}
			}
		}, func() {}, nil
	}
	options := lines.Options{MaxBytes: maxLineBytes, Exact: c.Exact}
	file, size := os.Stdin, int64(-1)
	if c.File != "" && c.File != "-" {
		var err error
		if file, err = os.Open(c.File); err != nil {
			return nil, nil, err
		}
	}
	if isTerminal(file) {
		notef("Type one message a line, and Ctrl-D to finish.")
		return lines.Split(interruptible{ctx, file}, options), func() {}, nil
	}
	if info, err := file.Stat(); err == nil && info.IsDir() {
		return nil, nil, fmt.Errorf("%s is a directory: name a file", file.Name())
	} else if err == nil && info.Mode().IsRegular() && info.Size() > 0 {
		size = info.Size()
	}
	bar := newProgressBar(size, progressbar.OptionShowBytes(true), progressbar.OptionClearOnFinish())
	release := func() { _, _ = bar.Finish(), file.Close() }
	return lines.Split(io.TeeReader(interruptible{ctx, file}, errorIgnoringWriter{bar}), options), release, nil
}

// errorIgnoringWriter hides a writer's errors. A progress bar returns one if a file grows while it is read.
type errorIgnoringWriter struct{ writer io.Writer }

func (l errorIgnoringWriter) Write(p []byte) (int, error) {
	_, _ = l.writer.Write(p)
	return len(p), nil
}

// publish returns nil only once every message is acknowledged. After bad input it still waits for those before it.
func publish(ctx context.Context, out sink, messages iter.Seq2[[]byte, error], sent *receipts) error {
	var number int64
	var badInput error
	for payload, err := range messages {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		number++
		if err != nil {
			badInput = fmt.Errorf("line %d: %w", number, err)
			break
		}
		out.send(ctx, payload, sent.expect(number, len(payload)))
	}
	_, err := runCancelable(ctx, func() (any, error) {
		out.flush(ctx)
		sent.pending.Wait()
		return nil, context.Cause(ctx)
	})
	return errors.Join(badInput, err)
}

// receipts counts acknowledgements, and stops the command at the first message that fails.
type receipts struct {
	stop    context.CancelCauseFunc
	pending sync.WaitGroup

	mu           sync.Mutex
	count, bytes int64
}

func (r *receipts) expect(number int64, size int) func(error) {
	r.pending.Add(1)
	return func(err error) {
		defer r.pending.Done()
		if err != nil {
			r.stop(fmt.Errorf("line %d (%s): %w", number, humanize.IBytes(uint64(size)), err))
			return
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.count++
		r.bytes += int64(size)
	}
}

func (r *receipts) explain(err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return fmt.Errorf("%w; %s acknowledged", err, counted(r.count, "message"))
}
