package topic

import (
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/weir/weir/metadata"
)

const (
	persistentScheme    = "persistent://"
	nonPersistentScheme = "non-persistent://"

	// MaxNameLength bounds, in bytes, the name of a topic, a subscription, a producer or a consumer.
	MaxNameLength = 1024
	// maxPropertyBytes bounds the properties of a topic, a subscription, a producer or a consumer.
	maxPropertyBytes = 64 << 10
)

var tenantOrNamespace = regexp.MustCompile(`^[-=:.\w]{1,255}$`)

// Name is the full name of a topic, such as persistent://public/default/orders.
// It is only ever a key: no name becomes a path.
type Name string

// ParseName accepts topic, tenant/namespace/topic, or the latter behind persistent:// or
// non-persistent://.
func ParseName(text string) (Name, error) {
	if err := checkName(InvalidName, "topic", text); err != nil {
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
		return "", errorf(InvalidName, "topic name %q must start with %s or %s", text, persistentScheme, nonPersistentScheme)
	case len(parts) != 3 || strings.TrimSpace(parts[2]) == "" || isDots(parts[2]):
		return "", errorf(InvalidName, "topic name %q is neither topic nor tenant/namespace/topic", text)
	}
	if err := CheckNamespace(parts[0] + "/" + parts[1]); err != nil {
		return "", err
	}
	// The full name must pass too, since it is what clients and peers use from here on.
	if err := checkName(InvalidName, "topic", scheme+path); err != nil {
		return "", err
	}
	return Name(scheme + path), nil
}

// CheckNamespace checks the form tenant/namespace.
func CheckNamespace(name string) error {
	tenant, namespace, _ := strings.Cut(name, "/")
	if CheckTenant(tenant) != nil || !tenantOrNamespace.MatchString(namespace) || isDots(namespace) {
		return errorf(InvalidName, "%.300q is not tenant/namespace, each of up to 255 letters, digits and -=:._", name)
	}
	return nil
}

// CheckTenant checks the name of a tenant.
func CheckTenant(name string) error {
	if !tenantOrNamespace.MatchString(name) || isDots(name) {
		return errorf(InvalidName, "tenant name %.300q must have up to 255 letters, digits and -=:._", name)
	}
	return nil
}

// isDots finds the names that no URL can hold, so that the admin API could never reach them.
func isDots(name string) bool { return name == "." || name == ".." }

// Namespace returns tenant/namespace.
func (n Name) Namespace() string { return metadata.NamespaceOf(string(n)) }

// Persistent reports whether the topic stores its messages.
func (n Name) Persistent() bool { return strings.HasPrefix(string(n), persistentScheme) }

// Partition returns the index in a name that ends in -partition-N, or else -1.
func (n Name) Partition() int {
	_, index := metadata.SplitPartition(string(n))
	return index
}

func checkName(kind Kind, what, name string) error {
	switch {
	case name == "":
		return errorf(kind, "the %s name is empty", what)
	case len(name) > MaxNameLength:
		return errorf(kind, "the %s name has %d bytes; the limit is %d", what, len(name), MaxNameLength)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return errorf(kind, "%s name %q has a control character or is not UTF-8", what, name)
	}
	return nil
}

func checkProperties(properties map[string]string) error {
	size := 0
	for key, value := range properties {
		size += len(key) + len(value) + 1
	}
	if size > maxPropertyBytes {
		return errorf(InvalidRequest, "properties take %d bytes; the limit is %d", size, maxPropertyBytes)
	}
	return nil
}
