package pulsar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

// codes maps each kind of topic error to the code that makes clients do the right thing.
var codes = map[errkind.Kind]wire.Code{
	errkind.Unavailable:          wire.Code_NotReady,
	errkind.NotOwner:             wire.Code_NotReady,
	errkind.InvalidName:          wire.Code_BadTopicName,
	errkind.InvalidRequest:       wire.Code_NotAllowed,
	errkind.NotFound:             wire.Code_NoSuchTopic,
	errkind.SubscriptionNotFound: wire.Code_NoSuchSubscription,
	errkind.Conflict:             wire.Code_NotAllowed,
	errkind.ProducerBusy:         wire.Code_ProducerBusy,
	errkind.ProducerFenced:       wire.Code_ProducerFenced,
	errkind.ConsumerBusy:         wire.Code_ConsumerBusy,
	errkind.RangeConflict:        wire.Code_RangesOverlap,
	errkind.Terminated:           wire.Code_Terminated,
	errkind.QuotaHeld:            wire.Code_QuotaHold,
	errkind.QuotaRefused:         wire.Code_QuotaExceeded,
}

// refusal is an error of the door's own.
type refusal struct {
	code wire.Code
	text string
}

func (r *refusal) Error() string { return r.text }

func refuse(code wire.Code, format string, args ...any) error {
	return &refusal{code, fmt.Sprintf(format, args...)}
}

var errTransactions = refuse(wire.Code_NotAllowed, "Weir doesn't support transactions")

// codeNames are what the Go client searches an error's text for, to decide that it is final.
// A name that the text quotes must not be taken for one.
var codeNames = regexp.MustCompile(`(Topic|Subscription)NotFound|TopicTerminated|Consumer(Busy|Assign)|Producer(Fenced|Blocked)|` +
	`InvalidTopicName|IncompatibleSchema|(NotAllowed|Authorization)Error`)

// explain returns the code and the text that tell a client of err.
func explain(err error) (*wire.Code, *string) {
	code, text := codes[errkind.Of(err)], cmp.Or(err.Error(), "failed")
	if r, ok := errors.AsType[*refusal](err); ok {
		code = r.code
	} else if _, denied := errors.AsType[*auth.Denial](err); denied {
		code = wire.Code_Forbidden
	} else if errors.Is(err, context.DeadlineExceeded) {
		text = "the broker gave up waiting for the topic's owner or its storage; its /readyz says why: " + text
	}
	return &code, new(codeNames.ReplaceAllStringFunc(text, strings.ToLower))
}

// explainLookup is explain for the answers in which NotReady would make clients close the connection.
func explainLookup(err error) (*wire.Code, *string) {
	code, text := explain(err)
	if *code == wire.Code_NotReady {
		*code = wire.Code_Unknown
	}
	return code, text
}

// noRequest is the request id of what answers no request.
const noRequest = ^uint64(0)

// answer sends plain success, or the failure.
func (c *conn) answer(request uint64, err error) {
	if err == nil {
		c.send(wire.TypeSuccess, &wire.Success{Request: &request})
		return
	}
	code, text := explain(err)
	c.send(wire.TypeFailure, &wire.Failure{Request: &request, Code: code, Text: text})
}
