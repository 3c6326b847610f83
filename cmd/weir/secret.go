package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// readKey returns the content of the file that a flag names, or nil if it names none. If the content is text, readKey
// undoes what editors add: a byte order mark, UTF-16, carriage returns and white space at both ends. Any other
// content is a raw key, and is returned unchanged.
func readKey(flag, file string) ([]byte, error) {
	if file == "" {
		return nil, nil
	}
	content, err := os.ReadFile(file)
	if failure, ok := errors.AsType[*fs.PathError](err); ok { // The name may be the secret itself, given by mistake.
		return nil, fmt.Errorf("%s must name a file that can be read: %w", flag, failure.Err)
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err == nil && utf8.Valid(text) && (bytes.Equal(text, content) || isMostlyASCII(text)) {
		content = bytes.TrimSpace(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")))
	}
	if len(content) == 0 {
		return nil, fmt.Errorf("%s: %s is empty", flag, file)
	}
	return content, nil
}

// isMostlyASCII tells text from a raw key that happens to start like a byte order mark.
func isMostlyASCII(text []byte) bool { return len(text) <= 2*utf8.RuneCount(text) }

// secret returns the content of the file that a flag names, or value if it names none.
func secret(value, flag, file string) (string, error) {
	if file == "" {
		return value, nil
	}
	content, err := readKey(flag, file)
	return string(content), err
}
