package clock

import (
	"time"

	"golang.org/x/sys/unix"
)

// timeSuspended returns how long the machine has been suspended since it booted, which Go's
// monotonic clock leaves out. It is 0 if the system doesn't say.
func timeSuspended() time.Duration {
	var all, awake unix.Timespec
	if unix.ClockGettime(withSuspend, &all) != nil || unix.ClockGettime(withoutSuspend, &awake) != nil {
		return 0
	}
	return time.Duration(all.Nano() - awake.Nano())
}
