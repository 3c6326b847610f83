package strictjson

import (
	"strings"
	"testing"
)

func TestUnmarshalRefusesWhatItWouldDrop(t *testing.T) {
	var value struct{ Inner struct{ Known int } }
	if err := Unmarshal([]byte(`{"Inner":{"Known":7}}`+"\n"), &value); err != nil || value.Inner.Known != 7 {
		t.Fatalf("got %+v, %v", value, err)
	}
	for text, want := range map[string]string{`{"Inner":{"novel":1}}`: `"novel"`, `{} {}`: "more follows", `{`: "EOF"} {
		if err := Unmarshal([]byte(text), &value); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want an error with %s", text, err, want)
		}
	}
}
