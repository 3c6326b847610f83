package pulsar

import (
	"time"

	"github.com/weir/weir/broker/internal/gate"
)

const (
	// maxSessions bounds the producers of one connection and, separately, its consumers.
	maxSessions = 20_000

	// handshakeTimeout and maxConnectFrame bound what a client may do before it has connected.
	handshakeTimeout = gate.HandshakeTimeout
	maxConnectFrame  = 32 << 10
	// minFrameLimit leaves room for long acks and schemas however small messages must be.
	minFrameLimit = 5 << 20
	// deliveryHeadroom is the part of a frame's padding that is kept for the command that will deliver it.
	deliveryHeadroom = 256

	// A background request costs its size plus requestOverhead. When the requests of one connection cost
	// maxRequestBytes, which is about 1,000 usual ones, its reader waits.
	maxRequestBytes = 4 << 20
	requestOverhead = 4 << 10
	// openOverhead replaces requestOverhead for a request that opens a session. It is far less, because on a full
	// disk thousands of producers may wait on a connection whose acks must still be read. maxSessions bounds
	// these requests too.
	openOverhead = 64
	// requestTimeout is just under the timeout of stock clients, so that they learn the cause of a failure.
	requestTimeout = 25 * time.Second
	// lookupTimeout is well over their timeout, because the Go client doesn't retry a lookup that was refused.
	lookupTimeout = 2 * time.Minute

	// readerTimeout bounds how long the reader itself waits for storage. It does so to learn the size of an
	// acknowledged entry, and to send the receipts that precede a failed publish.
	readerTimeout = 5 * time.Second

	// A large publish that takes longer than slowPublish to arrive gives its memory back to other producers. One
	// of which nothing arrives for publishTimeout ends its connection.
	slowPublish    = time.Second
	publishTimeout = time.Minute
	// spoolPiece is how much of a slow publish is read at a time on its way to the spill file.
	spoolPiece = 8 << 10

	// A silent client is pinged after pingAfter and dropped after dropAfter.
	pingAfter = 30 * time.Second
	dropAfter = 60 * time.Second
	// probeTimeout is how long a client has to answer a ping when another client wants its place.
	probeTimeout = 5 * time.Second
	// linger is how long a closing connection may take to write its last frames.
	linger = time.Second
)
