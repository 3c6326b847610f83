package metadata

// checkTopicLimit refuses a command that would take the cluster past limit, unless that is 0.
// The proposer checks, so that replicas agree whatever their settings; commands that are in
// flight together may overshoot.
func (s *State) checkTopicLimit(c Command, limit int) error {
	var names []string
	switch c := c.(type) {
	case CreateTopic:
		names = append(names, c.Name)
	case CreateStream:
		names = append(names, c.Topic)
	case SetPartitions:
		for i := range min(c.Partitions, MaxPartitions) {
			names = append(names, PartitionName(c.Name, i))
		}
	}
	added := 0
	for _, name := range names {
		if s.Topic(name) == nil {
			added++
		}
	}
	if added > 0 && limit > 0 && s.TopicCount()+added > limit {
		return reject(Invalid, "the cluster would pass its limit of %d topics and partitions; delete some or raise --max-topics", limit)
	}
	return nil
}
