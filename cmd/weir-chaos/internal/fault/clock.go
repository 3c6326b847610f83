package fault

import (
	"time"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

const year = 365 * 24 * time.Hour

// skewedClock gives a topic's owner a wrong time of day. In two variants, the owner also restarts with that clock, or
// fails over to nodes whose clocks are right. Only that process is affected: the machine's clock is left alone.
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
	run := func() error { return f.holdUntilWritable(2*time.Second, 3*time.Second) }
	parts := []func() error{run}
	switch f.random.IntN(3) {
	case 0:
		f.note("it is killed, and fails over")
		parts = append(parts, func() error { return f.whileDown(node, f.waitUntilWritable) })
	case 1:
		f.note("it starts with that clock")
		restart := func() error { return f.whileDown(node, func() error { return nil }) }
		takeBack := func() error { return f.retry(func() error { return f.move(f.ctx, f.topic, node) }) }
		parts = []func() error{restart, takeBack, run}
	}
	broken := []brokenComponent{{node, cluster.Clock}}
	return f.whileBroken(f.clockSkew.String(), broken, func() error { return inOrder(parts...) })
}
