package sched

import (
	"runtime"
	"testing"
	"time"
	"weak"
)

func TestStoppedTimerKeepsNothingAlive(t *testing.T) {
	for range 1000 { // as the keep-alives of connections are
		defer time.AfterFunc(time.Minute, func() {}).Stop()
	}
	var messages []weak.Pointer[[1024]byte]
	for range 20 {
		message := new([1024]byte)
		messages = append(messages, weak.Make(message))
		timer := Real{}.AfterFunc(time.Hour, func() { message[0]++ })
		defer time.AfterFunc(time.Hour, func() {}).Stop() // The runtime does drop a stopped timer that is the last.
		timer.Stop()
	}
	runtime.GC()
	for i, message := range messages {
		if message.Value() != nil {
			t.Fatalf("message %d is still alive", i)
		}
	}
}
