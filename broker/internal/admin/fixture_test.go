package admin_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/weir/weir/broker/internal/brokertest"
	"github.com/weir/weir/broker/internal/naming"
)

const (
	defaultNamespace = "/admin/v2/namespaces/public/default"
	topics           = "/admin/v2/persistent/public/default/"
)

// fixture is a node with stock clients for it.
type fixture struct {
	*brokertest.Node
	t      *testing.T
	admin  pulsaradmin.Client
	client pulsar.Client
}

func start(t *testing.T, options ...brokertest.Option) *fixture {
	t.Parallel()
	return attach(t, brokertest.Start(t, options...))
}

func attach(t *testing.T, node *brokertest.Node) *fixture {
	admin := must(pulsaradmin.NewClient(&pulsaradmin.Config{WebServiceURL: node.HTTPURL()}))
	return &fixture{node, t, admin, brokertest.PulsarClient(t, node.PulsarURL())}
}

// must fails the test with a panic, whose trace shows the call.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (r *fixture) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprintf("%+v", got) != fmt.Sprintf("%+v", want) {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

func named(name string) utils.TopicName { return *must(utils.GetTopicName(name)) }

// httpClient shows a redirect rather than follow it, and survives a node's restart.
var httpClient = &http.Client{
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	Transport:     &http.Transport{DisableKeepAlives: true},
}

func (r *fixture) send(method, path, body string) (int, http.Header, string) {
	response, err := httpClient.Do(
		must(http.NewRequestWithContext(brokertest.Context(r.t), method, r.HTTPURL()+path, strings.NewReader(body))))
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	return response.StatusCode, response.Header, string(must(io.ReadAll(response.Body)))
}

// call expects success, and returns the body.
func (r *fixture) call(method, path, body string) string {
	r.t.Helper()
	status, _, answer := r.send(method, path, body)
	if status/100 != 2 {
		r.t.Fatalf("%s %s: %d %s", method, path, status, answer)
	}
	return answer
}

func (r *fixture) get(path string, into any) {
	r.t.Helper()
	r.ok(json.Unmarshal([]byte(r.call("GET", path, "")), into))
}

// refuses expects the status, and a reason that holds the cause.
func (r *fixture) refuses(method, path, body string, want int, cause string) {
	r.t.Helper()
	status, _, answer := r.send(method, path, body)
	var refusal struct{ Reason string }
	if json.Unmarshal([]byte(answer), &refusal) != nil || status != want || !strings.Contains(refusal.Reason, cause) {
		r.t.Errorf("%s %.200s with %.100q: got %d %.300s, want %d with %q",
			method, path, body, status, answer, want, cause)
	}
}

func (r *fixture) eventually(what string, condition func() bool) {
	r.t.Helper()
	brokertest.Eventually(r.t, what, condition)
}

func (r *fixture) producer(name string) pulsar.Producer {
	r.t.Helper()
	return brokertest.Producer(r.t, r.client, pulsar.ProducerOptions{Topic: name, DisableBatching: true})
}

// publish stores the messages numbered [from, to), each in an entry of its own.
func (r *fixture) publish(name string, from, to int) {
	r.t.Helper()
	producer := r.producer(name)
	defer producer.Close()
	brokertest.Publish(r.t, producer, from, to)
}

func (r *fixture) consumer(name, subscription string) pulsar.Consumer {
	r.t.Helper()
	return brokertest.Consumer(r.t, r.client, pulsar.ConsumerOptions{
		Topic: name, SubscriptionName: subscription, AckWithResponse: true,
	})
}

func (r *fixture) subscribe(name, subscription string) {
	r.t.Helper()
	r.ok(r.admin.Subscriptions().Create(named(name), subscription, utils.Earliest))
}

func (r *fixture) stats(name string) utils.TopicStats {
	return must(r.admin.Topics().GetStats(named(name)))
}

func (r *fixture) backlog(name, subscription string) int64 {
	r.t.Helper()
	stats, found := r.stats(name).Subscriptions[subscription]
	if !found {
		r.t.Fatalf("topic %s has no subscription %q", name, subscription)
	}
	return stats.MsgBacklog
}

type internalStats struct {
	FirstSequence, EndSequence int64
	Ledgers                    []struct {
		WriteQuorum, AckQuorum int
		UnderReplicated        bool
		Stores                 []struct {
			Node  string
			Alive bool
		}
	}
}

func (r *fixture) internalStats(name string) (stats internalStats) {
	r.t.Helper()
	r.get(topics+name+"/internalStats", &stats)
	return stats
}

func (r *fixture) ownerOf(name string) string {
	return must(r.Topics.Lookup(brokertest.Context(r.t), must(naming.ParseTopic(name)))).Node.Name
}
