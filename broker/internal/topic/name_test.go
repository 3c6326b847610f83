package topic

import (
	"strings"
	"testing"
)

func TestParseName(t *testing.T) {
	for text, want := range map[string]Name{
		"orders":                    "persistent://public/default/orders",
		"acme/prod/orders":          "persistent://acme/prod/orders",
		"non-persistent://a/b/über": "non-persistent://a/b/über",
		"..x y%":                    "persistent://public/default/..x y%",
	} {
		if got, err := ParseName(text); got != want || err != nil {
			t.Errorf("ParseName(%q) = %q, %v; want %q", text, got, err, want)
		}
	}
	for _, text := range []string{
		"", " ", "..", "a/b", "../../etc", "a/b/c/d", "file://a/b/c", "persistent://orders", "persistent://a//c",
		"a b/c/d", "line\nbreak", "nul\x00", "\xff", strings.Repeat("x", MaxNameLength),
	} {
		if got, err := ParseName(text); KindOf(err) != InvalidName {
			t.Errorf("ParseName(%q) = %q, %v; want InvalidName", text, got, err)
		}
	}
}

func FuzzParseName(f *testing.F) {
	f.Add("orders-partition-3")
	f.Add("non-persistent://a/b/c")
	f.Fuzz(func(t *testing.T, text string) {
		name, err := ParseName(text)
		if err != nil {
			return
		}
		if again, err := ParseName(string(name)); again != name || CheckNamespace(name.Namespace()) != nil {
			t.Errorf("%q became %q, and that %q, %v", text, name, again, err)
		}
	})
}
