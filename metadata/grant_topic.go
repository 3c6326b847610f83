package metadata

import "slices"

// SetTopicGrant replaces what a role may do on a topic, besides what it may do in the namespace. With no actions it
// removes the role. A grant on a partitioned topic holds for each partition, and goes when its topic is deleted.
type SetTopicGrant struct {
	Topic   string   `json:"topic"`
	Role    string   `json:"role"`
	Actions []Action `json:"actions,omitempty"`
}

func (SetTopicGrant) since() (int, string) { return 2, "a grant on a topic" }

func (c SetTopicGrant) result(old map[string][]Action) map[string][]Action {
	grants := withGrant(old, c.Role, c.Actions)
	if len(grants) == 0 {
		return nil
	}
	return grants
}

func (c SetTopicGrant) apply(s *State) error {
	if slices.Contains(c.Actions, Administer) {
		return reject(Invalid, "the actions on a topic are produce and consume; grant admin on its namespace")
	}
	grants := c.result(s.ownGrants(c.Topic))
	if err := validateGrants(grants); err != nil {
		return err
	}
	switch {
	case s.partitioned[c.Topic] != nil:
		partitioned := *s.partitioned[c.Topic]
		partitioned.Grants = grants
		s.setPartitioned(c.Topic, &partitioned)
	case s.topics[c.Topic] != nil:
		topic := *s.topics[c.Topic]
		topic.Grants = grants
		s.setTopic(c.Topic, &topic)
	default:
		return reject(NotFound, "topic %q does not exist", c.Topic)
	}
	s.revisions.Settings++
	return nil
}

func (s *State) ownGrants(topic string) map[string][]Action {
	if p := s.partitioned[topic]; p != nil {
		return p.Grants
	}
	if t := s.topics[topic]; t != nil {
		return t.Grants
	}
	return nil
}

// TopicGrants returns the grants on a topic, and those on the partitioned topic that it is part of. The caller must
// not change them.
func (s *State) TopicGrants(topic string) (own, ofParent map[string][]Action) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if parent, index := SplitPartition(topic); index >= 0 && s.partitioned[parent] != nil {
		ofParent = s.partitioned[parent].Grants
	}
	return s.ownGrants(topic), ofParent
}

func grantsSize(grants map[string][]Action) (size int64) {
	for role, actions := range grants {
		size += listSize(role) + listSize(actions...)
	}
	return size
}
