package nats

// Endpoints lists what follows $JS.API. in the subjects that are served.
func Endpoints() (prefixes []string) {
	for _, e := range endpoints {
		prefixes = append(prefixes, e.prefix)
	}
	return prefixes
}
