package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestHoldIsShownAndReleased(t *testing.T) {
	skipIfShort(t, "it waits for damage to be found")
	t.Parallel()
	s := startCluster(t, 1)
	node := s.Cluster[0]
	run := commandsAt(t, node.HTTPURL())
	run("topic create parts --partitions 2").succeeds()
	run("topic create a").succeeds()
	run("topic create b").succeeds()
	for _, topic := range []string{"parts", "a", "b"} {
		run("subscription create " + topic + " to-be-lost").succeeds()
	}
	s.check(node.Stop(s.ctx))
	paths, _ := filepath.Glob(filepath.Join(node.DataDir, "*", "*"))
	for _, path := range paths {
		if data, _ := os.ReadFile(path); strings.Contains(string(data), "to-be-lost") {
			s.check(os.WriteFile(path, []byte(strings.ReplaceAll(string(data), "to-be-lost", "to-be-losu")), 0o600))
		}
	}
	s.check(s.Start(s.ctx))

	const advice = "weir topic release-hold persistent://public/default/a"
	for _, topic := range []string{"a", "b", "parts-partition-1"} {
		accepted := run("topic accept-loss --force " + topic)
		accepted.succeeds()
		if !strings.Contains(accepted.stderr.String(), "release-hold persistent://public/default/"+topic) {
			t.Errorf("accept-loss notes %q", accepted.stderr.String())
		}
	}
	run("topic accept-loss --force parts-partition-0").succeeds()
	run("topic stats a").shows(advice)
	run("cluster status").shows(advice)

	run("topic release-hold").fails(1, "one topic", "--all")
	run("topic release-hold a --all").fails(1, "one topic", "--all")
	run("topic release-hold --all").fails(1, "4 held topics", "--force")
	run("topic release-hold missing").fails(1, "missing")
	run("topic release-hold a").prints("RELEASED\npersistent://public/default/a\n")
	run("topic release-hold a --json").prints("[]\n")
	run("topic release-hold parts").prints("RELEASED\n" +
		"persistent://public/default/parts-partition-0\npersistent://public/default/parts-partition-1\n")
	run("topic release-hold --all --force").prints("RELEASED\npersistent://public/default/b\n")
	got := run("cluster status").succeeds() + run("topic stats a").succeeds()
	if strings.Contains(got, "release-hold") {
		t.Errorf("after the release, status and stats print %q", got)
	}
}
