package cluster

import (
	"context"
	"fmt"
	"net/http"
)

// Compact starts a run of compaction on a topic, given by its short name.
func (a Admin) Compact(ctx context.Context, topic string) error {
	return a.Do(ctx, http.MethodPut, topicPath(topic)+"/compaction", nil, nil)
}

// Compacted returns nil if the topic's latest run has succeeded.
func (a Admin) Compacted(ctx context.Context, topic string) error {
	var run struct{ Status, LastError string }
	err := a.get(ctx, topicPath(topic)+"/compaction", &run)
	if err == nil && run.Status != "SUCCESS" {
		return fmt.Errorf("the compaction of %s is at %s %s", topic, run.Status, run.LastError)
	}
	return err
}
