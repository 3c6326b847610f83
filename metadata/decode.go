package metadata

import (
	"bytes"
	"encoding/json"
	"io"
)

// newStrictDecoder returns a decoder that fails on an unknown field, and names it. Such a field comes from a newer
// release, and a replica that dropped it would silently diverge from the others.
func newStrictDecoder(r io.Reader) *json.Decoder {
	decoder := json.NewDecoder(r)
	decoder.DisallowUnknownFields()
	return decoder
}

func decodeStrictly(data []byte, value any) error {
	return newStrictDecoder(bytes.NewReader(data)).Decode(value)
}

// nodeRecord is a Node that may have unknown fields wherever it is stored or sent. A node of a newer
// release describes itself before the cluster is upgraded, and older nodes must be able to read that.
type nodeRecord Node

func (n *nodeRecord) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, (*Node)(n)) }
