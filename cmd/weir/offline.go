package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/broker"
)

// namesShown bounds the names or ranges in one cell of a table. JSON has them all.
const namesShown = 5

// directoryFlags is embedded in every command that works on a stopped node.
type directoryFlags struct {
	DataDir     string `default:"./weir-data" help:"The node's data directory."`
	JournalDir  string `placeholder:"DIR" help:"Its journal directory. Default: inside the data directory."`
	MetadataDir string `placeholder:"DIR" help:"Its metadata directory. Default: inside the data directory."`
}

func (f directoryFlags) config() broker.Config {
	return broker.Config{DataDir: f.DataDir, JournalDir: f.JournalDir, MetadataDir: f.MetadataDir}
}

type inspectCommand struct {
	directoryFlags
	outputFlags
}

func (c *inspectCommand) Run(ctx context.Context) error {
	in, err := runCancelable(ctx, func() (*broker.Inspection, error) { return broker.Inspect(c.config()) })
	if err != nil {
		return err
	}
	err = c.print(in, func(t *table) {
		t.row("Node", in.Node)
		t.row("Store", in.Store)
		t.row("Cluster", in.Cluster)
		t.row("Members", strings.Join(in.Members, ", "))
		t.row("Metadata", fmt.Sprintf("term %d, index %d, %d topics", in.Term, in.Index, in.Topics))
		t.row("Intact", fmt.Sprintf("%d entries in %d ledgers, %s", in.Entries, in.Ledgers, byteSize(in.Bytes)))
		if len(in.Damage) == 0 {
			t.row("Damage", "none")
		}
		for _, d := range in.Damage {
			t.row("Damage", d.Cause)
			if d.AnyTopic {
				t.row("  touches", "any topic")
			} else {
				t.row("  touches", firstFew(d.Topics))
			}
		}
	})
	if err == nil && len(in.Damage) > 0 {
		err = errors.New("the node is damaged. " + in.Advice)
	}
	return err
}

func firstFew(names []string) string {
	if len(names) > namesShown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:namesShown], ", "), len(names)-namesShown)
	}
	return strings.Join(names, ", ")
}

type recoverCommand struct {
	directoryFlags
	First bool `xor:"part" env:"-" help:"Other nodes survive too, and this one knows most. Give up nothing yet."`
	Join  bool `xor:"part" env:"-" help:"Bring this node's messages to the node that was recovered with --first."`
	forceFlag
	outputFlags
}

func (c *recoverCommand) Run(ctx context.Context) error {
	part, action, next := broker.OnlySurvivor,
		"Make node %s the only member of its cluster (now %s), and give up for ever all that it doesn't hold",
		"Start this node as usual, and new nodes on empty directories. Never start the former members again."
	if c.First {
		part, action, next = broker.FirstSurvivor,
			"Make node %s the only member of its cluster (now %s), and give up for ever the metadata that it lacks",
			"Run weir recover --join on the other survivors, and start them all. They check every ledger, "+
				"and weir cluster status then names the topics that lack data."
	} else if c.Join {
		part, action, next = broker.OtherSurvivor,
			"Erase the metadata of node %s, so that it leaves its cluster (now %s) and can join only the recovered one",
			"Start this node as usual."
	}
	losses, err := broker.Recover(ctx, c.config(), part, func(in *broker.Inspection) error {
		for _, d := range in.Damage {
			notef("This node is damaged: %s", printable(d.Cause))
		}
		return c.confirm(ctx, fmt.Sprintf(action, in.Node, strings.Join(in.Members, ", ")))
	})
	if err == nil && part == broker.OnlySurvivor {
		err = c.print(losses, func(t *table) { showLosses(t, losses) })
		notef("Whatever never reached this node is lost too: later messages and acks, and new topics, " +
			"subscriptions and settings.")
	}
	held := part == broker.FirstSurvivor || slices.ContainsFunc(losses, func(l broker.TopicLoss) bool { return l.Held })
	if err == nil && held {
		notef("A subscription or a seek may be lost, so no topic that has data is trimmed for now. Check the " +
			"subscriptions of each, and then run weir topic release-hold TOPIC, or weir topic release-hold --all.")
	}
	if err == nil {
		notef("%s", next)
	}
	return err
}

func showLosses(t *table, losses []broker.TopicLoss) {
	t.row("TOPIC", "LOST", "MAY BE LOST", "SUBSCRIPTIONS", "SEQUENCES LOST", "TRIMMING")
	for _, l := range losses {
		unknown, subscriptions := "any", "may be behind"
		if !l.UnknownFrom.IsZero() {
			unknown = "any from " + l.UnknownFrom.Format(time.RFC3339)
		}
		if l.Subscriptions {
			subscriptions = "behind or gone"
		}
		ranges := make([]string, len(l.Sequences))
		for i, r := range l.Sequences {
			ranges[i] = fmt.Sprintf("[%d, %d)", r[0], r[1])
		}
		trimming := "goes on"
		if l.Held {
			trimming = "held"
		}
		t.row(l.Topic, l.Messages, unknown, subscriptions, firstFew(ranges), trimming)
	}
}
