package cluster

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}

func TestACutWireHoldsOneDirectionUntilItIsRestored(t *testing.T) {
	target, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer target.Close()
	front, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	var out, back Wire
	ctx, stopProxy := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() { proxy(ctx, front, target.Addr().String(), &out, &back); close(done) }()
	defer func() { stopProxy(); <-done }()
	near, err := net.Dial("tcp", front.Addr().String())
	must(t, err)
	defer near.Close()
	far, err := target.Accept()
	must(t, err)
	defer far.Close()

	out.Delay(Cut)
	_, err = near.Write([]byte("late"))
	must(t, err)
	must(t, near.(*net.TCPConn).CloseWrite())
	eventually(t, "the wire holds bytes", out.Delayed)
	_, err = far.Write([]byte("!"))
	must(t, err)
	_, err = near.Read(make([]byte, 1))
	must(t, err)
	must(t, far.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
	if n, err := far.Read(make([]byte, 1)); !os.IsTimeout(err) || back.Delayed() {
		t.Fatalf("read %d bytes through a cut wire (%v); the other wire delayed: %v", n, err, back.Delayed())
	}

	out.Delay(0)
	must(t, far.SetReadDeadline(time.Time{}))
	if got, err := io.ReadAll(far); err != nil || string(got) != "late" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestPanicsAreFoundInLogs(t *testing.T) {
	dir := t.TempDir()
	for name, log := range map[string]string{
		"n1.log": "{\"msg\":\"started\",\"topic\":\"panic: no\"}\n",
		"n2.log": "{\"msg\":\"started\"}\npanic: boom\n\ngoroutine 1\n",
		"n3.log": "fatal error: concurrent map writes\n",
		"n4.log": "{\"level\":\"warn\",\"msg\":\"http: panic serving 127.0.0.1\"}\n",
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(log), 0o644))
	}
	crashes, err := Crashes(dir, Size)
	must(t, err)
	if len(crashes) != 3 || crashes[0].Node != "n2" || crashes[0].Text != "panic: boom" {
		t.Errorf("found %v", crashes)
	}
}
