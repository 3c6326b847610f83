package main

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyADeliberateSecondSignalCutsAStopShort(t *testing.T) {
	for delay, want := range map[time.Duration]string{time.Millisecond: "gave up", time.Second: "second signal"} {
		synctest.Test(t, func(t *testing.T) {
			signals := make(chan os.Signal, 1)
			time.AfterFunc(delay, func() { signals <- syscall.SIGTERM })
			if err := allowCleanStop(signals); !strings.Contains(err.Error(), want) {
				t.Errorf("a repeat after %s: %v; want %q", delay, err, want)
			}
		})
	}
}
