package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
)

func holdNotice(topic topicArg) string {
	return fmt.Sprintf("The topic has lost part of its state log, so it is held: it removes no messages. "+
		"Check its subscriptions, then run `weir topic release-hold %s`.", topic)
}

func (f adminFlags) heldTopics(ctx context.Context) (names []string, err error) {
	err = f.call(ctx, http.MethodGet, "/weir/v1/holds", nil, &names)
	return names, err
}

type topicReleaseHoldCommand struct {
	Topic topicArg `arg:"" optional:"" help:"The topic, such as orders or tenant/namespace/orders."`
	All   bool     `env:"-" help:"Release every topic that is held, as after weir recover."`
	destructiveFlags
}

func (c *topicReleaseHoldCommand) Run(ctx context.Context) error {
	topics, err := c.choose(ctx)
	if err != nil {
		return err
	}
	// If one topic can't be released, the others are still tried.
	released, failures := []string{}, []error{}
	for _, topic := range topics {
		var names []string
		err := c.call(ctx, http.MethodPost, topic.weirPath()+"/release-hold", nil, &names)
		if ctx.Err() != nil {
			return err
		} else if err != nil {
			failures = append(failures, fmt.Errorf("release topic %s: %w", topic, err))
		}
		released = append(released, names...)
	}
	if len(released) == 0 && len(failures) > 0 {
		return errors.Join(failures...)
	}
	err = c.print(released, func(t *table) {
		if len(released) == 0 {
			notef("Nothing is held.")
			return
		}
		t.row("RELEASED")
		for _, name := range released {
			t.row(name)
		}
	})
	return errors.Join(append(failures, err)...)
}

// choose returns the topics to release.
func (c *topicReleaseHoldCommand) choose(ctx context.Context) ([]topicArg, error) {
	if named := c.Topic != (topicArg{}); named == c.All {
		return nil, errors.New("name one topic, or pass --all")
	} else if named {
		return []topicArg{c.Topic}, nil
	}
	names, err := c.heldTopics(ctx)
	if err != nil || len(names) == 0 {
		return nil, err
	}
	topics := make([]topicArg, len(names))
	for i, name := range names {
		if err := topics[i].UnmarshalText([]byte(name)); err != nil {
			return nil, err
		}
	}
	return topics, c.confirm(ctx, fmt.Sprintf("Let %s remove the messages that no subscription needs",
		counted(int64(len(topics)), "held topic")))
}
