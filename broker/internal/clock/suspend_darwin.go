package clock

import "golang.org/x/sys/unix"

// The system's clocks that count and don't count the time for which the machine was suspended.
const withSuspend, withoutSuspend = unix.CLOCK_MONOTONIC_RAW, unix.CLOCK_UPTIME_RAW
