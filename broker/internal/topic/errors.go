package topic

import (
	"errors"
	"fmt"

	"github.com/weir/weir/metadata"
)

// Kind classifies an error, so that each door can map it to its own codes with one table.
type Kind int

// The kinds of error.
const (
	// Unavailable means that the outcome is unknown and that trying again may work.
	Unavailable Kind = iota
	// NotOwner means that the topic is served elsewhere, or is moving: look it up again.
	NotOwner
	InvalidName
	// InvalidRequest means that the request can't succeed as it stands.
	InvalidRequest
	// NotFound means that there is no such tenant, namespace, topic, schema or message.
	NotFound
	SubscriptionNotFound
	// Conflict means that what is to be created exists, or that what is to be deleted is in use.
	Conflict
	ProducerBusy
	ProducerFenced
	ConsumerBusy
	// RangeConflict means that a consumer's key ranges are invalid or taken.
	RangeConflict
	Terminated
	// QuotaHeld and QuotaRefused report a backlog quota whose action is to hold or to refuse producers.
	QuotaHeld
	QuotaRefused
)

// Error is a failure of a known kind. Its text names the cause.
type Error struct {
	Kind Kind
	text string
}

func (e *Error) Error() string { return e.text }

func errorf(kind Kind, format string, args ...any) error {
	return &Error{Kind: kind, text: fmt.Sprintf(format, args...)}
}

var rejectionKinds = map[metadata.Reason]Kind{
	metadata.NotFound:   NotFound,
	metadata.Conflict:   Conflict,
	metadata.Superseded: NotOwner,
	metadata.Invalid:    InvalidRequest,
}

// KindOf classifies any error that this package or a metadata command returns.
func KindOf(err error) Kind {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Kind
	}
	if r, ok := errors.AsType[*metadata.Rejection](err); ok {
		return rejectionKinds[r.Reason]
	}
	return Unavailable
}

// Rule is a rule of JetStream that a request can break.
type Rule int

// The rules.
const (
	// Unsupported covers what JetStream has and Weir doesn't.
	Unsupported Rule = iota
	BadRequest
	NoStream
	BadStreamConfig
	TooFewReplicas
	PurgeDenied
	NoMessage
	MessageTooLarge
	StreamFull
	WrongStream
	WrongLastSequence
	NoConsumer
	BadConsumerConfig
	ConsumerExists
	NoConsumerToUpdate
	TooManyConsumers
	TwoFilterForms
	OverlappingFilters
	EmptyFilter
	QueueNeedsAcks
	QueueNeedsAll
	QueueHasConsumer
	QueueFilterTaken
	// PullLimit is broken by a pull that asks for more than its consumer allows.
	PullLimit
)

// Refusal is a definite no to a JetStream request: it changed nothing.
type Refusal struct {
	Rule Rule
	Text string
}

func (r *Refusal) Error() string { return r.Text }

// Refusef returns a [Refusal].
func Refusef(rule Rule, format string, args ...any) error {
	return &Refusal{Rule: rule, Text: fmt.Sprintf(format, args...)}
}
