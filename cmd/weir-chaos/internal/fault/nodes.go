package fault

import (
	"errors"
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// whileDown kills a node, calls meanwhile, and starts the node again even if that fails.
func (f *injection) whileDown(node int, meanwhile func() error) error {
	if err := f.Cluster.Kill(f.ctx, node); err != nil {
		return err
	}
	return errors.Join(meanwhile(), f.Cluster.Start(f.ctx, node))
}

func (f *injection) killOwner() error  { return f.kill(f.owner) }
func (f *injection) killLeader() error { return f.kill(f.leader) }

// kill restarts the node either at once, in the middle of the failover, or only after the failover.
func (f *injection) kill(choose func() (int, error)) error {
	node, err := choose()
	if err != nil {
		return err
	}
	return f.whileDown(node, func() error {
		if f.random.IntN(3) == 0 {
			f.note("back at once")
			return f.hold(0, 700*time.Millisecond)
		}
		return f.holdUntilWritable(500*time.Millisecond, 2*time.Second)
	})
}

func (f *injection) killAll() error {
	rounds := 1 + f.random.IntN(2)
	f.note("%s", []string{"once", "and again while they recover"}[rounds-1])
	for round := range rounds {
		var err error
		if round > 0 {
			err = f.hold(100*time.Millisecond, 1500*time.Millisecond)
		}
		for _, node := range f.random.Perm(cluster.Size) {
			err = errors.Join(err, f.Cluster.Kill(f.ctx, node))
		}
		for _, node := range f.random.Perm(cluster.Size) {
			err = errors.Join(err, f.Cluster.Start(f.ctx, node))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// pause stops an owner until another node has written to its topics. It then resumes, with old publishes still
// waiting in its sockets.
func (f *injection) pause() error {
	node, err := f.owner()
	if err != nil {
		return err
	}
	if err := f.Cluster.Pause(f.ctx, node, true); err != nil {
		return err
	}
	err = inOrder(func() error { return f.waitForFailover(node) }, f.waitUntilWritable)
	if err == nil && f.random.IntN(2) == 0 {
		f.note("%s is killed as it wakes", cluster.Name(next(node)))
		return f.whileDown(next(node), func() error {
			return errors.Join(f.Cluster.Pause(f.ctx, node, false), f.hold(0, time.Second))
		})
	}
	return errors.Join(err, f.Cluster.Pause(f.ctx, node, false))
}

func (f *injection) rollingRestart() error {
	for _, node := range f.random.Perm(cluster.Size) {
		f.note("%s", cluster.Name(node))
		err := errors.Join(f.Cluster.Stop(f.ctx, node), f.Cluster.Start(f.ctx, node))
		if err == nil {
			err = f.waitUntilReady(node)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// membership adds a fourth node, has it write, and removes it while another node is killed.
func (f *injection) membership() error {
	p, spare := f.processes(), cluster.Name(cluster.Spare)
	f.note("%s joins, takes %s, and is removed while %s is killed", spare, f.topic, cluster.Name(f.Node))
	removed := make(chan error, 1)
	remove := func() error {
		admin := f.Admins[next(f.Node)]
		if status, err := admin.Status(f.ctx); err != nil || status.Member(cluster.Spare).Name == "" {
			return err
		}
		return admin.RemoveNode(f.ctx, cluster.Spare)
	}
	defer p.Server(cluster.Spare).Kill()
	return inOrder(
		func() error { return errors.Join(p.Wipe(f.ctx, cluster.Spare), p.Start(f.ctx, cluster.Spare)) },
		func() error { return p.Server(cluster.Spare).WaitReady(f.ctx) },
		func() error { return f.retry(func() error { return f.move(f.ctx, f.topic, cluster.Spare) }) },
		func() error { return f.holdUntilWritable(300*time.Millisecond, time.Second) },
		func() error {
			go func() { removed <- f.retry(remove) }()
			return f.hold(0, 500*time.Millisecond)
		},
		func() error { return f.whileDown(f.Node, func() error { return f.hold(0, time.Second) }) },
		func() error { return <-removed },
		func() error {
			return f.waitForStatus(f.Node, spare+" is gone", func(s cluster.Status) bool {
				return len(s.Nodes) == cluster.Size
			})
		},
	)
}
