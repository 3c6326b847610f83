// Package naming has the rules for the names and properties that clients choose.
//
// Invariant: a name that passes is valid UTF-8 of bounded length without control characters, so it is safe in a log
// line and reachable through the admin API.
package naming

import (
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/metadata"
)

const (
	persistentScheme    = "persistent://"
	nonPersistentScheme = "non-persistent://"

	// MaxLength bounds, in bytes, the name of a topic, a subscription, a producer or a consumer.
	MaxLength = 1024
	// maxPropertyBytes bounds the properties of a topic, a subscription, a producer or a consumer.
	maxPropertyBytes = 64 << 10
)

var tenantOrNamespace = regexp.MustCompile(`^[-=:.\w]{1,255}$`)

// Topic is the full name of a topic, such as persistent://public/default/orders.
// It is only ever a key: no name becomes a path.
type Topic string

// ParseTopic accepts topic, tenant/namespace/topic, or the latter behind persistent:// or
// non-persistent://.
func ParseTopic(text string) (Topic, error) {
	if err := Check(errkind.InvalidName, "topic", text); err != nil {
		return "", err
	}
	scheme, path, hasScheme := strings.Cut(text, "://")
	scheme += "://"
	if !hasScheme {
		scheme, path = persistentScheme, text
		if !strings.Contains(text, "/") {
			path = metadata.DefaultNamespace + "/" + text
		}
	}
	parts := strings.Split(path, "/")
	switch {
	case scheme != persistentScheme && scheme != nonPersistentScheme:
		return "", errkind.InvalidName.Errorf("topic name %q must start with %s or %s",
			text, persistentScheme, nonPersistentScheme)
	case len(parts) != 3 || strings.TrimSpace(parts[2]) == "" || isDots(parts[2]):
		return "", errkind.InvalidName.Errorf("topic name %q is neither topic nor tenant/namespace/topic", text)
	}
	if err := CheckNamespace(parts[0] + "/" + parts[1]); err != nil {
		return "", err
	}
	// The full name must pass too, since it is what clients and peers use from here on.
	if err := Check(errkind.InvalidName, "topic", scheme+path); err != nil {
		return "", err
	}
	return Topic(scheme + path), nil
}

// CheckNamespace checks the form tenant/namespace.
func CheckNamespace(name string) error {
	tenant, namespace, _ := strings.Cut(name, "/")
	if CheckTenant(tenant) != nil || !tenantOrNamespace.MatchString(namespace) || isDots(namespace) {
		return errkind.InvalidName.Errorf(
			"%.300q is not tenant/namespace, each of up to 255 letters, digits and -=:._", name)
	}
	return nil
}

// CheckTenant checks the name of a tenant.
func CheckTenant(name string) error {
	if !tenantOrNamespace.MatchString(name) || isDots(name) {
		return errkind.InvalidName.Errorf("tenant name %.300q must have up to 255 letters, digits and -=:._", name)
	}
	return nil
}

// isDots finds the names that no URL can hold, so that the admin API could never reach them.
func isDots(name string) bool { return name == "." || name == ".." }

// Namespace returns tenant/namespace.
func (t Topic) Namespace() string { return metadata.NamespaceOf(string(t)) }

// Persistent reports whether the topic stores its messages.
func (t Topic) Persistent() bool { return strings.HasPrefix(string(t), persistentScheme) }

// Partition returns the index in a name that ends in -partition-N, or else -1.
func (t Topic) Partition() int {
	_, index := metadata.SplitPartition(string(t))
	return index
}

// Check checks the name of a topic, a subscription, a producer or a consumer. Its errors are of the given kind.
func Check(kind errkind.Kind, what, name string) error {
	switch {
	case name == "":
		return kind.Errorf("the %s name is empty", what)
	case len(name) > MaxLength:
		return kind.Errorf("the %s name has %d bytes; the limit is %d", what, len(name), MaxLength)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return kind.Errorf("%s name %q has a control character or is not UTF-8", what, name)
	}
	return nil
}

// CheckProperties checks the size of the properties of a topic, a subscription, a producer or a consumer.
func CheckProperties(properties map[string]string) error {
	size := 0
	for key, value := range properties {
		size += len(key) + len(value) + 1
	}
	if size > maxPropertyBytes {
		return errkind.InvalidRequest.Errorf("properties take %d bytes; the limit is %d", size, maxPropertyBytes)
	}
	return nil
}
