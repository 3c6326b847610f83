package endpoint

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]string{
		"":                        "http://127.0.0.1:8080",
		"node":                    "http://node:8080",
		"node:6650":               "pulsar://node:6650",
		"node:4222/":              "nats://node:4222",
		"node:9":                  "http://node:9",
		" PULSAR://node/ ":        "pulsar://node:6650",
		"pulsar+ssl://[::1]:6651": "pulsar+ssl://[::1]:6651",
		"pulsar://a:1,b":          "pulsar://a:1,b:6650",
		"nats://a:1, nats://b:2":  "nats://a:1,b:2",
		"kafka://node":            "use pulsar://",
		"http://node/admin":       "expected a host",
		"http://node:99999":       "a port is a number",
		"nats://user:secret@node": "--token",
		"pulsar://a:1,nats://b:2": "expected a host",
		"pulsar://":               "expected a host",
	} {
		e, err := Parse(text, HTTP)
		parsed := err == nil && e.String() == want
		refused := err != nil && strings.Contains(err.Error(), want) && !strings.Contains(err.Error(), "secret")
		if !parsed && !refused {
			t.Errorf("Parse(%q) = %s, %v; want %s", text, e, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"pulsar://a:1,b", "[::1]:4222", "https://x/"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		e, err := Parse(text, Pulsar)
		if err != nil {
			return
		}
		if again, err := Parse(e.String(), HTTP); err != nil || again.String() != e.String() {
			t.Fatalf("%q became %s, then %s, %v", text, e, again, err)
		}
	})
}

func TestRefusalGivesTheReason(t *testing.T) {
	for body, want := range map[string]string{
		`{"reason":"no such topic"}`: "no such topic", "disk is full\n": "disk is full", "": "404 Not Found",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusNotFound)
			_, _ = io.WriteString(w, body)
		}))
		defer server.Close()
		e, _ := Parse(server.URL, HTTP)
		api, err := e.API(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		var refused *StatusError
		err = api.Do(t.Context(), http.MethodGet, "/", nil, nil)
		if !errors.As(err, &refused) || *refused != (StatusError{404, want}) {
			t.Errorf("body %q gave %v", body, err)
		}
	}
}

// Guessing port 8080 could send a destructive request to another node on the same host.
func TestHTTPPortIsNeverGuessed(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = io.WriteString(conn, "INFO {}\r\n")
			_ = conn.Close()
		}
	}()
	e, _ := Parse(listener.Addr().String(), NATS)
	if _, err := e.API(t.Context()); err == nil || !strings.Contains(err.Error(), "--url http://") {
		t.Fatalf("got %v", err)
	}
}
