package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/weir/weir/broker"
	"github.com/weir/weir/cmd/internal/endpoint"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/fault"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
	"github.com/weir/weir/cmd/weir-chaos/internal/workload"
)

// backupPause is the time between two backups. It is short, so that most faults meet one.
const backupPause = 500 * time.Millisecond

// backups brings one backup up to date over and over while faults are injected, and keeps some of its states.
type backups struct {
	*runner
	dir string
	// kept has one in every stride of the backups taken. When it grows to twice --backups, every other one is dropped
	// and stride doubles, so they stay evenly spread over the run.
	kept          []keptBackup
	taken, stride int

	stop context.CancelFunc
	done chan error
}

type keptBackup struct {
	dir   string
	began time.Duration
}

// startBackups returns nil without --backups.
func (r *runner) startBackups(ctx context.Context) *backups {
	if r.Backups == 0 {
		return nil
	}
	b := &backups{runner: r, dir: filepath.Join(r.dir, "backups"), stride: 1, done: make(chan error, 1)}
	ctx, b.stop = context.WithCancel(ctx)
	go func() {
		var err error
		for err == nil && fault.Sleep(ctx, backupPause) == nil {
			err = b.take(ctx)
		}
		if ctx.Err() != nil {
			err = nil
		}
		b.done <- err
	}()
	return b
}

// take makes one backup. Once a node has answered it, the backup must finish in spite of any fault.
func (b *backups) take(ctx context.Context) error {
	nodes := b.cluster.Nodes()
	var addrs []string
	for i := range nodes {
		addrs = append(addrs, nodes[(b.taken+i)%len(nodes)].HTTPAddr)
	}
	e, err := endpoint.Parse(strings.Join(addrs, ","), endpoint.HTTP)
	if err != nil {
		return err
	}
	poster, reached := &endpoint.Poster{Endpoint: e}, false
	defer poster.Close()
	latest, began := filepath.Join(b.dir, "latest"), b.recorder.Now()
	_, err = broker.Backup(ctx, latest, broker.BackupOptions{
		Patience: 3 * b.Patience,
		Post: func(ctx context.Context, path string, in any) (int, []byte, error) {
			status, body, err := poster.Post(ctx, path, in)
			if !reached && err == nil {
				reached = true
			}
			return status, body, err
		},
	})
	if err != nil && !reached {
		return nil // A backup gives up at once if its first request fails.
	} else if err != nil {
		return fmt.Errorf("the backup that began at %v: %w", began, err)
	}
	if b.taken++; b.taken%b.stride != 0 {
		return nil
	}
	return b.keep(latest, began)
}

// keep links the files of the latest backup, none of which ever changes.
func (b *backups) keep(latest string, began time.Duration) error {
	kept := keptBackup{filepath.Join(b.dir, fmt.Sprint(b.taken)), began}
	files, err := os.ReadDir(latest)
	err = errors.Join(err, os.Mkdir(kept.dir, 0o700))
	for _, file := range files {
		err = errors.Join(err, os.Link(filepath.Join(latest, file.Name()), filepath.Join(kept.dir, file.Name())))
	}
	if b.kept = append(b.kept, kept); len(b.kept) < 2*b.Backups {
		return err
	}
	all := b.kept
	b.kept, b.stride = nil, 2*b.stride
	for i := 0; i < len(all); i += 2 {
		b.kept, err = append(b.kept, all[i+1]), errors.Join(err, os.RemoveAll(all[i].dir))
	}
	return err
}

// end stops taking backups.
func (b *backups) end() error {
	if b == nil {
		return nil
	}
	b.stop()
	return <-b.done
}

// restore makes a node from each of the last kept backups in turn, and reads it.
func (b *backups) restore(ctx context.Context, load *workload.Load) error {
	if b == nil {
		return nil
	}
	defer os.RemoveAll(b.dir)
	for _, kept := range b.kept[max(0, len(b.kept)-b.Backups):] {
		b.say("restoring the backup of %.1fs, one of %d", kept.began.Seconds(), b.taken)
		found, err := b.read(ctx, kept.dir, load)
		if err != nil {
			return fmt.Errorf("restore the backup that began at %v: %w", kept.began, err)
		}
		found.Began = kept.began
		b.restored = append(b.restored, found)
	}
	return nil
}

func (b *backups) read(ctx context.Context, dir string, load *workload.Load) (history.Restored, error) {
	ctx, cancel := context.WithTimeout(ctx, b.Patience+b.Duration)
	defer cancel()
	config := broker.Config{DataDir: filepath.Join(b.dir, "node")}
	defer os.RemoveAll(config.DataDir)
	if _, err := broker.Restore(ctx, dir, config, broker.RestoreOptions{}); err != nil {
		return history.Restored{}, err
	}
	node, err := broker.Start(ctx, config)
	if err != nil {
		return history.Restored{}, err
	}
	defer node.Close()
	if err := node.WaitReady(ctx); err != nil {
		return history.Restored{}, err
	}
	return load.ReadRestored(ctx, cluster.Node{
		Name:       "restored",
		PulsarAddr: strings.TrimPrefix(node.PulsarURL(), "pulsar://"),
		HTTPAddr:   strings.TrimPrefix(node.HTTPURL(), "http://"),
	})
}
