package topic

import (
	"context"
	"strings"

	"github.com/weir/weir/metadata"
)

const pulsarSubjectWord = "pulsar"

var errNoStream = Refusef(NoStream, "stream not found")

// stream is what a topic keeps while it is a JetStream stream. It is guarded by the topic's lock.
type stream struct {
	*metadata.Stream
	// pulsarSubject is the subject of the messages that have none of their own.
	pulsarSubject []byte
	sizes         sizes
	oldest        messageTime // of the first message
	ids           messageIDs
}

func (s *Service) streamRecord(name Name) *metadata.Stream {
	if record := s.state.Topic(string(name)); record != nil {
		return record.Stream
	}
	return nil
}

func (s *Service) findStream(ctx context.Context, name Name) (*metadata.Stream, error) {
	record, err := lookUp(ctx, s, func() *metadata.Stream { return s.streamRecord(name) })
	if record == nil && err == nil {
		return nil, errNoStream
	}
	return record, err
}

// OpenStream is Open for a topic that must be a stream.
func (s *Service) OpenStream(ctx context.Context, name Name) (*Topic, error) {
	if _, err := s.findStream(ctx, name); err != nil {
		return nil, err
	}
	t, err := s.Open(ctx, name, false)
	if err != nil && KindOf(err) == NotFound {
		return nil, errNoStream
	}
	return t, err
}

// applyStream brings the topic in line with the stream that metadata has for it, if any.
func (t *Topic) applyStream() {
	record := t.service.streamRecord(t.name)
	if t.stream != nil && t.stream.Stream == record {
		return
	}
	if t.stream != nil && (record == nil || record.ID != t.stream.ID) {
		t.stream = nil
	}
	for _, s := range t.subscriptions {
		switch owner := s.settings.Stream; {
		case owner == 0:
		case record == nil || record.ID != owner:
			s.remove()
		case s.settings.Pull != nil && s.pull == nil:
			_, end := t.Bounds()
			s.servePulls().inherited = end
		}
	}
	if record == nil {
		return
	}
	if t.stream == nil {
		t.stream = &stream{sizes: t.estimateSizes()}
	}
	t.stream.Stream, t.stream.pulsarSubject = record, pulsarSubject(record.Subjects)
	t.applyLimits()
}

// pulsarSubject returns the first of a stream's subjects, with a word for each wildcard.
func pulsarSubject(subjects []string) []byte {
	tokens := strings.Split(subjects[0], ".")
	for i, token := range tokens {
		if token == "*" || token == ">" {
			tokens[i] = pulsarSubjectWord
		}
	}
	return []byte(strings.Join(tokens, "."))
}

// streamErr says why the topic can't serve a JetStream request, or returns nil.
func (t *Topic) streamErr() error {
	if t.stopped == nil && t.stream == nil {
		return errNoStream
	}
	return t.stopped
}

// withStream calls use with the lock held, if the topic is a stream and is serving.
func (t *Topic) withStream(use func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.streamErr(); err != nil {
		return err
	}
	return use()
}
