package jetstream

import (
	"github.com/weir/weir/broker/internal/errkind"
)

// Rule is a rule of JetStream that a request can break.
type Rule = errkind.Kind

// The rules.
const (
	Unsupported        = errkind.Unsupported
	BadRequest         = errkind.BadRequest
	NoStream           = errkind.NoStream
	BadStreamConfig    = errkind.BadStreamConfig
	TooFewReplicas     = errkind.TooFewReplicas
	PurgeDenied        = errkind.PurgeDenied
	NoMessage          = errkind.NoMessage
	MessageTooLarge    = errkind.TooLarge
	StreamFull         = errkind.StreamFull
	WrongStream        = errkind.WrongStream
	WrongLastSequence  = errkind.WrongLastSequence
	NoConsumer         = errkind.ConsumerNotFound
	BadConsumerConfig  = errkind.BadConsumerConfig
	ConsumerExists     = errkind.ConsumerExists
	NoConsumerToUpdate = errkind.NoConsumerToUpdate
	TooManyConsumers   = errkind.TooManyConsumers
	TwoFilterForms     = errkind.TwoFilterForms
	OverlappingFilters = errkind.OverlappingFilters
	EmptyFilter        = errkind.EmptyFilter
	QueueNeedsAcks     = errkind.QueueNeedsAcks
	QueueNeedsAll      = errkind.QueueNeedsAll
	QueueHasConsumer   = errkind.QueueHasConsumer
	QueueFilterTaken   = errkind.QueueFilterTaken
	PullLimit          = errkind.PullLimit
)

// Refusef returns the error for a broken rule.
func Refusef(rule Rule, format string, args ...any) error { return rule.Errorf(format, args...) }
