package topic

func (t *Topic) Resting() bool { return t.resting.Load() }
