package admin_test

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/weir/weir/broker/internal/brokertest"
)

func (r *fixture) metrics() map[string]float64 {
	series := map[string]float64{}
	for _, match := range regexp.MustCompile(`(?m)^(weir_\S+) (\S+)$`).FindAllStringSubmatch(r.call("GET",
		"/metrics", ""), -1) {
		series[match[1]] = must(strconv.ParseFloat(match[2], 64))
	}
	return series
}

func TestMetrics(t *testing.T) {
	r := start(t)
	idle := r.metrics()
	manual := string(must(os.ReadFile("../../../docs/monitoring.md")))
	for series := range idle {
		name := regexp.MustCompile(`(_bucket|_sum|_count)?({.*)?$`).ReplaceAllString(series, "")
		if !strings.Contains(manual, "`"+name+"`") {
			t.Errorf("the manual lacks %s", name)
		}
	}

	consumer := r.consumer("tailed", "s")
	r.publish("tailed", 0, 10)
	brokertest.Expect(t, consumer, 0, 10)
	for i := range 5 {
		r.publish(fmt.Sprint("unread-", i), 0, 2)
	}
	brokertest.Expect(t, r.consumer("unread-0", "s"), 0, 2)
	r.refuses("GET", topics+"none/stats", "", 404, "")
	busy := r.metrics()
	equal(t, "the number of series", len(busy), len(idle)+2*2) // two for each subscription
	for series, want := range map[string]float64{
		"weir_ready": 1, "weir_topics": 6, "weir_consumers": 2, "weir_backlog_messages": 12,
		"weir_published_messages_total": 20, "weir_delivered_messages_total": 12,
		`weir_cache_hits_total{cache="tail"}`: 10, `weir_cache_misses_total{cache="tail"}`: 2,
		"weir_publish_duration_seconds_count": 20, `weir_connections{protocol="pulsar"}`: 1,
		`weir_connections{protocol="nats"}`: 0,
		"weir_raft_is_leader":               1, `weir_http_requests_total{code="4xx"}`: 1,
	} {
		equal(t, series, busy[series], want)
	}
}
