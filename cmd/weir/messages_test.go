package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/bench"
)

func numberedLines(from, to int) string {
	var b strings.Builder
	for n := from; n < to; n++ {
		fmt.Fprintf(&b, "line %06d of a text that is long enough to fill a pipe\n", n)
	}
	return b.String()
}

func TestProduceAndConsume(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes seconds")
	}
	node := startNode(t, "--max-message-size", "1MiB")
	urls := map[string]string{"pulsar": node.PulsarURL(), "nats": node.NATSURL(), "http": node.HTTPURL()}
	for protocol, url := range urls {
		t.Run(protocol+"/a file saved on Windows", func(t *testing.T) {
			topic, file := protocol+"-windows", filepath.Join(t.TempDir(), "saved.txt")
			must(t, os.WriteFile(file, []byte("\ufeffone\r\n\r\ntwo"), 0o600))
			weir(t, url, "produce", topic, "--file", file).prints("")
			weir(t, url, "produce", topic, "--batch-size", "0", "--", "a,b", "-c").succeeds()
			for range 2 { // without a subscription, reading uses nothing up
				weir(t, url, "consume", topic, "-n", "5").prints("one\n\ntwo\na,b\n-c\n")
			}
			weir(t, url, "consume", topic, "--start", "latest", "--idle", "50ms").prints("")
		})
		t.Run(protocol+"/a subscription goes on where it left off", func(t *testing.T) {
			topic := protocol + "-resume"
			weir(t, url, "produce", topic).input(numberedLines(0, 100)).succeeds()
			for from := 0; from < 100; from += 25 {
				weir(t, url, "consume", topic, "-s", "sub", "-t", "shared", "-n", "25").
					prints(numberedLines(from, from+25))
			}
			weir(t, url, "consume", topic, "-s", "sub", "--idle", "50ms").prints("")
		})
		t.Run(protocol+"/from a time", func(t *testing.T) {
			topic := protocol + "-time"
			weir(t, url, "produce", topic, "before").succeeds()
			between := time.Now().Add(time.Millisecond).Truncate(time.Millisecond)
			time.Sleep(time.Until(between))
			weir(t, url, "produce", topic, "after").succeeds()
			weir(t, url, "consume", topic, "--start", between.Format(time.RFC3339Nano), "-n", "1").prints("after\n")
		})
	}
	url := node.PulsarURL()

	t.Run("long lines keep their place", func(t *testing.T) {
		var text string
		for _, size := range []int{1, 1<<20 - 1, 2, 3 << 20, 100 << 10, 3} {
			text += strings.Repeat("x", size) + "\n"
		}
		weir(t, url, "produce", "long").input(text).succeeds()
		weir(t, url, "consume", "long", "-n", "6").prints(text)
		weir(t, url, "consume", "long", "-n", "4", "-s", "sub").succeeds()
		weir(t, url, "consume", "long", "-n", "2", "-s", "sub").prints(strings.Repeat("x", 100<<10) + "\nxxx\n")
	})
	t.Run("a line past every limit is named", func(t *testing.T) {
		skipIfShort(t, "it sends a line of 64 MiB")
		text := "a\nb\n" + strings.Repeat("x", maxLineBytes+1)
		weir(t, url, "produce", "too-long").input(text).
			fails(exitFailure, "line 3", "64 MiB", "2 messages acknowledged")
	})
	t.Run("JSON", func(t *testing.T) {
		weir(t, url, "produce", "json", "-k", "key", "-p", "a=1;2", "-p", "b=x=y").input("<text>\n\xff\n\n").succeeds()
		var got []string
		for line := range strings.Lines(weir(t, url, "consume", "json", "--json", "-n", "3").succeeds()) {
			var r map[string]any
			must(t, json.Unmarshal([]byte(line), &r))
			got = append(got, fmt.Sprintf("%v %v %v %v %v",
				r["sequence"], r["key"], r["properties"], r["payload"], r["payloadBase64"]))
		}
		want := "0 key map[a:1;2 b:x=y] <text> <nil>|1 key map[a:1;2 b:x=y] <nil> /w==|2 key map[a:1;2 b:x=y]  <nil>"
		if strings.Join(got, "|") != want {
			t.Fatalf("got %q", got)
		}
	})
	t.Run("JSON names a partition in full", func(t *testing.T) {
		weir(t, url, "topic", "create", "parted", "--partitions", "1").succeeds()
		weir(t, url, "produce", "parted", "x").succeeds()
		weir(t, url, "consume", "parted", "--json", "-n", "1").
			shows(`"topic":"persistent://public/default/parted-partition-0"`)
	})
	t.Run("bad input", func(t *testing.T) {
		weir(t, url, "produce", "logs", "--file", "missing.txt").fails(exitFailure, "missing.txt")
		weir(t, url, "produce", "logs", "--file", t.TempDir()).fails(exitFailure, "directory")
		weir(t, url, "produce", "not/a-name", "x").fails(exitFailure, "not/a-name")
		weir(t, node.NATSURL(), "produce", "headers", "x").succeeds()
		weir(t, node.NATSURL(), "produce", "headers", "x", "-p", "two words=1").
			fails(exitFailure, "--property", "header")
		weir(t, url, "consume", "logs", "--start", "yesterday").fails(exitUsage, "--start", "15m")
	})

	const count = 30_000
	weir(t, url, "produce", "pipe").input(numberedLines(0, count)).succeeds()
	t.Run("nothing written, nothing acknowledged", func(t *testing.T) {
		run := weir(t, url, "consume", "pipe", "-s", "closed")
		output := run.pipe()
		_ = output.Close()
		run.succeeds()
		weir(t, url, "consume", "pipe", "-s", "closed", "-n", "1").prints(numberedLines(0, 1))
	})
	t.Run("one message from deep in a batch", func(t *testing.T) {
		const deep = 600
		weir(t, url, "produce", "deep", "--linger", "1s").input(numberedLines(0, deep+10)).succeeds()
		weir(t, url, "produce", "deep", "--batch-size", "0").input(numberedLines(deep+10, deep+100)).succeeds()
		weir(t, url, "consume", "deep", "-s", "s", "-n", fmt.Sprint(deep)).succeeds()
		weir(t, url, "consume", "deep", "-s", "s", "-n", "1").prints(numberedLines(deep, deep+1))
	})
	t.Run("Ctrl-C acknowledges exactly what was written", func(t *testing.T) {
		run := weir(t, url, "consume", "pipe", "-s", "interrupted")
		output := bufio.NewReader(run.pipe())
		if _, err := output.Peek(1); err != nil {
			t.Fatal(err)
		}
		_ = run.Process.Signal(syscall.SIGINT)
		text, _ := io.ReadAll(output)
		run.succeeds()
		printed := strings.Count(string(text), "\n")
		weir(t, url, "produce", "pipe").input(numberedLines(count, count+1)).succeeds()
		weir(t, url, "consume", "pipe", "-s", "interrupted", "-n", "1").prints(numberedLines(printed, printed+1))
	})
}

func TestConsumeSkipsNothingWhenItsTopicMoves(t *testing.T) {
	skipIfShort(t, "it takes seconds")
	const count = 40_000 // That is more than the command, its client and the pipe hold.
	run, want := commandsAt(t, startNode(t).PulsarURL()), numberedLines(0, count)
	run("topic create parted --partitions 2").succeeds()
	for topic, parts := range map[string][]string{
		"plain": {"plain"}, "parted": {"parted-partition-0", "parted-partition-1"},
	} {
		run("produce --batch-size 1KiB " + topic).input(want).succeeds()
		consume := run(fmt.Sprintf("consume %s --count %d --idle 20s", topic, count))
		var got []string
		for lines := bufio.NewScanner(consume.pipe()); lines.Scan(); {
			if got = append(got, lines.Text()+"\n"); len(got) != 1 && len(got) != count/4 {
				continue
			}
			for _, part := range parts {
				run("topic unload " + part).succeeds()
				waitUntil(t, "the reader to be back", func() bool {
					return strings.Contains(run("topic stats "+part).succeeds(), "reader-")
				})
			}
		}
		consume.succeeds()
		if len(parts) > 1 {
			slices.Sort(got)
		}
		if strings.Join(got, "") != want {
			t.Errorf("%s: got %d lines, want each of %d once", topic, len(got), count)
		}
	}
}

// pipe starts the command and returns its standard output.
func (run *invocation) pipe() io.ReadCloser {
	run.t.Helper()
	run.Stdout = nil
	output, err := run.StdoutPipe()
	must(run.t, err)
	must(run.t, run.Start())
	return output
}

func TestADeadAddressIsPassedOverUnderRelay(t *testing.T) {
	node := startNode(t, "--relay")
	url := newNode(t).PulsarURL() + "," + node.PulsarAddr
	weir(t, url, "topic", "create", "parted", "--partitions", "8").succeeds()
	weir(t, url, "produce", "parted", "x").succeeds()
	weir(t, url, "consume", "parted", "-n", "1").prints("x\n")
}

func TestProduceFailsWithoutAnAcknowledgement(t *testing.T) {
	skipIfShort(t, "it waits for a timeout of 3 s")
	node := startNode(t)
	run := weir(t, node.PulsarURL(), "produce", "logs", "--timeout", "3s")
	input, err := run.StdinPipe()
	must(t, err)
	must(t, run.Start())
	fmt.Fprintln(input, "first")
	weir(t, node.PulsarURL(), "consume", "logs", "-n", "1").prints("first\n")
	node.Kill()
	fmt.Fprintln(input, "second") // and the input stays open
	run.fails(exitFailure, "no acknowledgement within 3s")
}

func TestBench(t *testing.T) {
	node := startNode(t)
	modes := map[string]string{"throughput": "publish consume ", "sync": "sync ", "latency": "end-to-end "}
	for _, url := range []string{node.PulsarURL(), node.NATSURL()} {
		for mode, phases := range modes {
			const count = 101
			run := weir(t, url, "bench", mode, "-n", strconv.Itoa(count), "--topics", "2", "--json")
			var results []bench.Result
			must(t, json.Unmarshal([]byte(run.succeeds()), &results))
			got := ""
			for _, r := range results {
				if r.Messages == count && r.Rate > 0 && (r.P50 > 0 && r.Max >= r.P50 || r.Phase == "consume") {
					got += r.Phase + " "
				}
			}
			if got != phases || run.stderr.Len() > 0 {
				t.Errorf("%s at %s: %+v\n%s", mode, url, results, &run.stderr)
			}
		}
	}
}
