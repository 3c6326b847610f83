package admin

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestAnUnknownFieldInANodesAnswerIsNamed(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"reason":"busy","novel":1}`, http.StatusConflict)
	}))
	defer server.Close()
	srv := &Server{toPeers: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
	}}}
	_, err := srv.send(t.Context(), "n2", http.MethodGet, "/", http.Header{}, nil)
	text := fmt.Sprint(err)
	if statusOf(err) != http.StatusConflict || !strings.Contains(text, "busy") || !strings.Contains(text, `"novel"`) {
		t.Errorf("a refusal gave %v", err)
	}
	_, err = decodeReplies[statsJSON]([]*reply{{body: []byte(`{"novel":1}`)}})
	if !strings.Contains(fmt.Sprint(err), `"novel"`) {
		t.Errorf("stats gave %v", err)
	}
}
