package fault

import (
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

const year = 365 * 24 * time.Hour

// skewedClock sets the time of day wrong for a topic's owner, which may start with that clock, or lose
// its topics to nodes whose clocks are right. Only that process sees it: the machine's clock is left alone.
func (f *injection) skewedClock() error {
	node, err := f.owner()
	if err != nil {
		return err
	}
	f.clockSkew = pick(f, 2*time.Second, 20*time.Second, 3*time.Minute, year) * pick[time.Duration](f, 1, -1)
	if f.clockSkew > 0 {
		f.note("its clock is %s ahead", f.clockSkew)
	} else {
		f.note("its clock is %s behind", -f.clockSkew)
	}
	run := func() error { return f.outlast(2*time.Second, 3*time.Second) }
	parts := []func() error{run}
	switch f.random.IntN(3) {
	case 0:
		f.note("it is killed, and fails over")
		parts = append(parts, func() error { return f.whileDown(node, f.served) })
	case 1:
		f.note("it starts with that clock")
		restart := func() error { return f.whileDown(node, func() error { return nil }) }
		takeBack := func() error { return f.await(func() error { return f.move(f.ctx, f.topic, node) }) }
		parts = []func() error{restart, takeBack, run}
	}
	broken := []breakage{{node, cluster.Clock}}
	return f.whileBroken(f.clockSkew.String(), broken, func() error { return inOrder(parts...) })
}
