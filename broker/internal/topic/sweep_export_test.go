package topic

import "time"

func (t *Topic) Resting() bool { return t.resting.Load() }

// Tend does what a sweep does for the topic, and waits for it.
func (t *Topic) Tend(lowDisk bool) {
	t.mu.Lock()
	t.sweepStream(time.Now())
	t.mu.Unlock()
	t.tend(lowDisk)
}
