package upgrade

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// TestMain acts as a node if it is started as one. That node is ready at once, and answers every GET alike.
func TestMain(m *testing.M) {
	if i := slices.Index(os.Args, "--http-addr"); i >= 0 {
		answer := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"partitions":2}`) }
		log.Fatal(http.ListenAndServe(os.Args[i+1], http.HandlerFunc(answer)))
	}
	os.Exit(m.Run())
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// The real binaries pass these checks in an upgrade run. Shell scripts in their place show that each can fail.
func TestEachCheckFailsOnABinaryThatBreaksItsPromise(t *testing.T) {
	self, err := os.Executable()
	must(t, err)
	processes := &cluster.Processes{Dir: t.TempDir(), Binary: self, Single: true}
	defer func() { must(t, processes.Remove()) }()
	must(t, processes.Up(t.Context()))
	admins, err := cluster.Admins(t.Context(), processes.Nodes())
	must(t, err)

	type check func(*Scenario, context.Context, int) error
	inspect, version := check((*Scenario).inspectWithOld), check((*Scenario).expectVersion)
	refused := func(s *Scenario, ctx context.Context, node int) error { return s.expectUpgradeRefused(ctx, node, 1) }
	neverRefused := func(s *Scenario, ctx context.Context, node int) error {
		s.Timeout = 200 * time.Millisecond
		return refused(s, ctx, node)
	}
	kept := func(answer map[string]any) check {
		return func(s *Scenario, ctx context.Context, node int) error {
			return s.expectSetting(ctx, node, setting{"/partitions", answer})
		}
	}
	oldStarts := func(s *Scenario, ctx context.Context, node int) error {
		processes.Server(node).Kill()
		return s.expectOldRefuses(ctx, node)
	}
	for _, c := range []struct {
		check        check
		script, want string // want is empty if the check must hold
	}{
		{inspect, `echo '{"entries":5}'`, ""},
		{inspect, `echo '{"entries":0}'`, "0 entries"},
		{inspect, `echo '{"entries":5,"damage":[{"cause":"a bad record"}]}'`, "a bad record"},
		{inspect, `echo 'weir: unknown file' >&2; exit 1`, "unknown file"},
		{version, `echo '{"version":1}'`, ""},
		{version, `echo '{"version":2}'`, "at version 2"},
		{refused, `echo 'weir: node n2 is old' >&2; exit 1`, ""},
		{refused, `echo '{"from":1,"to":2}'`, "accepted the upgrade"},
		{neverRefused, `echo 'weir: no leader' >&2; exit 1`, "doesn't name n2"},
		{kept(map[string]any{"partitions": 2.0}), ``, ""},
		{kept(map[string]any{"partitions": 2.0, "newField": true}), ``, ""},
		{kept(map[string]any{"partitions": 3.0}), ``, "in place of"},
		{kept(map[string]any{"billing": "consume"}), ``, "in place of"},
		{oldStarts, `echo 'weir: the store is in format 2'; exit 1`, ""},
		{oldStarts, `echo 'weir: the port is taken'; exit 1`, "without saying"},
		{oldStarts, `exec '` + self + `' "$@"`, "runs on an upgraded node"},
	} {
		binary := filepath.Join(t.TempDir(), "weir")
		must(t, os.WriteFile(binary, []byte("#!/bin/sh\n"+c.script+"\n"), 0o755))
		s := &Scenario{
			Cluster: processes, Admins: admins, Old: binary, New: binary, Timeout: time.Minute,
			isNew: []bool{true}, started: make([]time.Time, 1), version: 1,
		}
		err := c.check(s, t.Context(), 0)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", c.script, err, c.want)
		}
	}
}
