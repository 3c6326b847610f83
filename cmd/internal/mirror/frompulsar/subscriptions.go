package frompulsar

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/weir/weir/cmd/internal/wire"
)

// ackGroup is how many ids go into one ack.
const ackGroup = 1000

// ackedRange matches what Pulsar writes for the entries after one id, up to and including another.
var ackedRange = regexp.MustCompile(`\((-?\d+:-?\d+)\.\.(-?\d+:-?\d+)\]`)

// cursor is a subscription's part of a topic's internal stats.
type cursor struct {
	MarkDeletePosition string
	// IndividuallyDeletedMessages is Pulsar's, and FirstUnackedSequence Weir's.
	IndividuallyDeletedMessages string
	FirstUnackedSequence        int64
}

func (p *partition) carrySubscriptions(ctx context.Context) error {
	var stats struct {
		Subscriptions map[string]struct {
			IsDurable bool
			Type      string
		}
	}
	var internal struct{ Cursors map[string]cursor }
	err := p.admin.Do(ctx, http.MethodGet, p.from.Path()+"/stats", nil, &stats)
	if err == nil {
		err = p.admin.Do(ctx, http.MethodGet, p.from.Path()+"/internalStats", nil, &internal)
	}
	if err != nil {
		return fmt.Errorf("list the subscriptions of %s: %w", p.from, err)
	}
	for name, s := range stats.Subscriptions {
		brokersOwn := name == "__compaction" || strings.HasPrefix(name, "$JS.") || s.Type == "Pull"
		if !s.IsDurable || brokersOwn || strings.HasPrefix(name, holdPrefix+"-") {
			continue
		}
		at, found := internal.Cursors[name]
		if !found { // Pulsar escapes the name as Java does for a form.
			at, found = internal.Cursors[strings.NewReplacer("%2A", "*", "~", "%7E").Replace(url.QueryEscape(name))]
		}
		if !found { // It has just been deleted.
			continue
		}
		if err := p.carry(ctx, name, at); err != nil {
			return fmt.Errorf("carry over the subscription %s of %s: %w", name, p.from, err)
		}
	}
	return nil
}

func (p *partition) carry(ctx context.Context, name string, at cursor) error {
	if p.carried[name] == at {
		return nil
	}
	acked, err := parsePosition(at.MarkDeletePosition)
	if err != nil {
		return err
	}
	stored, _ := p.out.progress()
	floor, err := p.findFloor(ctx, func(origin position, count int) bool {
		// Weir has no id for the entry before the floor if it doesn't keep that.
		return !acked.before(origin) ||
			!acked.exists() && origin.ledger == acked.ledger && origin.entry+int64(count) <= at.FirstUnackedSequence
	})
	if err == nil {
		err = p.target.Place(ctx, p.index, name, floor.entry)
	}
	if err == nil && p.Once {
		err = p.carryAcks(ctx, name, floor, at.IndividuallyDeletedMessages)
	}
	if !stored.id.before(acked) { // Otherwise it moves on as the copy grows.
		p.carried[name] = at
	}
	return err
}

// findFloor returns the place in the copy after the last entry that is done with.
func (p *partition) findFloor(ctx context.Context, done func(origin position, count int) bool) (position, error) {
	last, err := p.lastOfCopy(ctx)
	if err != nil {
		return last, err
	}
	// The entries that start below low are done with, and those that start at high or above are not.
	low, high := int64(0), last.entry+1
	for probe := last.entry; low < high; probe = low + (high-low)/2 {
		e, err := p.entryOfCopy(ctx, position{last.ledger, probe})
		if err != nil {
			return last, err
		}
		if origin, err := p.originOf(e); err != nil {
			return last, err
		} else if done(origin, e.count) {
			low = e.id.entry + int64(e.count)
		} else {
			high = probe
		}
	}
	return position{last.ledger, low}, nil
}

// carryAcks acknowledges the entries above a subscription's floor that the source's has. It has to read them all.
func (p *partition) carryAcks(ctx context.Context, name string, floor position, text string) error {
	var ranges [][2]position
	for _, match := range ackedRange.FindAllStringSubmatch(text, -1) {
		after, _ := parsePosition(match[1]) // The expression has checked both.
		through, _ := parsePosition(match[2])
		ranges = append(ranges, [2]position{after, through})
	}
	if len(ranges) == 0 {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	reader, err := attach(ctx, p.Weir, subscription{topic: p.to, from: floor})
	if err != nil {
		return err
	}
	last, _, err := reader.bounds()
	var ids []position
	for at := floor; err == nil && len(ranges) > 0 && last.exists() && !last.before(at); {
		var e *entry
		if e, err = reader.nextStored(window); err != nil {
			break
		}
		origin, _ := e.origin()
		for len(ranges) > 0 && ranges[0][1].before(origin) {
			ranges = ranges[1:]
		}
		if len(ranges) > 0 && ranges[0][0].before(origin) {
			ids = append(ids, e.id)
		}
		at.entry = e.id.entry + int64(e.count)
	}
	if err != nil {
		return err
	}
	acker, err := attach(ctx, p.Weir, subscription{topic: p.to, name: name, shared: true})
	if hasCode(err, consumerBusy) { // It is in use on Weir.
		return nil
	} else if err != nil {
		return err
	}
	for group := range slices.Chunk(ids, ackGroup) {
		const individual, requestID = 0, 8
		request := wire.Body{}.Number(1, 0).Number(2, individual).Number(requestID, 0)
		for _, id := range group {
			request = request.Bytes(3, id.body())
		}
		if answer, err := acker.Ask(wire.Ack, request, wire.AckResponse); err != nil {
			return err
		} else if _, refused := answer.Get(4); refused {
			return wire.Refused(answer, 4)
		}
	}
	_, err = acker.Ask(wire.CloseConsumer, wire.Body{}.Number(1, 0).Number(2, 0), wire.Success)
	return err
}
