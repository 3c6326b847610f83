package soak

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

const (
	stepTimeout = 10 * time.Second
	retryPause  = 500 * time.Millisecond
	// spread is the number of different times within their period at which jobs take their steps.
	spread = 20

	// A busy topic gets a burst of large messages in each period. That is far less than its limit.
	largeSize  = 24 << 10
	burst      = 8
	busyPeriod = time.Second

	cappedStreams = 6
	cappedBytes   = mebibyte
	// sparseTopics of each protocol are written so rarely that they are unloaded in between.
	sparseTopics = spread
	sparsePeriod = 15 * time.Second
	sparseKept   = 8
	smallSize    = 64

	churnPeriod = time.Second
)

// A job keeps one topic busy, or makes and deletes one after another. Each method can be repeated after an error.
type job interface {
	create(context.Context) error
	// step writes a little, and reads it back.
	step(context.Context) error
	// verify checks that the topic has all that it must still hold.
	verify(context.Context) error
}

type pacedJob struct {
	job
	name   string
	period time.Duration
}

func newJobs(c *clients) (jobs []pacedJob) {
	add := func(name string, period time.Duration, build func(*account) job) {
		jobs = append(jobs, pacedJob{build(newAccount(c, name)), name, period})
	}
	// Each stream's client talks to the next node in turn, so most requests are forwarded.
	js := func() jetstream.JetStream { return c.streams[len(jobs)%cluster.Size] }
	for i := range cappedStreams {
		add(fmt.Sprint("capped-", i), busyPeriod, func(a *account) job {
			return &cappedStream{stream: stream{account: a, js: js(), size: largeSize, withIDs: i%2 == 0}}
		})
	}
	for _, retention := range []jetstream.RetentionPolicy{jetstream.WorkQueuePolicy, jetstream.InterestPolicy} {
		for _, withIDs := range []bool{false, true} {
			add(fmt.Sprint("poisoned-", len(jobs)-cappedStreams), busyPeriod, func(a *account) job {
				s := stream{account: a, js: js(), size: largeSize, withIDs: withIDs}
				return &poisonedStream{stream: s, retention: retention}
			})
		}
	}
	add("retained-by-size", busyPeriod, func(a *account) job {
		return &retainedTopic{account: a, retention: cluster.Retention(-1, 2), size: largeSize}
	})
	add("retained-by-time", busyPeriod, func(a *account) job {
		return &retainedTopic{account: a, retention: cluster.Retention(1, -1), size: largeSize / 4}
	})
	for i := range sparseTopics {
		add(fmt.Sprint("sparse-stream-", i), sparsePeriod, func(a *account) job {
			return &sparseStream{stream{account: a, js: js(), size: smallSize}}
		})
	}
	for i := range sparseTopics {
		add(fmt.Sprint("sparse-topic-", i), sparsePeriod, func(a *account) job { return &sparseTopic{a} })
	}
	for _, round := range []struct {
		name string
		run  func(*clients, context.Context, string, int) error
	}{
		{"topic", (*clients).churnTopic}, {"stream", (*clients).churnStream}, {"consumer", (*clients).churnConsumer},
	} {
		name := "churn-" + round.name
		jobs = append(jobs, pacedJob{&churn{clients: c, name: name, round: round.run}, name, churnPeriod})
	}
	return jobs
}
