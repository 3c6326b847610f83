package cluster

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/internal/localcluster"
)

var withCompose = flag.Bool("compose", false, "run the test that needs Docker")

const linesPerRound = 100

// pipeline is a `weir produce` and a `weir consume` of one topic, which both stay connected.
type pipeline struct {
	topic    string
	producer *exec.Cmd
	in       io.WriteCloser
	out      *bufio.Scanner
	lines    int
}

func (p *pipeline) send(t *testing.T) {
	for i := range linesPerRound {
		_, err := fmt.Fprintln(p.in, p.lines+i)
		must(t, err)
	}
}

func (p *pipeline) expect(t *testing.T) {
	for end := p.lines + linesPerRound; p.lines < end; p.lines++ {
		if !p.out.Scan() || p.out.Text() != fmt.Sprint(p.lines) {
			t.Fatalf("%s: got %q in place of line %d", p.topic, p.out.Text(), p.lines)
		}
	}
}

// Each node is killed in turn, so every client loses both its topic's owner and the node that it dialled.
func TestClientsOnTheHostAndInContainersOutliveFailovers(t *testing.T) {
	if !*withCompose {
		t.Skip("it needs Docker: pass -compose")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	c := &Compose{Dir: t.TempDir(), Replication: "3/3/2"}
	defer func() { must(t, c.Remove()) }()
	must(t, c.Up(ctx))
	binary, err := localcluster.BuildWeir(ctx, c.Dir)
	must(t, err)
	admins, err := Admins(ctx, c.Nodes())
	must(t, err)
	must(t, admins[0].Do(ctx, http.MethodPost, namespacePath+"/deduplication", true, nil))

	var pipelines []*pipeline
	for protocol, inside := range map[endpoint.Protocol]string{
		endpoint.Pulsar: "pulsar://n1:6650,n2:6650,n3:6650", endpoint.NATS: "nats://n1:4222,n2:4222,n3:4222",
	} {
		outside, err := Endpoint(c.Nodes(), protocol)
		must(t, err)
		for place, url := range map[string]string{"host": outside.String(), "container": inside} {
			p := &pipeline{topic: place + "-" + strings.Split(url, ":")[0]}
			weir := func(args ...string) *exec.Cmd {
				command := []string{binary}
				if place == "container" {
					name := c.project + "-" + p.topic + "-" + args[0]
					command = []string{
						"docker", "run", "-i", "--name", name, "--no-healthcheck", "--network", c.network(), c.image(),
					}
				}
				cmd := exec.CommandContext(ctx, command[0], slices.Concat(command[1:], args, []string{"--url", url})...)
				cmd.Stderr = os.Stderr
				return cmd
			}
			must(t, exec.CommandContext(ctx, binary, "produce", p.topic, "0", "--url", outside.String()).Run())
			p.producer = weir("produce", p.topic, "--timeout", "2m")
			p.in, err = p.producer.StdinPipe()
			must(t, err)
			consumer := weir("consume", p.topic)
			out, err := consumer.StdoutPipe()
			must(t, err)
			if place == "container" {
				name := c.project + "-" + p.topic
				defer func() {
					must(t, c.docker(context.Background(), "rm", "--force", name+"-produce", name+"-consume"))
				}()
			}
			for _, cmd := range []*exec.Cmd{p.producer, consumer} {
				must(t, cmd.Start())
				defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
			}
			p.out, p.lines = bufio.NewScanner(out), 1
			if !p.out.Scan() {
				t.Fatalf("%s: the consumer got nothing", p.topic)
			}
			pipelines = append(pipelines, p)
		}
	}
	round := func() {
		for _, p := range pipelines {
			p.send(t)
		}
		for _, p := range pipelines {
			p.expect(t)
		}
	}
	round()
	for node := range Size {
		must(t, c.Kill(ctx, node))
		round()
		must(t, c.Start(ctx, node))
		eventually(t, Name(node)+" is ready", func() bool { return admins[node].Ready(ctx) == nil })
	}
	for _, p := range pipelines {
		must(t, p.in.Close())
		must(t, p.producer.Wait())
	}
	eventually(t, "Docker calls n1 healthy", func() bool {
		return c.expect(ctx, 0, "{{.State.Health.Status}}", "healthy") == nil
	})
}
