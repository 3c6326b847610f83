package history

import (
	"fmt"
	"slices"
	"time"
)

// Restored is what a node held that was restored from a backup.
type Restored struct {
	// Began is when the backup began.
	Began time.Duration
	// Topics were read from the start, and gave the Deliveries.
	Topics     []string
	Deliveries []Delivery
	// Pipelines have only their Topic, Left and Outputs.
	Pipelines []Pipeline
}

// CheckBackups judges restored nodes by the history of the cluster that they were copied from.
func CheckBackups(h *History, nodes []Restored) Result {
	r := Result{Name: "backups", Claim: "a restore has all that had a receipt up to one moment, and whole transactions"}
	r.expect(len(nodes) > 0, func() string { return "no backup was restored" })
	for _, node := range nodes {
		node.checkMessages(h, &r)
		node.checkTransactions(h, &r)
	}
	return r
}

func (n Restored) checkMessages(h *History, r *Result) {
	sent, held, copies := map[Message]time.Duration{}, map[Message]bool{}, map[Copy]bool{}
	for _, p := range h.Publishes {
		if !p.Resend && p.Outcome != Refused {
			sent[p.Message] = p.Sent
		}
	}
	// The backup's moment is after it began, and after the send of every message that it holds.
	moment := n.Began
	for _, d := range n.Deliveries {
		at, known := sent[d.Message]
		r.expect(known, func() string {
			return fmt.Sprintf("a restore has %s, which was refused or never sent", d.Message)
		})
		moment, held[d.Message], copies[Copy{d.Message, d.ID}] = max(moment, at), true, true
	}
	// Without deduplication a receipt may name a last chunk that was sent again by itself. Consumers drop that, and
	// get the message under its first id. So an id is expected only if the cluster itself has delivered it.
	delivered := map[Copy]bool{}
	for _, d := range h.Deliveries {
		delivered[Copy{d.Message, d.ID}] = true
	}
	for _, p := range h.Publishes {
		if p.Outcome != Acknowledged || p.Answered >= moment || !slices.Contains(n.Topics, p.Topic) {
			continue
		}
		lacksID := p.ID != nil && delivered[Copy{p.Message, *p.ID}] && !copies[Copy{p.Message, *p.ID}]
		r.expect(held[p.Message] && !lacksID, func() string {
			return fmt.Sprintf("the backup that began at %v reaches to %v, but lacks %s with the id %v from %v",
				n.Began, moment, p.Message, p.ID, p.Answered)
		})
	}
}

// checkTransactions is the usual check, but any commit may have come after the backup.
func (n Restored) checkTransactions(h *History, r *Result) {
	for _, p := range n.Pipelines {
		at := slices.IndexFunc(h.Pipelines, func(original Pipeline) bool { return original.Topic == p.Topic })
		if at < 0 {
			continue // The run has failed before its end.
		}
		for _, a := range h.Pipelines[at].Attempts {
			if a.Outcome == Acknowledged {
				a.Outcome = Unknown
			}
			p.Attempts = append(p.Attempts, a)
		}
		for _, input := range h.Publishes {
			if input.Topic == p.Topic && input.Outcome == Acknowledged && input.Answered < n.Began {
				p.Inputs = append(p.Inputs, input.Number)
			}
		}
		(&checker{History: &History{Pipelines: []Pipeline{p}}}).transactions(r)
	}
}
