package main

import (
	"archive/zip"
	"os"
	"strings"
	"testing"
)

func TestANewNodeIsAtTheNewestVersion(t *testing.T) {
	t.Parallel()
	node := startNode(t)
	weir(t, node.HTTPURL(), "cluster", "upgrade").prints("The cluster is at version 2 already.\n")
}

func TestTheFirstReleasesDataStaysAtVersion1UntilTheUpgrade(t *testing.T) {
	t.Parallel()
	node := newNode(t, "--node-id", "n1")
	archive, err := zip.OpenReader("../../broker/testdata/format-1/data.zip")
	must(t, err)
	defer archive.Close()
	must(t, os.CopyFS(node.DataDir, archive))
	start(t, node)
	run := commandsAt(t, node.HTTPURL())

	run("cluster status").shows("MAX VERSION", "at version 1", "weir cluster upgrade", "The cluster is healthy.")
	run("cluster status --json").shows(`"version": 1`, `"maxVersion": 2`)
	run("health --json").shows(`"ready": true`, `"version": 1`, `"maxVersion": 2`)
	health := run("health")
	health.prints("ready\n")
	if said := health.stderr.String(); !strings.Contains(said, "at version 1") || !strings.Contains(said, "2 on n1") {
		t.Errorf("health said %q", said)
	}
	run("cluster upgrade").prints("Raised the cluster version from 1 to 2.\n")
	run("health --json").shows(`"version": 2`)
	if log, err := os.ReadFile(node.LogFile); err != nil || strings.Count(string(log), "weir cluster upgrade") != 1 {
		t.Errorf("the node must say once that it could be upgraded; it logged %s (%v)", log, err)
	}
}
