package admin

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const (
	// maxBacklogSeries bounds the subscriptions that a node's metrics name. It takes those furthest behind.
	maxBacklogSeries = 5000
	// backlogAgeTimeout bounds the reads of one scrape for the oldest messages of loaded topics.
	backlogAgeTimeout = 2 * time.Second
)

var (
	backlogLabels   = []string{"namespace", "topic", "subscription"}
	backlogMessages = prometheus.NewDesc("weir_subscription_backlog_messages",
		"Unacknowledged messages of a durable subscription.", backlogLabels, nil)
	backlogAge = prometheus.NewDesc("weir_subscription_backlog_age_seconds",
		"The age of a durable subscription's oldest unacknowledged message, or 0 if it has none.", backlogLabels, nil)
)

// collectBacklogs leaves out a figure that isn't known.
func collectBacklogs(srv *Server, out sink) {
	ctx, cancel := context.WithTimeout(context.Background(), backlogAgeTimeout)
	defer cancel()
	clock := srv.Topics.Env().Clock
	for _, b := range srv.Topics.LargestBacklogs(ctx, maxBacklogSeries) {
		send := func(desc *prometheus.Desc, value float64) {
			labels := []string{b.Topic.Namespace(), string(b.Topic), b.Subscription}
			// A name that isn't valid UTF-8 can't be a label, and must not fail the scrape.
			if metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value, labels...); err == nil {
				out <- metric
			}
		}
		send(backlogMessages, float64(b.Messages))
		switch {
		case b.Messages == 0:
			send(backlogAge, 0)
		case !b.Oldest.IsZero():
			stored := clock.UptimeAt(b.Oldest)
			send(backlogAge, (clock.Uptime() - stored).Seconds())
		}
	}
}
