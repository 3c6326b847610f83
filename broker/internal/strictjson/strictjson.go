// Package strictjson decodes the JSON that Weir stores and that its nodes send to each other.
//
// Invariant: nothing is silently dropped. A field that this release doesn't know comes from a
// newer one, so it is an error that names the field.
package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
)

// Unmarshal is [json.Unmarshal], but fails on a field that value lacks.
func Unmarshal(data []byte, value any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(value); err != nil {
		return err
	}
	if len(bytes.TrimSpace(data[decoder.InputOffset():])) > 0 {
		return errors.New("json: more follows the value")
	}
	return nil
}
