package nats

import (
	"fmt"
	"strings"
	"testing"
)

func TestOnlyAClientsConnectMayHaveUnknownFields(t *testing.T) {
	text := []byte(`{"headers":true,"novel":1}`)
	if c := new(conn); c.connect(text) != nil || !c.options.Headers {
		t.Error("a client's was refused")
	}
	if err := (&conn{fromPeer: true, role: unknownPeer}).connect(text); !strings.Contains(fmt.Sprint(err), `"novel"`) {
		t.Errorf("a node's gave %v", err)
	}
}
