package peer

import "context"

// bulkFrom is the size from which a Raft message takes the second link, so
// that heartbeats and votes never queue behind a snapshot.
const bulkFrom = 8 << 10

// MetadataTransport adapts a Transport to the metadata group's interface.
type MetadataTransport struct{ t *Transport }

// Metadata returns the value for metadata.GroupConfig.Transport.
func (t *Transport) Metadata() MetadataTransport { return MetadataTransport{t} }

// Bind names this node's cluster, and where to find nodes that are not listed peers.
func (m MetadataTransport) Bind(cluster string, address func(node string) string) {
	m.t.bind(cluster, address)
}

// Call sends a message to a node's group and waits for the answer.
func (m MetadataTransport) Call(ctx context.Context, node string, request []byte) ([]byte, error) {
	if len(request) >= bulkFrom {
		return m.t.callAndWait(ctx, node, raftBulk, request)
	}
	return m.t.callAndWait(ctx, node, raftSmall, request)
}

// Serve sets the handler of other groups' messages.
func (m MetadataTransport) Serve(handler func(request []byte) ([]byte, error)) {
	for _, method := range []Method{raftSmall, raftBulk} {
		m.t.handleBlocking(method, func(_ string, request []byte) ([]byte, error) { return handler(request) })
	}
}
