package main

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/metadata"
)

func TestSizes(t *testing.T) {
	for text, want := range map[string]byteSize{
		"1048576": 1 << 20, "128MiB": 128 << 20, "128mb": 128e6, "1.5 GB": 1.5e9, " 16k ": 16e3, "2Gi": 2 << 30,
		"0": 0, "12 B": 12, "": -1, "-1": -1, "1,5GB": -1, "1.5": -1, "MiB": -1, "12 parsecs": -1,
		"99999999PiB": -1, "9223372036854775808": -1,
	} {
		got := byteSize(-1)
		if err := got.UnmarshalText([]byte(text)); got != want || (err != nil) != (want == -1) {
			t.Errorf("%q = %d, %v; want %d", text, got, err, want)
		}
	}
}

func TestPeers(t *testing.T) {
	var got peers
	err := got.UnmarshalText([]byte("n1=a:1, n2 = [::1]:2,"))
	if err != nil || !maps.Equal(got, peers{"n1": "a:1", "n2": "[::1]:2"}) {
		t.Errorf("got %v, %v", got, err)
	}
	for text, want := range map[string]string{
		"a:1": "name=host:port", "n1=a": "name=host:port", "n1=a:0": "name=host:port", "n1=a:1,n1=b:1": "twice",
		"n1=a:1,n2=a:1": "same address",
	} {
		if err := got.UnmarshalText([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", text, err, want)
		}
	}
}

func TestPositions(t *testing.T) {
	var p position
	err := p.UnmarshalText([]byte("2026-01-31T08:00:00+01:00"))
	if err != nil || !p.time.Equal(time.Date(2026, 1, 31, 7, 0, 0, 0, time.UTC)) {
		t.Errorf("got %v, %v", p, err)
	}
	for _, day := range []string{"24h", "1d"} {
		if err := p.UnmarshalText([]byte(day)); err != nil || time.Since(p.time).Round(time.Hour) != 24*time.Hour {
			t.Errorf("%s: got %v, %v", day, p, err)
		}
	}
}

func FuzzFlagValues(f *testing.F) {
	for _, seed := range []string{"1.5 GB", "3/3/2", "n1=a:1,n2=b:2", "latest", "15m", "2026-01-31T08:00:00Z"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var size byteSize
		if size.UnmarshalText(text) == nil && size < 0 {
			t.Errorf("size %d", size)
		}
		var r replication
		if r.UnmarshalText(text) == nil && metadata.Replication(r).Validate() != nil {
			t.Errorf("replication %v", r)
		}
		var list peers
		if list.UnmarshalText(text) == nil && list[""] != "" {
			t.Errorf("peers %v", list)
		}
		var p position
		if p.UnmarshalText(text) == nil && !p.time.IsZero() && p.time.UnixNano() <= 0 {
			t.Errorf("position %v", p)
		}
	})
}

func TestPrintable(t *testing.T) {
	if got, want := printable("é\t\x1b[2J\n"), `é\t\x1b[2J\n`; got != want {
		t.Fatalf("got %s, want %s", got, want)
	}
}
