// Package wire is the codec of the Pulsar binary protocol.
//
// A frame is, big-endian: its size (4 bytes, not counted), the size of its command (4 bytes), the
// command, and for SEND and MESSAGE a payload in the format of package message. The command is a
// protobuf envelope: field 1 holds the Type, and the field with that number holds the body.
//
// Invariants: no input causes a panic; the reader allocates for bytes that have arrived, never for
// a size that is only announced; and the commands on the path of a message cost no allocation.
package wire

// Needs protoc, protoc-gen-go and protoc-gen-go-vtproto on the PATH, the last two at the versions in go.mod.
//go:generate protoc --go_out=paths=source_relative:. commands.proto
//go:generate protoc --go-vtproto_out=paths=source_relative,features=marshal+unmarshal+size:. commands.proto
