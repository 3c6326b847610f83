package topic

import "context"

// Spawn starts work that may outlast a step of maintenance. Its context ends when the topic stops.
func (l *Locked) Spawn(task func(context.Context)) {
	l.topic.env.Sched.Spawn(func() { task(l.topic.ctx) })
}

// ReplayFrom returns the first sequence that a load reads. Nothing from there on may leave the disk.
func (l *Locked) ReplayFrom(lowDisk bool) int64 { return l.needs(lowDisk).ReplayFrom }
