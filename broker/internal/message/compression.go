package message

import (
	"bytes"
	"errors"
	"io"
	"sync"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

const (
	compressionNone = iota
	compressionLZ4
	compressionZlib
	compressionZstd
	compressionSnappy
)

// zstdDecoder is made on first use, since its tables would weigh on every idle node.
var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderLowmem(true))
})

var errWrongSize = errors.New("not the size that its metadata states")

// decompress fills dst, whose size the metadata gave, and never grows it.
func decompress(compression uint64, dst, src []byte) error {
	var n int
	var err error
	switch compression {
	case compressionLZ4:
		if len(dst) == 0 {
			return nil // Encoders differ on the block for no bytes.
		}
		n, err = lz4.UncompressBlock(src, dst)
	case compressionZlib:
		// Java and C++ flush the stream without ending it, so don't read on to its trailer.
		var r io.Reader
		if r, err = zlib.NewReader(bytes.NewReader(src)); err == nil {
			n, err = io.ReadFull(r, dst)
		}
	case compressionZstd:
		var decoder *zstd.Decoder
		if decoder, err = zstdDecoder(); err == nil {
			var out []byte
			out, err = decoder.DecodeAll(src, dst[:0:len(dst)])
			n = copy(dst, out)
		}
	case compressionSnappy:
		if n, err = s2.DecodedLen(src); err == nil && n == len(dst) {
			_, err = s2.Decode(dst, src)
		}
	default:
		err = errors.New("unknown compression")
	}
	if err == nil && n != len(dst) {
		err = errWrongSize
	}
	return err
}
