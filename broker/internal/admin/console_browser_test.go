package admin_test

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/chromedp/chromedp"
	"github.com/golang-jwt/jwt/v5"

	"github.com/weir/weir/broker/internal/brokertest"
)

// tab is a page in headless Chromium.
type tab struct {
	t   *testing.T
	ctx context.Context
}

// openTab fails the test on any exception or breach of the Content-Security-Policy.
func openTab(t *testing.T) tab {
	path := os.Getenv("WEIR_TEST_CHROMIUM")
	if path == "" {
		t.Skip("set WEIR_TEST_CHROMIUM to the path of Chromium")
	}
	// The sandbox needs rights that containers lack, and the only page is the test's own.
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.NoSandbox,
		chromedp.WindowSize(1280, 900), chromedp.WSURLReadTimeout(brokertest.Timeout))
	ctx, stopBrowser := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx)
	messages, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for m, err := range messages {
			if err != nil {
				return
			}
			if !strings.HasPrefix(m.Text, "Failed to load resource") &&
				(m.Type == "error" || m.Type == chromedp.ConsoleException) {
				t.Errorf("the browser reports: %s", m.Text)
			}
		}
	}()
	t.Cleanup(func() { closeTab(); stopBrowser(); <-done })
	return tab{t, ctx}
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, brokertest.Timeout)
	defer cancel()
	if err := chromedp.Do(ctx, steps...); err != nil {
		b.t.Fatal(err)
	}
}

func (b tab) eval(expression string) string {
	return must(chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")")))
}

// follow clicks the first link that holds the text.
func (b tab) follow(text string) {
	b.eval(fmt.Sprintf("[...document.links].find(a => a.textContent.includes(%q)).click()", text))
}

// shows waits until the page holds all the texts, however they are spaced.
func (b tab) shows(texts ...string) {
	b.t.Helper()
	var page string
	defer func() {
		if b.t.Failed() {
			b.t.Logf("the page shows: %.3000s", page)
		}
	}()
	for _, text := range texts {
		brokertest.Eventually(b.t, "the page shows "+text, func() bool {
			page = strings.Join(strings.Fields(b.eval("document.body.innerText")), " ")
			return strings.Contains(page, text)
		})
	}
}

func TestConsoleShowsACluster(t *testing.T) {
	b := openTab(t)
	cluster := brokertest.StartCluster(t, 3, keepOwners)
	r := attach(t, cluster[0])
	b.do(chromedp.Navigate(r.HTTPURL()))
	b.shows("The cluster is healthy.", "Nodes up 3 of 3", "n3 healthy")
	b.follow("Topics")
	b.shows("There are no topics yet.")

	r.call("PUT", defaultNamespace+"/0x00000000_0x40000000/split?splitAlgorithmName=range_equally_divide", "")
	r.subscribe("orders", "billing")
	r.publish("orders", 0, 25)
	bundle := r.call("GET", "/lookup/v2/topic/persistent/public/default/orders/bundle", "")
	next := map[bool]string{true: "n3", false: "n2"}[r.ownerOf("orders") == "n2"]
	r.call("PUT", defaultNamespace+"/"+bundle+"/unload?destinationBroker="+next, "")
	b.follow("Bundles")
	b.shows("split at 0x20000000", "→ "+next, bundle+" "+next+" 1")
	b.follow("public/default")
	b.shows("Topics in public/default", "public/default/orders "+next)
	b.follow("orders")
	b.shows("Owner "+next, "It is 25 messages behind because no consumer is connected.", "#0, ")

	producer := r.producer("orders")
	sent := 25
	r.eventually("the chart of messages rises", func() bool {
		brokertest.Publish(t, producer, sent, sent+1)
		sent++
		return b.eval("document.querySelector('.plot path').getBBox().y < 50") == "true"
	})
	producer.Close()
	r.call("POST", topics+"orders/subscription/billing/skip/3", "")
	b.shows("#3, ")
	b.follow("#3")
	b.shows("message 3 ", "message 22 ")
	b.follow("Next")
	b.shows("message 23 ")
	b.follow("Newest")
	b.shows(brokertest.Payload(sent-20)+" ", brokertest.Payload(sent-1)+" ")
	equal(t, "the backlog after a look", r.backlog("orders", "billing"), sent-3)
	b.follow("Ledgers")
	b.shows("0–24", "3/3/2")
	b.do(chromedp.Reload()) // the address alone brings the view back
	b.shows("0–24")

	cluster[2].Kill()
	b.shows("n3 down")
	b.follow("Nodes")
	b.shows("node n3 is down", "Nodes up 2 of 3")
	r.Kill()
	b.shows("doesn't answer")
	r.Launch()
	r.eventually("the console recovers", func() bool {
		return b.eval("document.querySelector('#trouble').hidden") == "true"
	})
}

func TestConsoleShowsNamesAndPayloadsAsText(t *testing.T) {
	b := openTab(t)
	r := attach(t, brokertest.StartCluster(t, 3, keepOwners)[0])
	const markup = `<img src=x onerror="window.ran=1">'&amp;#?%41+`
	const name = "persistent://public/default/" + markup + "\u202e"
	for _, subscription := range []string{markup + "/..", "__proto__"} {
		brokertest.Consumer(t, r.client, pulsar.ConsumerOptions{
			Topic: name, SubscriptionName: subscription, Name: "c" + markup,
		})
	}
	producer := brokertest.Producer(t, r.client, pulsar.ProducerOptions{Topic: name, Name: "p" + markup})
	for _, payload := range []string{"</pre><script>window.ran=1</script>", "\x00\xff<b>", "",
		strings.Repeat("€", 1<<20), "last"} {
		must(producer.Send(brokertest.Context(t), &pulsar.ProducerMessage{
			Payload: []byte(payload), Key: "k" + markup, Properties: map[string]string{markup: markup},
		}))
	}
	isInert := func() {
		t.Helper()
		equal(t, "scripts that ran, and elements that were made",
			b.eval("[window.ran, document.querySelectorAll('main :is(img, script)').length]"), ",0")
		equal(t, "the page is too wide", b.eval("document.documentElement.scrollWidth > innerWidth"), false)
	}
	b.do(chromedp.Navigate(r.HTTPURL() + "/#/topics?search=" + url.QueryEscape(markup)))
	b.shows(markup + `\u202e`)
	isInert()
	b.follow("<img")
	b.shows(markup+"/.. Exclusive 5", "__proto__ Exclusive 5", "c"+markup, "p"+markup)
	isInert()
	b.follow("#0")
	b.shows("</pre><script>window.ran=1</script>", "00 ff 3c 62 3e ..<b> 5 B, binary",
		"€€ 3.0 MiB; the first 4.0 KiB shown", "key: k"+markup, markup+": "+markup)
	isInert()
	b.do(chromedp.Navigate(r.HTTPURL()+"/#/topic?topic="+url.QueryEscape("persistent://public/default/no"+markup)),
		chromedp.Reload())
	b.shows("no"+markup, "does not exist")
	isInert()
}

func TestConsoleWithTenThousandTopics(t *testing.T) {
	b := openTab(t)
	cluster := brokertest.StartCluster(t, 3, keepOwners)
	r := attach(t, cluster[0])
	r.createTopics(10_000)
	r.subscribe("topic-07777", "s")
	r.publish("topic-07777", 0, 3)
	b.do(chromedp.Navigate(r.HTTPURL() + "/#/topics"))
	b.shows("1–50 of 10,000", "topic-00049")
	b.follow("Next")
	b.shows("51–100 of 10,000", "topic-00050")
	equal(t, "rows", b.eval("document.querySelectorAll('tbody tr').length"), 50)
	b.do(chromedp.SendKeys(chromedp.CSS("input[name=search]"), "c-0999"))
	b.shows("10 found", "topic-09999")
	equal(t, "the focus and the address", b.eval("[document.activeElement.value, location.hash]"),
		"c-0999,#/topics?search=c-0999")
	b.do(chromedp.NavigateBack(), chromedp.SendKeys(chromedp.CSS("select"), "b"))
	r.eventually("the topic that is behind comes first", func() bool {
		r.backlog("topic-07777", "s") // loads it again if its bundle has moved
		return strings.Contains(b.eval("document.querySelector('tbody tr')?.innerText"), "topic-07777")
	})
	if loaded := loadedTopics(cluster); loaded > 1 {
		t.Errorf("listing has loaded %d topics", loaded)
	}
}

func TestConsoleAsksForAToken(t *testing.T) {
	b := openTab(t)
	key := []byte(strings.Repeat("k", 32))
	node := brokertest.Start(t, func(n *brokertest.Node) {
		n.Config.TokenSecretKey, n.Config.Superusers = key, []string{"root"}
	})
	tokenFor := func(role string) string {
		return must(jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.MapClaims{"sub": role}).SignedString(key))
	}
	signIn := func(token string) {
		b.shows("Sign in")
		b.do(chromedp.SetValue(chromedp.CSS("input[name=token]"), token), chromedp.Click(chromedp.CSS("#login button")))
	}
	b.do(chromedp.Navigate(node.HTTPURL()))
	signIn("nonsense")
	b.shows("not a well-formed JWT")
	signIn(tokenFor("guest"))
	b.shows(`"guest"`)
	signIn(tokenFor("root"))
	b.shows("Nodes up 1 of 1")
	b.do(chromedp.Reload())
	b.shows("Nodes up 1 of 1")
	equal(t, "what outlives the tab",
		b.eval("[localStorage.length, document.cookie, location.search, location.hash]"), "0,,,")
	b.do(chromedp.Click(chromedp.CSS("#forget")))
	b.shows("Sign in")
	equal(t, "what is left", b.eval("[sessionStorage.length, document.querySelector('main').innerText]"), "0,")
}
