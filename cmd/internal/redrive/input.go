package redrive

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/cmd/internal/wire"
)

// redeliver asks for all unacknowledged messages again.
const redeliver wire.Kind = 20

// window is how many messages are asked for ahead. It bounds the entries that wait in memory.
const window = 64

// input is the exclusive consumer of one partition.
type input struct {
	conn                *wire.Conn
	topic, subscription string
	// entries has room for all that the node may send, so that the reader always gets to the answer to an ack.
	entries chan *entry
	answers chan wire.Fields
	// dropped counts the permits of the entries that have to come again.
	dropped int64
	// err is set before done is closed.
	done chan struct{}
	err  error
}

func openInput(conn *wire.Conn, topic, subscription string) (*input, error) {
	const exclusive, earliest = 0, 1
	request := wire.Body{}.Text(1, topic).Text(2, subscription).Number(3, exclusive).Number(4, 0).Number(5, 0).
		Text(6, "weir-redrive").Number(13, earliest)
	if _, err := conn.Ask(wire.Subscribe, request, wire.Success); err != nil {
		return nil, fmt.Errorf("subscribe to %s as %s: %w", topic, subscription, err)
	}
	in := &input{
		conn: conn, topic: topic, subscription: subscription,
		entries: make(chan *entry, 2*window), answers: make(chan wire.Fields, 1), done: make(chan struct{}),
	}
	go func() {
		in.err = in.read()
		close(in.done)
	}()
	return in, in.permit(window)
}

func (in *input) read() error {
	for {
		f, err := in.conn.Read()
		switch {
		case err != nil:
			return err
		case f.Kind == wire.CloseConsumer:
			return errors.New("the node closed the consumer, as it does when a topic moves")
		case f.Kind == wire.AckResponse:
			in.answers <- f.Fields
		case f.Kind == wire.Message:
			e, err := parseEntry(f)
			if err != nil {
				return err
			} else if len(in.entries) == cap(in.entries) {
				return errors.New("the node sent more than it was asked for")
			}
			in.entries <- e
		}
	}
}

func (in *input) permit(messages int64) error {
	return in.conn.Write(wire.Flow, wire.Body{}.Number(1, 0).Number(2, uint64(messages)))
}

// next returns nil if no entry comes in time. The caller drops the entry, or else permits its replacement.
func (in *input) next(wait time.Duration) (*entry, error) {
	for {
		select {
		case e := <-in.entries:
			if in.dropped == 0 {
				return e, nil
			}
			in.drop(e)
		case <-in.done:
			return nil, in.err
		case <-time.After(wait):
			if in.dropped == 0 {
				return nil, nil
			}
			permits := in.dropped
			in.dropped = 0
			return nil, cmp.Or(in.conn.Write(redeliver, wire.Body{}.Number(1, 0)), in.permit(permits))
		}
	}
}

// drop makes an entry come again, with all that follow it.
func (in *input) drop(e *entry) { in.dropped += e.permits() }

// acknowledge adds whole entries to a transaction, with one sync.
func (in *input) acknowledge(id txnID, entries [][]byte) error {
	const individual = 0
	request := wire.Body{}.Number(1, 0).Number(2, individual).Number(6, id.least).Number(7, id.most).Number(8, 0)
	for _, entry := range entries {
		request = request.Bytes(3, entry)
	}
	if err := in.conn.Write(wire.Ack, request); err != nil {
		return err
	}
	select {
	case answer := <-in.answers:
		return refusalIn(answer, 4)
	case <-in.done:
		return in.err
	}
}
