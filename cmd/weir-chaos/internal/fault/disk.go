package fault

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

const (
	// This range is the header of Raft's file, where any flipped bit is damage. Much of the rest is free pages.
	raftHeaderFrom, raftHeaderTo = 16, 80
	flipsPerFile                 = 3
)

// refusal matches the last log line of a node that refuses to start because of its files.
var refusal = regexp.MustCompile(`^weir: .*(damaged|missing).*\n$`)

// slowDisk makes a store's syncs slow, or stalls them past the time that a writer waits for a store.
func (f *injection) slowDisk() error {
	f.note("%s", cluster.Name(f.Node))
	return f.slow(f.Node, pick(f, 200*time.Millisecond, time.Minute), cluster.StoreDisk)
}

// slowRaft makes a node's whole disk slow, or stalls it: Raft's file and the store's.
func (f *injection) slowRaft() error {
	f.note("%s", cluster.Name(f.Node))
	return f.slow(f.Node, pick(f, 200*time.Millisecond, time.Second, time.Minute), cluster.RaftDisk, cluster.StoreDisk)
}

// slowLeader slows the leader's Raft file. If its store is slow too, writers try to move their ledgers off that
// store just when every change to the metadata is slow.
func (f *injection) slowLeader() error {
	node, err := f.leader()
	if err != nil {
		return err
	}
	disks := []cluster.Component{cluster.RaftDisk, cluster.StoreDisk}[:pick(f, 1, 2, 2)]
	return f.slow(node, pick(f, 300*time.Millisecond, time.Second, time.Minute), disks...)
}

func (f *injection) slow(node int, delay time.Duration, disks ...cluster.Component) error {
	var broken []brokenComponent
	for _, disk := range disks {
		f.note("each sync of %s takes %s", disk, delay)
		broken = append(broken, brokenComponent{node, disk})
	}
	return f.whileBroken(delay.String(), broken, func() error {
		return f.holdUntilWritable(pastLiveness, pastLiveness+time.Second)
	})
}

// fullDisk fills one disk, which the cluster must work around, or two, which makes publishes wait.
func (f *injection) fullDisk() error {
	broken := []brokenComponent{{f.Node, cluster.StoreDisk}, {next(f.Node), cluster.StoreDisk}}[:pick(f, 1, 2)]
	for _, b := range broken {
		f.note("%s", cluster.Name(b.node))
	}
	return f.whileBroken("full", broken, func() error {
		isLow := func(s cluster.Status) bool { return s.Member(f.Node).LowDisk }
		if err := f.waitForStatus(next(f.Node), "the disk is low", isLow); err != nil {
			return err
		} else if len(broken) == 1 {
			return f.holdUntilWritable(2*time.Second, 3*time.Second)
		}
		return f.hold(2*time.Second, 3*time.Second)
	})
}

func (f *injection) wipe() error {
	f.note("%s", cluster.Name(f.Node))
	before, err := f.Admins[f.Node].Status(f.ctx)
	if err != nil {
		return err
	}
	err = f.whileDown(f.Node, func() error {
		return errors.Join(f.Cluster.Wipe(f.ctx, f.Node), f.hold(0, time.Second))
	})
	if err != nil {
		return err
	}
	return f.waitForStatus(next(f.Node), "the node has a new store", func(s cluster.Status) bool {
		return s.Member(f.Node).Store != before.Member(f.Node).Store
	})
}

func (f *injection) flipStore() error     { return f.damage(f.storeFiles, flip) }
func (f *injection) truncateStore() error { return f.damage(f.storeFiles, truncate) }
func (f *injection) truncateRaft() error  { return f.damage(raftFiles, truncate) }

func (f *injection) flipRaft() error {
	return f.damage(raftFiles, func(random *rand.Rand, data []byte) []byte {
		data[raftHeaderFrom+random.IntN(raftHeaderTo-raftHeaderFrom)] ^= 1 << random.IntN(8)
		return flip(random, data)
	})
}

func raftFiles(fs.FS) []string { return []string{cluster.RaftFile} }

// storeFiles picks the journal, the segments, or both and a copy of the manifest.
func (f *injection) storeFiles(dir fs.FS) []string {
	journal, _ := fs.Glob(dir, "journal/journal-*")
	segments, _ := fs.Glob(dir, "segments/*.seg")
	switch choice := f.random.IntN(3); {
	case choice == 0:
		return journal
	case choice == 1 && len(segments) > 0:
		return segments
	}
	return slices.Concat(journal, segments, []string{fmt.Sprint("manifest-", f.random.IntN(2))})
}

// usedOffset picks a byte that isn't zero, because padding and unused space are zeros.
func usedOffset(random *rand.Rand, data []byte) int {
	for {
		if offset := random.IntN(len(data)); data[offset] != 0 {
			return offset
		}
	}
}

func flip(random *rand.Rand, data []byte) []byte {
	for range flipsPerFile {
		data[usedOffset(random, data)] ^= 1 << random.IntN(8)
	}
	return data
}

func truncate(random *rand.Rand, data []byte) []byte { return data[:usedOffset(random, data)] }

// damage edits the files of a killed node. If the node then refuses to start, and says that they
// are the cause, it is wiped as an operator would do.
func (f *injection) damage(choose func(fs.FS) []string, edit func(*rand.Rand, []byte) []byte) error {
	server := f.processes().Server(f.Node)
	err := f.whileDown(f.Node, func() error {
		var edited []string
		for _, name := range choose(os.DirFS(server.DataDir)) {
			path := filepath.Join(server.DataDir, name)
			data, err := os.ReadFile(path)
			if err != nil {
				return err
			} else if len(data)-bytes.Count(data, []byte{0}) <= flipsPerFile {
				continue
			}
			if err := os.WriteFile(path, edit(f.random, data), 0o644); err != nil {
				return err
			}
			edited = append(edited, name)
		}
		if len(edited) == 0 {
			return errors.New("found no file to damage")
		}
		f.note("%d of the files of %s, %s first", len(edited), server.Name, edited[0])
		return nil
	})
	if err != nil {
		return err
	}
	err = server.WaitReady(f.ctx)
	if err == nil || server.Running() {
		return err
	}
	log, _ := os.ReadFile(server.LogFile)
	if !refusal.Match(log[bytes.LastIndex(log, []byte("\nweir: "))+1:]) {
		return err
	}
	f.note("it refused to start, and was wiped")
	return errors.Join(f.Cluster.Wipe(f.ctx, f.Node), f.Cluster.Start(f.ctx, f.Node))
}
