package report

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

func TestThePageShowsFaultsAndKeepsTextAsText(t *testing.T) {
	busy := &history.History{
		Faults: []history.Fault{{Kind: "bridge", Detail: "<script>", From: time.Second, To: 2 * time.Second}},
	}
	for i := range 400 {
		sent := time.Duration(i) * 10 * time.Millisecond
		busy.Publishes = append(busy.Publishes, history.Publish{
			Sent: sent, Answered: min(sent+20*time.Millisecond, 4*time.Second), Outcome: history.Acknowledged,
		})
	}
	for want, h := range map[string]*history.History{`<rect x="250" width="250"`: busy, "0 acknowledged": {}} {
		var page strings.Builder
		verdict := history.Check(h, history.Limits{Timeout: time.Second})
		if err := Write(&page, Run{History: h, Verdict: verdict, Failure: errors.New("<script>")}); err != nil {
			t.Fatal(err)
		}
		if !strings.Contains(page.String(), want) {
			t.Errorf("the page lacks %s", want)
		}
		for _, banned := range []string{"<script", "NaN", "Inf", "ZgotmplZ", "src=", "href="} {
			if strings.Contains(page.String(), banned) {
				t.Errorf("the page has %s", banned)
			}
		}
	}
}
