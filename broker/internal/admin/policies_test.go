package admin_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/weir/weir/broker/internal/brokertest"
)

// Each test of enforcement restarts the node after setting its policy.

func TestPoliciesComeBackAsSet(t *testing.T) {
	r := start(t)
	r.call("PUT", topics+"t/partitions", "1")
	const rate = `{"dispatchThrottlingRateInMsg":%d,"dispatchThrottlingRateInByte":-1,` +
		`"ratePeriodInSecond":2,"relativeToPublishRate":false}`
	cases := []struct{ path, body string }{
		{"persistence", `{"bookkeeperEnsemble":%d,"bookkeeperWriteQuorum":1,"bookkeeperAckQuorum":1,` +
			`"managedLedgerMaxMarkDeleteRate":0}`},
		{"retention", `{"retentionTimeInMinutes":%d,"retentionSizeInMB":-1}`},
		{"messageTTL", `%d`},
		{"backlogQuota", `{"limitSize":%d,"limitTime":-1,"policy":"producer_exception"}`},
		{"backlogQuota?backlogQuotaType=message_age",
			`{"limitSize":-1,"limitTime":%d,"policy":"producer_request_hold"}`},
		{"publishRate", `{"publishThrottlingRateInMsg":%d,"publishThrottlingRateInByte":9}`},
		{"dispatchRate", rate},
		{"subscriptionDispatchRate", rate},
	}
	for _, c := range cases {
		equal(t, c.path+" unset", r.call("GET", defaultNamespace+"/"+c.path, ""), "")
		r.call("POST", defaultNamespace+"/"+c.path, fmt.Sprintf(c.body, 3))
		r.call("POST", topics+"t/"+c.path, fmt.Sprintf(c.body, 4))
	}
	r.Restart()
	for _, c := range cases {
		applied := topics + "t-partition-0/" + c.path + "?applied=true"
		if strings.Contains(c.path, "?") {
			applied = topics + "t-partition-0/" + c.path + "&applied=true"
		}
		equal(t, c.path+" of the namespace", r.call("GET", defaultNamespace+"/"+c.path, ""), fmt.Sprintf(c.body, 3))
		equal(t, c.path+" of the topic", r.call("GET", topics+"t/"+c.path, ""), fmt.Sprintf(c.body, 4))
		equal(t, c.path+" in force", r.call("GET", applied, ""), fmt.Sprintf(c.body, 4))
		r.call("DELETE", topics+"t/"+c.path, "")
		equal(t, c.path+" inherited", r.call("GET", applied, ""), fmt.Sprintf(c.body, 3))
		r.call("DELETE", defaultNamespace+"/"+c.path, "")
	}
	equal(t, "the defaults", r.call("GET", topics+"t/retention?applied=true", ""),
		`{"retentionTimeInMinutes":1440,"retentionSizeInMB":-1}`)
	equal(t, "what is left", r.Group.State().PoliciesOf("persistent://public/default/t"),
		r.Group.State().PoliciesOf(""))
}

// publishLedger publishes, and then seals the ledger, since only whole ledgers are trimmed.
func (r *fixture) publishLedger(name string, count, size int) {
	producer := r.producer(name)
	for range count {
		must(producer.Send(brokertest.Context(r.t), &pulsar.ProducerMessage{Payload: make([]byte, size)}))
	}
	producer.Close()
	r.ok(r.admin.Topics().Unload(named(name)))
}

func TestRetention(t *testing.T) {
	brokertest.Slow(t, "waits for trimming")
	r := start(t)
	for _, name := range []string{"default", "none", "sized"} {
		r.subscribe(name, "s")
		for range 3 {
			r.publishLedger(name, 2, 600<<10)
		}
	}
	r.ok(r.admin.Topics().SetRetention(named("none"), utils.NewRetentionPolicies(0, 0)))
	r.ok(r.admin.Topics().SetRetention(named("sized"), utils.NewRetentionPolicies(-1, 1)))
	r.Restart()
	r.ok(r.admin.Subscriptions().ClearBacklog(named("default"), "s"))
	r.ok(r.admin.Subscriptions().ClearBacklog(named("sized"), "s"))
	r.ok(r.admin.Subscriptions().SkipMessages(named("none"), "s", 3))
	r.eventually("only what is needed or retained is left", func() bool {
		return r.internalStats("none").FirstSequence == 2 && len(r.internalStats("sized").Ledgers) == 1
	})
	equal(t, "the unacknowledged", r.backlog("none", "s"), 3)
	r.ok(r.admin.Subscriptions().ClearBacklog(named("none"), "s"))
	r.eventually("nothing is left", func() bool { return r.stats("none").StorageSize == 0 })
	equal(t, "first sequences",
		[]int64{r.internalStats("default").FirstSequence, r.internalStats("sized").FirstSequence}, "[0 4]")
	r.Restart()
	r.publish("none", 6, 7)
	consumer := r.consumer("none", "late")
	equal(t, "the next id", brokertest.Expect(t, consumer, 6, 7)[0].ID().EntryID(), 6)
}

func TestTTL(t *testing.T) {
	brokertest.Slow(t, "waits for messages to expire")
	r := start(t)
	r.subscribe("short", "s")
	r.subscribe("exempt", "s")
	r.ok(r.admin.Namespaces().SetNamespaceMessageTTL("public/default", 1))
	r.ok(r.admin.Topics().SetMessageTTL(named("exempt"), 0))
	r.Restart()
	r.publish("exempt", 0, 5)
	published := time.Now()
	r.publish("short", 0, 5)
	r.eventually("the messages expire", func() bool { return r.backlog("short", "s") == 0 })
	if age := time.Since(published); age < time.Second {
		t.Fatalf("messages expired after %s", age)
	}
	equal(t, "expired", r.stats("short").Subscriptions["s"].TotalMsgExpired, 5)
	equal(t, "the backlog without a TTL", r.backlog("exempt", "s"), 5)
}

func TestBacklogQuota(t *testing.T) {
	brokertest.Slow(t, "waits for quotas, which are checked once a second")
	quotas := map[utils.BacklogQuotaType]utils.BacklogQuota{
		utils.DestinationStorage: {LimitSize: 10 << 10, LimitTime: -1},
		utils.MessageAge:         {LimitSize: -1, LimitTime: 1},
	}
	for kind, quota := range quotas {
		overQuota := func(t *testing.T, action utils.RetentionPolicy) *fixture {
			r, quota := start(t), quota
			quota.Policy = action
			r.subscribe("t", "s")
			r.publishLedger("t", 20, 1<<10)
			r.ok(r.admin.Topics().SetBacklogQuota(named("t"), quota, kind))
			r.Restart()
			if action != utils.ConsumerBacklogEviction {
				r.eventually("publishes are blocked", func() bool {
					return strings.Contains(r.call("GET", topics+"t/stats", ""), "over its quota")
				})
			}
			return r
		}
		t.Run(string(kind)+"/refuse", func(t *testing.T) {
			r := overQuota(t, utils.ProducerException)
			r.Restart() // the very first producer of a topic that has just been loaded is refused too
			if _, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: "t"}); err == nil ||
				!strings.Contains(err.Error(), "ProducerBlockedQuotaExceededException") {
				t.Fatalf("a producer got %v", err)
			}
			equal(t, "the backlog", r.backlog("t", "s"), 20)
			r.ok(r.admin.Topics().RemoveBacklogQuota(named("t"), kind))
			r.publish("t", 0, 1)
		})
		t.Run(string(kind)+"/hold", func(t *testing.T) {
			r := overQuota(t, utils.ProducerRequestHold)
			created := make(chan error)
			go func() {
				for {
					_, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: "t"})
					// a hold ends after some seconds
					if err == nil || !strings.Contains(err.Error(), "ProducerBlockedQuotaExceededError") {
						created <- err
						return
					}
				}
			}()
			select {
			case err := <-created:
				t.Fatalf("a producer was not held: %v", err)
			case <-time.After(300 * time.Millisecond):
			}
			r.ok(r.admin.Subscriptions().ClearBacklog(named("t"), "s"))
			r.ok(<-created)
		})
		t.Run(string(kind)+"/evict", func(t *testing.T) {
			r := overQuota(t, utils.ConsumerBacklogEviction)
			// a message takes a little over 1 KiB
			want := map[utils.BacklogQuotaType]int64{utils.DestinationStorage: 9}[kind]
			r.eventually("the oldest messages are evicted", func() bool { return r.backlog("t", "s") == want })
			r.publish("t", 0, 1)
		})
	}
}

func TestDeduplication(t *testing.T) {
	r := start(t)
	r.call("PUT", topics+"off", "")
	r.ok(r.admin.Namespaces().SetDeduplicationStatus("public/default", true))
	r.ok(r.admin.Topics().SetDeduplicationStatus(named("off"), false))
	for _, name := range []string{"on", "off"} {
		for range 2 {
			producer := brokertest.Producer(t, r.client,
				pulsar.ProducerOptions{Topic: name, Name: "p", DisableBatching: true})
			for id := range int64(3) {
				must(producer.Send(brokertest.Context(t),
					&pulsar.ProducerMessage{Payload: []byte("x"), SequenceID: &id}))
			}
			producer.Close()
			r.Restart()
		}
	}
	equal(t, "messages stored", []int64{r.internalStats("on").EndSequence, r.internalStats("off").EndSequence}, "[3 6]")
	equal(t, "the stats", r.stats("on").DeDuplicationStatus, "Enabled")
}

// A rate is a ceiling, so these tests hold on a machine of any speed. One period's worth, and one
// entry, may pass as a burst.
func TestRates(t *testing.T) {
	brokertest.Slow(t, "waits for rate limits")
	const perSecond, count = 20, 61
	expectThrottled := func(t *testing.T, work func()) {
		began := time.Now()
		work()
		if time.Since(began) < 1900*time.Millisecond {
			t.Fatalf("%d messages at %d a second took only %s", count, perSecond, time.Since(began))
		}
	}
	t.Run("publish", func(t *testing.T) {
		r := start(t)
		r.call("POST", defaultNamespace+"/publishRate", fmt.Sprintf(`{"publishThrottlingRateInMsg":%d}`, perSecond))
		r.Restart()
		expectThrottled(t, func() { r.publish("t", 0, count) })
		equal(t, "messages stored", r.internalStats("t").EndSequence, count)
	})
	t.Run("dispatch is shared by subscriptions", func(t *testing.T) {
		r := start(t)
		r.publish("t", 0, count/2+1)
		r.ok(r.admin.Topics().SetDispatchRate(named("t"), utils.DispatchRateData{
			DispatchThrottlingRateInMsg: perSecond, RatePeriodInSecond: 1,
		}))
		r.Restart()
		expectThrottled(t, func() {
			a, b := r.consumer("t", "a"), r.consumer("t", "b")
			brokertest.Expect(t, a, 0, count/2+1)
			brokertest.Expect(t, b, 0, count/2+1)
		})
	})
	t.Run("a subscription's is lifted at once", func(t *testing.T) {
		r := start(t)
		r.publish("t", 0, 10)
		r.ok(r.admin.Topics().SetSubscriptionDispatchRate(named("t"),
			utils.DispatchRateData{DispatchThrottlingRateInByte: 1, RatePeriodInSecond: 3600}))
		r.Restart()
		a, b := r.consumer("t", "a"), r.consumer("t", "b")
		brokertest.Expect(t, a, 0, 1)
		brokertest.Expect(t, b, 0, 1)
		equal(t, "delivered", r.stats("t").MsgCounterOut, 2)
		equal(t, "stalls", strings.Count(r.call("GET", topics+"t/stats", ""), `"stalledBy":"rate limit"`), 2)
		r.ok(r.admin.Topics().RemoveSubscriptionDispatchRate(named("t")))
		brokertest.Expect(t, a, 1, 10)
	})
}

func TestAutoCreation(t *testing.T) {
	r := start(t)
	namespace := *must(utils.GetNamespaceName("public/default"))
	r.subscribe("known", "known")
	r.ok(r.admin.Namespaces().SetTopicAutoCreation(namespace, utils.TopicAutoCreationConfig{Allow: false}))
	r.ok(r.admin.Topics().SetAutoSubscriptionCreation(named("known"), utils.AutoSubscriptionCreationOverride{}))
	r.Restart()
	_, producerErr := r.client.CreateProducer(pulsar.ProducerOptions{Topic: "new"})
	_, consumerErr := r.client.Subscribe(pulsar.ConsumerOptions{Topic: "known", SubscriptionName: "new"})
	if err := errors.Join(producerErr, consumerErr); err == nil || strings.Count(err.Error(), "on first use") != 2 {
		t.Fatalf("using unknown names: %v", err)
	}
	r.refuses("PUT", topics+"new/subscription/s", "", 404, "on first use")
	r.consumer("known", "known").Close()

	r.ok(r.admin.Namespaces().SetTopicAutoCreation(namespace,
		utils.TopicAutoCreationConfig{Allow: true, Type: utils.Partitioned, Partitions: new(3)}))
	r.publish("new", 0, 1)
	equal(t, "partitions", must(r.admin.Topics().GetMetadata(named("new"))).Partitions, 3)
	equal(t, "the policy", *must(r.admin.Namespaces().GetTopicAutoCreation(namespace)).Partitions, 3)
}
