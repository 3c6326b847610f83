package pulsar

import (
	"time"

	"github.com/weir/weir/broker/internal/gate"
)

const (
	// maxSessions bounds the producers of one connection, and apart from them its consumers.
	maxSessions = 20_000

	// handshakeTimeout and maxConnectFrame bound what a client may do before it has connected.
	handshakeTimeout = gate.HandshakeTimeout
	maxConnectFrame  = 32 << 10
	// minFrameLimit leaves room for long acks and schemas however small messages must be.
	minFrameLimit = 5 << 20
	// deliveryHeadroom is the part of a frame's padding that is kept for the command that will deliver it.
	deliveryHeadroom = 256

	// A waiting request counts as its size plus requestOverhead. Once those of one connection
	// reach maxRequestBytes, which is about 1,000 usual ones, its reader waits too.
	maxRequestBytes = 4 << 20
	requestOverhead = 4 << 10
	// openOverhead is far less, since maxSessions bounds opens too, and on a full disk thousands of
	// producers may be held on a connection whose acks must still be read.
	openOverhead = 64
	// requestTimeout is just under that of stock clients, so that they learn the cause.
	requestTimeout = 25 * time.Second
	// lookupTimeout is well over it, since the Go client doesn't repeat a lookup that was refused.
	lookupTimeout = 2 * time.Minute

	// readerPatience bounds a wait for storage on the reader itself: for the size of an
	// acknowledged entry, or for the receipts that go ahead of a failed publish.
	readerPatience = 5 * time.Second

	// A large publish that takes over prompt to arrive gives its memory back to other
	// producers, and one that takes over slowestPublish ends its connection.
	prompt         = time.Second
	slowestPublish = time.Minute

	// A silent client is pinged after pingAfter and dropped after dropAfter.
	pingAfter = 30 * time.Second
	dropAfter = 60 * time.Second
	// probeTimeout is how long a client that is in another's way has to show that it lives.
	probeTimeout = 5 * time.Second
	// linger is how long the last frames of a connection may take to leave.
	linger = time.Second
)
