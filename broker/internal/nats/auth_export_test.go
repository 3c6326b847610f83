package nats

import "strings"

// Endpoints maps the prefix of each endpoint to a subject that it serves.
func Endpoints() map[string]string {
	subjects := map[string]string{}
	for _, e := range endpoints {
		subjects[e.prefix] = apiPrefix + e.prefix + strings.Repeat(".s", e.maxNames)
	}
	return subjects
}
