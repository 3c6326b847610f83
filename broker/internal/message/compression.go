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

// maxRatio is the most that each format can make of one byte.
var maxRatio = [...]int64{compressionLZ4: 255, compressionZlib: 1032, compressionZstd: 32768, compressionSnappy: 32}

// claimsTooMuch reports whether no payload of this size can decompress to what the frame states. A chunk states the
// size of its whole message.
func (p *parsed) claimsTooMuch() bool {
	return p.Compressed && p.Chunks == 0 && p.compression <= compressionSnappy &&
		p.PlainSize > int64(len(p.payload))*maxRatio[p.compression]
}

func (p *parsed) errClaim() error {
	return malformed("%d compressed bytes can't hold %d", len(p.payload), p.PlainSize)
}

// maxSharedDecode is the most that the shared decoder is used for, since it keeps its last few outputs in memory.
const maxSharedDecode = 1 << 20

// zstdDecoder is made on first use, since its tables would take memory on every idle node.
var zstdDecoder = sync.OnceValues(newZstdDecoder)

func newZstdDecoder() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderLowmem(true))
}

// zstdEncoder serves only batches that are cut, which are rare, so it is set to stay small.
var zstdEncoder = sync.OnceValues(func() (*zstd.Encoder, error) {
	return zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<20), zstd.WithSingleSegment(true))
})

var errUnknownCompression = errors.New("unknown compression")

// compress undoes decompress.
func compress(compression uint64, plain []byte) ([]byte, error) {
	switch compression {
	case compressionNone:
		return plain, nil
	case compressionLZ4:
		block := make([]byte, lz4.CompressBlockBound(len(plain)))
		n, err := lz4.CompressBlock(plain, block, nil)
		return block[:n], err
	case compressionZlib:
		var out bytes.Buffer
		w := zlib.NewWriter(&out)
		_, err := w.Write(plain)
		err = errors.Join(err, w.Close())
		return out.Bytes(), err
	case compressionZstd:
		encoder, err := zstdEncoder()
		if err != nil {
			return nil, err
		}
		return encoder.EncodeAll(plain, nil), nil
	case compressionSnappy:
		return s2.EncodeSnappy(nil, plain), nil
	}
	return nil, errUnknownCompression
}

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
		getDecoder := zstdDecoder
		if len(dst) > maxSharedDecode {
			getDecoder = newZstdDecoder // Without a stream it has no goroutine to close.
		}
		var decoder *zstd.Decoder
		if decoder, err = getDecoder(); err == nil {
			var out []byte
			out, err = decoder.DecodeAll(src, dst[:0:len(dst)])
			n = copy(dst, out)
		}
	case compressionSnappy:
		if n, err = s2.DecodedLen(src); err == nil && n == len(dst) {
			_, err = s2.Decode(dst, src)
		}
	default:
		err = errUnknownCompression
	}
	if err == nil && n != len(dst) {
		err = errWrongSize
	}
	return err
}
