package main

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/localcluster"
)

// These tests check that this build still offers everything that a release does. .ci/promises builds the release
// and runs them.

// releaseFile returns the path of the release's binary, "weir", or of its list of routes, "routes".
func releaseFile(t *testing.T, name string) string {
	dir := os.Getenv("WEIR_TEST_RELEASE")
	if dir == "" {
		t.Skip("needs a built release in WEIR_TEST_RELEASE; .ci/promises sets it")
	}
	return filepath.Join(dir, name)
}

var (
	subcommandLine = regexp.MustCompile(`(?m)^  ([a-z][a-z-]*(?: [a-z][a-z-]*)*)  `)
	flagOrVariable = regexp.MustCompile(`(?m)^ +(?:-\w, )?--[a-z][a-z-]*|\$WEIR_\w+`)
)

// commandLine lists the commands, flags and variables that a binary's help shows under a command.
func commandLine(t *testing.T, binary, command string) []string {
	run := exec.CommandContext(t.Context(), binary, append(strings.Fields(command), "--help")...)
	run.Env = []string{asWeir}
	help, err := run.Output()
	if err != nil {
		t.Fatalf("weir %s --help: %v", command, err)
	}
	found := []string{command}
	for _, match := range flagOrVariable.FindAllString(string(help), -1) {
		for name := range strings.SplitSeq(strings.TrimSpace(match), ", ") {
			found = append(found, command+" "+name)
		}
	}
	_, subcommands, _ := strings.Cut(string(help), "\nCommands:\n")
	for _, match := range subcommandLine.FindAllStringSubmatch(subcommands, -1) {
		found = append(found, commandLine(t, binary, match[1])...)
	}
	return found
}

// expectAll fails for each released item that is gone. The samples prove that the release's list was read properly.
func expectAll(t *testing.T, released, current []string, samples ...string) {
	t.Helper()
	for _, sample := range samples {
		if !slices.Contains(released, sample) {
			t.Fatalf("the release's list lacks %q, so it wasn't read properly", sample)
		}
	}
	for _, item := range released {
		if !slices.Contains(current, item) {
			t.Errorf("the release has %q, and this build doesn't", item)
		}
	}
	t.Logf("checked %d", len(released))
}

func TestReleasedCommandsFlagsAndVariablesExist(t *testing.T) {
	expectAll(t, commandLine(t, releaseFile(t, "weir"), ""), commandLine(t, os.Args[0], ""),
		"serve --data-dir", "serve $WEIR_DATA_DIR", "topic delete -f", "cluster status --json")
}

func startRelease(t *testing.T) *localcluster.Server {
	binary, node := releaseFile(t, "weir"), newNode(t)
	node.Command[0] = binary
	start(t, node)
	return node
}

func fetch(t *testing.T, node *localcluster.Server, method, path string) (status int, body string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, node.HTTPURL()+path, nil)
	must(t, err)
	response, err := http.DefaultClient.Do(request)
	must(t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	must(t, err)
	return response.StatusCode, string(data)
}

func TestReleasedRoutesAnswerAsTheyDid(t *testing.T) {
	release, current := startRelease(t), startNode(t)
	routes, err := os.ReadFile(releaseFile(t, "routes"))
	if err != nil || !strings.Contains(string(routes), "GET /readyz\n") {
		t.Fatalf("the release's routes are %q (%v)", routes, err)
	}
	known := strings.NewReplacer("{$}", "", "{domain}", "persistent", "{profile}", "heap", "{file}", "app.js",
		"{cluster}", "standalone")
	wildcard := regexp.MustCompile(`\{\w+\}`)
	for route := range strings.Lines(string(routes)) {
		method, path, _ := strings.Cut(strings.TrimSpace(route), " ")
		path = wildcard.ReplaceAllString(known.Replace(path), "1") // good as a name and as a number
		want, _ := fetch(t, release, method, path)
		if got, body := fetch(t, current, method, path); got != want || strings.Contains(body, "has no route") {
			t.Errorf("%s %s gave %d in the release, and now gives %d: %.200s", method, path, want, got, body)
		}
	}
	t.Logf("checked %d", strings.Count(string(routes), "\n"))
}

func TestReleasedMetricsExist(t *testing.T) {
	metrics := func(node *localcluster.Server) []string {
		weir(t, node.PulsarURL(), "produce", "t", "hello").succeeds()
		weir(t, node.PulsarURL(), "consume", "t", "--count", "1", "--subscription", "s").succeeds()
		_, body := fetch(t, node, http.MethodGet, "/metrics")
		return regexp.MustCompile(`(?m)^# TYPE weir_.*`).FindAllString(body, -1)
	}
	expectAll(t, metrics(startRelease(t)), metrics(startNode(t)), "# TYPE weir_cluster_topics gauge")
}
