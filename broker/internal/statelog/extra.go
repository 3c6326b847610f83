package statelog

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/broker/internal/strictjson"
)

// Extra is the fields that one feature keeps in another section's JSON record, because format 1 has them there. A new
// feature keeps its state in a section of its own instead.
type Extra struct {
	// Fields points to the feature's struct, or is nil.
	Fields any
	// stored has the fields that were restored, until the feature claims them.
	stored map[string]json.RawMessage
}

// Claim decodes the restored fields into a struct, which is then written in their place.
func (x *Extra) Claim(fields any) error {
	stored := x.stored
	x.Fields, x.stored = fields, nil
	if len(stored) == 0 {
		return nil
	}
	return strictjson.Unmarshal(JSON(stored), fields)
}

// CheckClaimed fails if there are restored fields that nobody has claimed.
func (x *Extra) CheckClaimed() error {
	if len(x.stored) > 0 {
		return fmt.Errorf("the fields %.300s are from a newer version of Weir", JSON(x.stored))
	}
	return nil
}

// EncodeWith returns one JSON object with the fields of own and then the extra ones.
func (x *Extra) EncodeWith(own any) []byte {
	const emptyObject = len("{}")
	fields := x.Fields
	if len(x.stored) > 0 {
		fields = x.stored // Another feature has caused a commit before this one's turn to load.
	}
	data, extra := JSON(own), JSON(fields)
	switch {
	case fields == nil || len(extra) == emptyObject:
		return data
	case len(data) == emptyObject:
		return extra
	}
	return slices.Concat(data[:len(data)-1], []byte(","), extra[1:])
}

// DecodeWith decodes an object into own, whose fields have those names, and keeps the others.
func (x *Extra) DecodeWith(data []byte, own any, names ...string) error {
	*x = Extra{}
	err := errors.Join(json.Unmarshal(data, own), json.Unmarshal(data, &x.stored))
	for _, name := range names {
		delete(x.stored, name)
	}
	if len(x.stored) == 0 {
		x.stored = nil
	}
	return err
}
