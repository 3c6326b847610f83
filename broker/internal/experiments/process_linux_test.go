package experiments

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/brokertest"
)

var (
	weirPath   = flag.String("weir", "", "the weir binary to measure; by default it is built")
	profileDir = flag.String("profiles", "", "save CPU and heap profiles of the nodes in this directory")
)

// weirBinary returns the path of the binary to measure.
func weirBinary(t *testing.T) string {
	if *weirPath != "" {
		return *weirPath
	}
	path := filepath.Join(t.TempDir(), "weir")
	output, err := exec.Command("go", "build", "-o", path, "github.com/weir/weir/cmd/weir").CombinedOutput()
	if err != nil {
		t.Fatalf("build weir: %v\n%s", err, output)
	}
	return path
}

// process is a `weir serve` on loopback, which ends with the test.
type process struct {
	t                        *testing.T
	name, logPath            string
	pulsar, nats, http, peer string
	command                  []string
	running                  *exec.Cmd
}

// startProcesses returns a cluster whose nodes are ready.
func startProcesses(t *testing.T, weir string, size int, flags ...string) []*process {
	dir, nodes, peers := t.TempDir(), make([]*process, size), make([]string, size)
	for i := range nodes {
		name := fmt.Sprint("n", i+1)
		nodes[i] = &process{
			t: t, name: name, logPath: filepath.Join(dir, name+".log"), pulsar: brokertest.FreeAddr(t),
			nats: brokertest.FreeAddr(t), http: brokertest.FreeAddr(t), peer: brokertest.FreeAddr(t),
		}
		peers[i] = name + "=" + nodes[i].peer
	}
	for _, p := range nodes {
		p.command = append([]string{
			weir, "serve", "--data-dir", filepath.Join(dir, p.name), "--node-id", p.name,
			"--peers", strings.Join(peers, ","),
			"--pulsar-addr", p.pulsar, "--nats-addr", p.nats, "--http-addr", p.http,
		}, flags...)
		p.start()
		t.Cleanup(func() {
			p.kill()
			if t.Failed() {
				log, _ := os.ReadFile(p.logPath)
				t.Logf("the log of %s ends:\n%s", p.name, log[max(0, len(log)-3000):])
			}
		})
	}
	for _, p := range nodes {
		p.waitUntilReady()
	}
	return nodes
}

func (p *process) start() {
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
	must(p.t, err)
	defer log.Close()
	p.running = exec.Command(p.command[0], p.command[1:]...)
	p.running.Stderr, p.running.SysProcAttr = log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(p.t, p.running.Start())
}

func (p *process) kill() {
	_ = p.running.Process.Kill() // it may have ended already
	_ = p.running.Wait()
}

func (p *process) waitUntilReady() {
	brokertest.Eventually(p.t, p.name+" is ready", func() bool {
		_, err := p.request(http.MethodGet, "/readyz", "")
		return err == nil
	})
}

// restart returns the time from a kill -9 until the node is ready again.
func (p *process) restart() time.Duration {
	killed := time.Now()
	p.kill()
	p.start()
	p.waitUntilReady()
	return time.Since(killed)
}

func (p *process) request(method, path, body string) ([]byte, error) {
	request, err := http.NewRequest(method, "http://"+p.http+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %s: %s", method, path, response.Status, answer)
	}
	return answer, err
}

func (p *process) mustRequest(method, path, body string) []byte {
	p.t.Helper()
	answer, err := p.request(method, path, body)
	must(p.t, err)
	return answer
}

// numberAfter returns the number that follows a word at the start of a line.
func (p *process) numberAfter(text []byte, word string) float64 {
	for line := range bytes.Lines(text) {
		if fields := strings.Fields(string(line)); len(fields) > 1 && fields[0] == word {
			value, err := strconv.ParseFloat(fields[1], 64)
			must(p.t, err)
			return value
		}
	}
	p.t.Fatalf("node %s doesn't report %s", p.name, word)
	return 0
}

func (p *process) metric(name string) float64 {
	return p.numberAfter(p.mustRequest(http.MethodGet, "/metrics", ""), name)
}

// memory is in bytes. Live is the heap after a collection, with the stacks.
type memory struct{ live, resident, peak float64 }

func (p *process) memory() memory {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.running.Process.Pid))
	must(p.t, err)
	p.mustRequest(http.MethodGet, "/debug/pprof/heap?gc=1", "") // pools take two collections to empty
	p.saveProfile("heap", p.mustRequest(http.MethodGet, "/debug/pprof/heap?gc=1", ""))
	metrics := p.mustRequest(http.MethodGet, "/metrics", "")
	heap := p.numberAfter(metrics, "go_memstats_heap_alloc_bytes")
	return memory{
		live:     heap + p.numberAfter(metrics, "go_memstats_stack_inuse_bytes"),
		resident: p.numberAfter(status, "VmRSS:") * kiB,
		peak:     p.numberAfter(status, "VmHWM:") * kiB,
	}
}

// cpu sums the scheduler's CPU times of the threads. They are exact, while the process's total is in ticks of 10 ms.
func (p *process) cpu() (total time.Duration) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.running.Process.Pid))
	must(p.t, err)
	for _, path := range threads {
		text, err := os.ReadFile(path)
		must(p.t, err)
		var nanos int64
		_, err = fmt.Sscan(string(text), &nanos)
		must(p.t, err)
		total += time.Duration(nanos)
	}
	return total
}

// idleCPU returns the milliseconds of CPU that each node uses in a second, in ascending order.
func idleCPU(window time.Duration, nodes ...*process) []float64 {
	defer nodes[0].profile("idle", window)()
	used, started := make([]float64, len(nodes)), time.Now()
	for i, p := range nodes {
		used[i] = millis(p.cpu())
	}
	time.Sleep(window)
	for i, p := range nodes {
		used[i] = (millis(p.cpu()) - used[i]) / time.Since(started).Seconds()
	}
	slices.Sort(used)
	return used
}

// profile starts a CPU profile, if -profiles is set.
func (p *process) profile(phase string, length time.Duration) (wait func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		if *profileDir == "" {
			return
		}
		path := fmt.Sprint("/debug/pprof/profile?seconds=", max(1, int(length.Seconds())))
		if profile, err := p.request(http.MethodGet, path, ""); err == nil {
			p.saveProfile(phase, profile)
		}
	}()
	return func() { <-done }
}

func (p *process) saveProfile(phase string, profile []byte) {
	if *profileDir == "" {
		return
	}
	name := strings.ReplaceAll(p.t.Name(), "/", "-") + "-" + phase + ".pprof"
	if err := os.WriteFile(filepath.Join(*profileDir, name), profile, 0o644); err != nil {
		p.t.Error(err)
	}
}
