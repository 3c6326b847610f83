package naming

import (
	"strings"
	"testing"

	"github.com/weir/weir/broker/internal/errkind"
)

func TestParseTopic(t *testing.T) {
	for text, want := range map[string]Topic{
		"orders":                    "persistent://public/default/orders",
		"acme/prod/orders":          "persistent://acme/prod/orders",
		"non-persistent://a/b/über": "non-persistent://a/b/über",
		"..x y%":                    "persistent://public/default/..x y%",
	} {
		if got, err := ParseTopic(text); got != want || err != nil {
			t.Errorf("ParseTopic(%q) = %q, %v; want %q", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", " ", "..", "a/b", "../../etc", "a/b/c/d", "file://a/b/c", "persistent://orders", "persistent://a//c",
		"a b/c/d", "line\nbreak", "nul\x00", "\xff", strings.Repeat("x", MaxLength),
	} {
		if got, err := ParseTopic(text); errkind.Of(err) != errkind.InvalidName {
			t.Errorf("ParseTopic(%q) = %q, %v; want errkind.InvalidName", text, got, err)
		}
	}
}

func FuzzParseTopic(f *testing.F) {
	f.Add("orders-partition-3")
	f.Add("non-persistent://a/b/c")
	f.Fuzz(func(t *testing.T, text string) {
		name, err := ParseTopic(text)
		if err != nil {
			return
		}
		if again, err := ParseTopic(string(name)); again != name || CheckNamespace(name.Namespace()) != nil {
			t.Errorf("%q became %q, and that %q, %v", text, name, again, err)
		}
	})
}
