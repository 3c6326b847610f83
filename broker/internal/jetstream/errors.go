package jetstream

import "fmt"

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
