package metadata

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// divert points the group's open Raft file at a device, until the function returned is called.
// Writes to /dev/full find no space; /dev/null takes them and cannot sync.
func divert(t *testing.T, g *Group, device string) (restore func()) {
	path, err := filepath.EvalSymlinks(filepath.Join(g.config.Dir, "raft.db"))
	noError(t, err)
	links, err := filepath.Glob("/proc/self/fd/*")
	noError(t, err)
	for _, link := range links {
		if target, _ := os.Readlink(link); target != path {
			continue
		}
		fd, _ := strconv.Atoi(filepath.Base(link))
		saved, err := syscall.Dup(fd)
		noError(t, err)
		original := os.NewFile(uintptr(saved), path)
		t.Cleanup(func() { original.Close() })
		other, err := os.OpenFile(device, os.O_RDWR, 0)
		noError(t, err)
		defer other.Close()
		noError(t, syscall.Dup3(int(other.Fd()), fd, syscall.O_CLOEXEC))
		return func() { noError(t, errors.Join(syscall.Dup3(saved, fd, syscall.O_CLOEXEC), original.Close())) }
	}
	t.Fatalf("%s is not open", path)
	return nil
}

// makeRoom leaves free pages in the file, because a device cannot be resized.
func makeRoom(t *testing.T, g *Group) {
	for _, size := range []int{1 << 20, 0} {
		noError(t, g.store.Set([]byte("room"), make([]byte, size)))
	}
	noError(t, g.store.Set([]byte("room"), nil))
}

func waitFull(t *testing.T, g *Group) {
	waitUntil(t, "the full disk is given as the reason", func() bool {
		err := g.Ready()
		return err != nil && strings.Contains(err.Error(), "is full")
	})
}

func TestFullDiskHoldsProposalsUntilThereIsSpace(t *testing.T) {
	t.Parallel()
	c := soloConfig(t)
	c.OnFailure = func(err error) { t.Error(err) }
	g := readyGroup(t, openTestGroup(t, c))
	makeRoom(t, g)
	restore := divert(t, g, "/dev/full")
	noError(t, g.Sync(t.Context()))
	done := make(chan error)
	go func() { done <- g.Propose(t.Context(), CreateTopic{Name: groupTopic("waited")}) }()
	waitFull(t, g)
	restore()
	noError(t, <-done)

	divert(t, g, "/dev/full")
	go func() { done <- g.Propose(t.Context(), CreateTopic{Name: groupTopic("never")}) }()
	waitFull(t, g)
	noError(t, g.Close())
	errorSays(t, <-done, "closed")
}

func TestLeaderWithAFullDiskIsReplaced(t *testing.T) {
	t.Parallel()
	groups := startTrio(t, 512).groups[:]
	for _, g := range groups {
		makeRoom(t, g)
	}
	waitUntil(t, "the first node leads", func() bool {
		groups = append(groups[1:], groups[0])
		return groups[0].IsLeader()
	})
	restore := divert(t, groups[0], "/dev/full")
	noError(t, groups[1].Propose(t.Context(), CreateTopic{Name: groupTopic("a")}))
	waitFull(t, groups[0])
	restore()
	noError(t, groups[0].Sync(t.Context()))
	if groups[0].State().Topic(groupTopic("a")) == nil {
		t.Fatal("the node did not catch up")
	}
}

func TestFailedSyncIsFatal(t *testing.T) {
	t.Parallel()
	c, failed := soloConfig(t), make(chan error, 1)
	c.OnFailure = func(err error) { failed <- err }
	g := readyGroup(t, openTestGroup(t, c))
	makeRoom(t, g)
	divert(t, g, "/dev/null")
	errorSays(t, g.Propose(t.Context(), CreateTopic{Name: groupTopic("a")}), "cannot write")
	errorSays(t, <-failed, "cannot write")
	errorSays(t, g.Ready(), "cannot write")
	if g.State().Topic(groupTopic("a")) != nil {
		t.Fatal("a command was applied without its sync")
	}
}
