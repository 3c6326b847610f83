package ledger

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/broker/internal/entry"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/vfs/memfs"
	"github.com/weir/weir/metadata"
)

var (
	simSeeds = flag.Uint64("sim.seeds", defaultSeeds, "how many seeds the simulation runs")
	simFirst = flag.Uint64("sim.first", 1, "the first of those seeds")
	simSeed  = flag.Uint64("sim.seed", 0, "replay this seed alone, and print its events")
)

func TestSimulation(t *testing.T) {
	first, count := *simFirst, *simSeeds
	if *simSeed != 0 {
		first, count = *simSeed, 1
	}
	defer debug.SetGCPercent(debug.SetGCPercent(1000)) // the heap is tiny, and turns over fast
	reached, failures := map[string]int{}, 0
	for seed := first; seed < first+count && failures < 5; seed++ {
		if _, failure := simulate(seed, *simSeed != 0, reached); failure != "" {
			failures++
			t.Errorf("seed %d: %s\nreplay: go test ./broker/internal/ledger -run 'TestSimulation$' -sim.seed=%d", seed, failure, seed)
		}
	}
	t.Log(reached)
	if count < 200 || t.Failed() {
		return
	}
	for _, event := range []string{"confirmed", "confirmed by a deposed owner", "takeover", "repair", "quarantine", "tail cache hit",
		"read cache hit", "power cut inside a write", "store failure", "wipe", "damage", "doubt", "full disk", "join", "removal",
		"damage to a last write", "torn end", "skip", "mended segment", "version 1", "version 2", "upgrade"} {
		if reached[event] == 0 {
			t.Errorf("no seed reached: %s", event)
		}
	}
}

func TestSimulationReplaysExactly(t *testing.T) {
	for seed := uint64(1); seed <= defaultSeeds/20; seed++ {
		a, _ := simulate(seed, false, map[string]int{})
		if b, _ := simulate(seed, false, map[string]int{}); a != b {
			t.Errorf("two runs of seed %d differ", seed)
		}
	}
}

// simulate runs one seed: faults under load, then a healed cluster that must make progress.
func simulate(seed uint64, verbose bool, reached map[string]int) (trace uint64, failure string) {
	sim := sched.NewSim(seed)
	w := &world{sim: sim, god: sim.Start(), random: rand.New(rand.NewPCG(seed, 1)), truth: metadata.NewState(),
		cut: map[[2]*simNode]bool{}, lastArrival: map[[2]*simNode]time.Time{}, verbose: verbose, reached: reached}
	defer func() {
		trace = w.trace
		switch r := recover().(type) {
		case nil:
		case simFailure:
			failure = string(r)
		default:
			failure = fmt.Sprintf("%v\n%s", r, debug.Stack())
		}
	}()
	n := w.setUp()
	n.strike()
	w.runUntil(2*time.Second, func() bool { return false })
	n.heal()
	w.checkProgress()
	w.checkRepaired()
	return
}

// nemesis injects the faults of one run.
type nemesis struct {
	*world
	faults []func()
	// victim is the only node whose disk may be harmed. It is nil if replication wouldn't survive that.
	victim *simNode
	// fewest is the number of members that the replication needs.
	fewest int
}

func (w *world) setUp() *nemesis {
	shape := pick(w, [][4]int{ // nodes, and E/Qw/Qa, which if 0 follow the number of members
		{1}, {1}, {2}, {3}, {3}, {3}, {3, 3, 3, 2}, {3, 3, 3, 2}, {3, 3, 2, 2}, {3, 2, 2, 2}, {3, 3, 3, 3},
		{3, 3, 2, 1}, {3, 2, 1, 1}, {4, 3, 3, 2}, {4, 4, 3, 2}, {5, 5, 5, 3},
	}...)
	w.config = Config{
		Replication:    metadata.Replication{Ensemble: shape[1], WriteQuorum: shape[2], AckQuorum: shape[3]},
		MaxLedgerBytes: pick[int64](w, 300, 3000, 1<<20, 1<<20), MaxLedgerAge: pick(w, 300*time.Millisecond, time.Hour, time.Hour),
		IdleAfter: pick(w, 60*time.Millisecond, time.Second), StoreTimeout: pick(w, 90*time.Millisecond, 600*time.Millisecond),
		ActiveEntries: pick(w, 3, 1000), QuarantineRatio: pick(w, -1, 0.5, 1), ReplaceAfter: pick(w, 100*time.Millisecond, time.Hour),
		SweepEvery: pick(w, 40*time.Millisecond, 200*time.Millisecond), BlockBytes: pick(w, 64, 1000, 256<<10),
	}
	w.memory = pick[int64](w, 10<<10, 100<<10, 10<<20)
	w.storeConfig = store.Config{WriteCacheBytes: pick[int64](w, 4<<10, 32<<10, 1<<20), JournalFileBytes: pick[int64](w, 64<<10, 256<<10),
		BlockBytes: pick[int64](w, 256, 4<<10), ReserveBytes: 256 << 10,
		ScrubRate: pick[int64](w, 256<<10, 8<<20), ScrubRest: pick(w, 300*time.Millisecond, 2*time.Second)}
	w.loss, w.late, w.repeat = pick(w, 0, 0.005, 0.03, 0.1), pick(w, 0, 0.02, 0.1, 0.3), pick(w, 0, 0.02, 0.1)
	w.cursed = pick(w, 0, 0, 0, 0, store.OpFence, store.OpRead, store.OpList)
	w.note("%d nodes, %+v, loss %v, late %v, repeat %v, cursed %d", shape[0], w.config, w.loss, w.late, w.repeat, w.cursed)

	var refs []metadata.LogRef
	for i := range pick(w, 1, 1, 2) {
		name := fmt.Sprintf("persistent://%s/t%d", metadata.DefaultNamespace, i)
		_ = w.commit(metadata.CreateTopic{Name: name}) // the history checks that it exists
		for _, kind := range []metadata.LogKind{metadata.MessageLog, metadata.StateLog}[:pick(w, 1, 1, 2)] {
			refs = append(refs, metadata.LogRef{Topic: name, Incarnation: w.truth.Topic(name).Incarnation, Kind: kind})
		}
	}
	for _, ref := range refs {
		w.logs = append(w.logs, &history{world: w, ref: ref, written: map[uint64]entry.Entry{}, trims: w.chance(0.4)})
	}
	for range shape[0] {
		p := w.join().up
		_ = w.commit(p.registration()) // can't be refused
	}
	history := pick(w, "version 1", "version 2", "version 2", "upgrade")
	w.reached[history]++
	switch history {
	case "version 2":
		w.upgrade()
	case "upgrade":
		w.god.AfterFunc(w.upTo(1500*time.Millisecond), w.upgrade)
	}
	w.assignAll()

	n := &nemesis{world: w, fewest: max(shape[3], min(shape[0], 2))}
	all := []func(){n.depose, n.depose, n.move, n.crashOne, n.crashAll, n.cutInWrite, n.cutInWrite, n.failSync,
		n.cutInBurst, n.cutInBurst,
		n.partition, n.partition, n.pause, n.loseLeader, n.fillDisk, n.grow, n.shrink}
	if shape[3] >= 2 || (shape[3] == 0 && shape[0] >= 2) {
		n.victim = pick(w, w.nodes...)
		all = append(all, n.wipe, n.wipe, n.damage, n.damage, n.damageLastWrite, n.damageLastWrite)
	}
	// A run has only some kinds of fault, so that each gets runs in which little else hides it.
	keep := pick(w, 0.05, 0.15, 0.4, 1)
	n.faults = append(slices.DeleteFunc(all, func(func()) bool { return !w.chance(keep) }), n.move, n.depose)
	return n
}

func (w *world) upgrade() {
	if err := w.commit(metadata.RaiseVersion{Version: 2}); err != nil {
		w.failf("can't upgrade: %v", err)
	}
}

func (w *world) join() *simNode {
	n := &simNode{w: w, name: fmt.Sprint("n", len(w.nodes)+1), disk: memfs.New(w.random.Uint64())}
	w.nodes = append(w.nodes, n)
	n.restart()
	return n
}

func (n *simNode) restart() {
	if n.up != nil || n.removed {
		return
	}
	err := n.start()
	switch {
	case err == nil:
		if all, some, _ := n.up.store.Doubts(); all || len(some) > 0 {
			if n.w.reached["doubt"]++; !n.harmed {
				n.w.failf("%s is in doubt though its disk was never damaged", n.name)
			}
		}
	case n.harmed:
		n.w.note("%s is wiped, since it can't start: %v", n.name, err)
		n.disk = memfs.New(n.w.random.Uint64())
		n.restart()
	case n.full:
		n.w.god.AfterFunc(100*time.Millisecond, n.restart)
	default:
		n.w.failf("%s can't start: %v", n.name, err)
	}
}

func (w *world) assign(topic string, to *simNode) {
	bundle, _ := w.truth.BundleOf(topic)
	_ = w.commit(metadata.AssignBundles{Assignments: []metadata.Assignment{{Namespace: metadata.DefaultNamespace, Bundle: bundle, To: to.name}}}) // never refused
}

func (w *world) assignAll() {
	active := slices.DeleteFunc(w.truth.Nodes(), func(m *metadata.Node) bool { return m.State != metadata.Active })
	for _, h := range w.logs {
		w.assign(h.ref.Topic, w.node(pick(w, active...).Name))
	}
}

func (w *world) member() *simNode { return w.node(pick(w, w.truth.Nodes()...).Name) }

func (n *nemesis) strike() {
	n.god.AfterFunc(n.upTo(pick(n.world, 30*time.Millisecond, 300*time.Millisecond)), func() {
		if !n.healed {
			pick(n.world, n.faults...)()
			n.strike()
		}
	})
}

// awhile undoes a fault after some time.
func (n *nemesis) awhile(undo func()) {
	n.god.AfterFunc(n.upTo(pick(n.world, 100*time.Millisecond, 700*time.Millisecond)), undo)
}

func (n *nemesis) move() { n.assign(pick(n.world, n.logs...).ref.Topic, n.member()) }

// depose gives a bundle away behind its owner's back, so that two owners are at work.
func (n *nemesis) depose() {
	topic := pick(n.world, n.logs...).ref.Topic
	bundle, _ := n.truth.BundleOf(topic)
	next := n.member()
	if bundle.Owner == "" || bundle.Owner == next.name {
		return
	}
	old := n.node(bundle.Owner)
	old.offMetadata = true
	n.god.AfterFunc(100*time.Millisecond+n.upTo(600*time.Millisecond), func() { old.offMetadata, old.sluggish, old.quiet = false, false, false })
	switch dice := n.random.IntN(4); {
	case dice == 0:
		// Each of the two has its own quorum, and they meet at a third store.
		n.sever(next, old)
		n.sever(old, next)
	case dice > 1 && old.up != nil:
		// The old owner's last entries are on their way while the new one takes over, and a third store misses its fence.
		old.sluggish, old.quiet = true, true
		if i := slices.IndexFunc(n.nodes, func(third *simNode) bool { return third != old && third != next }); i >= 0 {
			n.nodes[i].deaf = true
			n.god.AfterFunc(300*time.Millisecond, func() { n.nodes[i].deaf = false })
		}
		for _, c := range old.up.clients {
			if c.log != nil && !c.busy {
				c.append(func() {})
			}
		}
	}
	n.assign(topic, next)
}

func (n *nemesis) sever(from, to *simNode) {
	link := [2]*simNode{from, to}
	n.note("cut %s from %s", from.name, to.name)
	n.cut[link] = true
	n.awhile(func() { delete(n.cut, link) })
}

func (n *nemesis) partition() {
	for range pick(n.world, 1, 2, 4) {
		n.sever(n.member(), n.member())
	}
}

func (n *nemesis) crashOne() {
	if n.member().crash(n.chance(0.7)); n.chance(0.5) {
		n.move()
	}
}

func (n *nemesis) crashAll() {
	for _, node := range n.nodes {
		node.crash(true)
	}
}

func (n *nemesis) cutInWrite() {
	at := 1 + n.random.IntN(6)
	for _, node := range pick(n.world, n.nodes, []*simNode{n.member()}) {
		if node.up != nil {
			node.disk.CutAt(at)
		}
	}
}

// cutInBurst cuts the power of every node during a write of several entries, which often leaves it torn.
func (n *nemesis) cutInBurst() {
	for _, node := range n.nodes {
		if node.up == nil {
			continue
		}
		for _, c := range node.up.clients {
			for i := 0; i < 16 && c.log != nil && !c.busy; i++ {
				c.append(func() {})
			}
		}
		node.disk.CutAt(2)
	}
}

func (n *nemesis) failSync() {
	if node := n.member(); node.up != nil {
		node.disk.FailNextSync(syscall.EIO)
	}
}

func (n *nemesis) pause() {
	if node := n.member(); node.up != nil {
		n.note("%s pauses", node.name)
		node.up.sched.Pause(n.upTo(700 * time.Millisecond))
	}
}

func (n *nemesis) loseLeader() {
	n.noLeader = true
	n.awhile(func() { n.noLeader = false })
}

func (n *nemesis) fillDisk() {
	node := n.member()
	n.reached["full disk"]++
	n.note("%s runs out of disk", node.name)
	node.full = true
	node.disk.SetCapacity(node.disk.Used() + pick[int64](n.world, 0, 50<<10, 200<<10))
	n.awhile(node.freeDisk)
}

func (n *simNode) freeDisk() {
	n.full = false
	n.disk.SetCapacity(1 << 40)
}

func (n *nemesis) wipe() {
	n.reached["wipe"]++
	n.note("%s is wiped", n.victim.name)
	n.victim.crash(true)
	n.victim.disk = memfs.New(n.random.Uint64())
	if n.chance(0.5) {
		n.move()
	}
}

// damage truncates a file, flips a bit or makes a block unreadable. It spares the journal's very last
// write, which damageLastWrite is for: a trial write goes first, and the byte must be older than that.
func (n *nemesis) damage() {
	victim, p := n.victim, n.victim.up
	if p == nil {
		return
	}
	files := victim.disk.Files()
	path := pick(n.world, pick(n.world, files...), files[len(files)-1]) // The last is the newest segment, if there is one.
	at := n.random.Int64N(min(victim.disk.Size(path), pick[int64](n.world, 32<<10, 1<<20)) + 1)
	at = pick(n.world, at, at&^4095+n.random.Int64N(100)) // journal groups are mostly padding, so aim at their starts too
	before := readFile(victim.disk, path)
	p.store.Do(store.Request{Op: store.OpProbe, Store: p.store.Identity(), Reserve: true}, func(r store.Response) {
		after := readFile(victim.disk, path)
		if r.Status != store.OK || n.healed || at >= int64(min(len(before), len(after))) || !bytes.Equal(before[at&^4095:at+1], after[at&^4095:at+1]) {
			return
		}
		n.reached["damage"]++
		victim.harmed = true
		kind := pick(n.world, "truncated", "unreadable", "flipped", "flipped", "flipped")
		n.note("%s is %s at byte %d of %s", victim.name, kind, at, path)
		switch kind {
		case "truncated":
			victim.disk.Truncate(path, at)
		case "unreadable":
			victim.disk.BreakBlock(path, at)
		default:
			victim.disk.FlipBit(path, 8*at)
		}
		if kind == "truncated" || n.chance(0.6) {
			victim.crash(false)
		}
	})
}

// damageLastWrite has an entry confirmed, if it can without one of the other stores, and then harms
// the victim's last write.
func (n *nemesis) damageLastWrite() {
	for _, owner := range n.nodes {
		if owner.up == nil {
			continue
		}
		for _, c := range owner.up.clients {
			if c.log == nil || c.busy {
				continue
			}
			var bypassed *simNode
			if i := slices.IndexFunc(n.nodes, func(o *simNode) bool { return o != owner && o != n.victim }); i >= 0 && n.chance(0.7) {
				bypassed = n.nodes[i]
				n.sever(owner, bypassed)
			}
			if c.append(func() { n.god.AfterFunc(0, func() { n.flipLastWrite(bypassed) }) }) {
				return
			}
		}
	}
	n.flipLastWrite(nil)
}

// flipLastWrite stops the victim and flips a bit in its journal's last group, which it may have
// acknowledged. Only format 2 covers that. Often the stores that may have a copy stop too, and come back
// later, so that a takeover hears first from the damaged store and the one that was bypassed.
func (n *nemesis) flipLastWrite(bypassed *simNode) {
	victim := n.victim
	if n.healed || victim.up == nil || victim.up.store.Stats().Format < store.Format2 {
		return
	}
	path, offset, length := lastGroup(victim.disk)
	if path == "" {
		return
	}
	at := offset + n.random.Int64N(length)
	n.reached["damage to a last write"]++
	n.note("%s is flipped at byte %d of %s, in its last write", victim.name, at, path)
	victim.harmed = true
	victim.crash(false)
	victim.disk.FlipBit(path, 8*at)
	if n.chance(0.7) {
		for _, other := range n.nodes {
			if other != victim && other != bypassed {
				other.crash(true)
				n.sever(victim, other)
			}
		}
		victim.restart()
		for _, h := range n.logs {
			if n.truth.Node(victim.name) != nil {
				n.assign(h.ref.Topic, victim)
			}
		}
	}
}

// lastGroup finds the newest group of a journal by the generation and the offset in its head. The
// length covers the head and the records.
func lastGroup(disk *memfs.FS) (path string, offset, length int64) {
	var newest uint64
	for _, name := range []string{"/data/journal/journal-0", "/data/journal/journal-1"} {
		data := readFile(disk, name)
		for at := 4096; at+48 <= len(data); at += 4096 {
			head, le := data[at:], binary.LittleEndian
			if generation := le.Uint64(head[8:]); le.Uint64(head[16:]) == uint64(at) && generation >= newest {
				newest, path, offset, length = generation, name, int64(at), 48+int64(le.Uint32(head[36:]))
			}
		}
	}
	return path, offset, min(length, 1<<16)
}

func (n *nemesis) grow() {
	if len(n.nodes) < 4 {
		n.reached["join"]++
		n.join()
	}
}

// shrink has a node leave, and removes it once no ledger names it.
func (n *nemesis) shrink() {
	staying := slices.DeleteFunc(n.truth.Nodes(), func(m *metadata.Node) bool { return m.State == metadata.Leaving })
	if len(staying) <= n.fewest {
		return
	}
	m := pick(n.world, staying...)
	_ = n.commit(metadata.SetNodeState{Name: m.Name, Boot: m.Boot, State: metadata.Leaving}) // its boot is current
	var remove func()
	remove = func() {
		node, identity := n.node(m.Name), n.truth.Node(m.Name).Store
		topics, _ := n.truth.LedgerHolders()
		busy := slices.ContainsFunc(topics, func(t *metadata.Topic) bool { return t.Messages.Pending+t.State.Pending != 0 })
		for _, g := range ledgersOf(topics) {
			busy = busy || slotOf(g, identity) >= 0
		}
		if busy {
			n.god.AfterFunc(100*time.Millisecond, remove)
			return
		}
		n.reached["removal"]++
		node.removed = true
		node.crash(true)
		_ = n.commit(metadata.RemoveNode{Name: m.Name, Store: identity}) // never refused
		n.assignAll()
	}
	n.god.AfterFunc(100*time.Millisecond, remove)
}

func (n *nemesis) heal() {
	n.note("heal")
	n.healed, n.loss, n.late, n.repeat, n.cursed = true, 0, 0, 0, 0
	for _, node := range n.nodes {
		if node.up != nil {
			node.up.passesAtHealing = node.up.store.Stats().ScrubPasses
		}
	}
	if n.chance(0.3) {
		n.crashAll()
	}
}

func (w *world) checkProgress() {
	if !w.runUntil(30*time.Second, func() bool { return !slices.ContainsFunc(w.logs, func(h *history) bool { return !h.verified }) }) {
		w.failf("no progress after the healing")
	}
}

// checkRepaired waits until the cluster is at rest, and checks that every store holds what metadata
// says. That includes the copies that were damaged and that nobody has read: the scrub must have found them.
func (w *world) checkRepaired() {
	var unrest string
	if !w.runUntil(3*time.Minute, func() bool { unrest = w.unrest(); return unrest == "" }) {
		w.failf("the cluster doesn't come to rest: %s", unrest)
	}
	var p *simProcess
	for _, n := range w.nodes {
		if n.up != nil {
			w.tally(n.up)
			p = n.up
		}
	}
	p.catchUp(len(w.commands))
	for _, h := range w.logs {
		log, _, _ := w.truth.Log(h.ref)
		for _, g := range log.Ledgers {
			y := p.manager.tracker.layoutOf(&g)
			for slot, s := range y.stores {
				node := w.node(s.node)
				server, answered := node.up, false
				if server == nil {
					continue
				}
				server.store.Do(store.Request{Op: store.OpList, Store: s.identity, Ledger: g.ID}, func(r store.Response) {
					answered = true
					for index := y.nextAt(slot, 0); index < g.Entries && r.Status == store.OK; index = y.nextAt(slot, index+1) {
						if !holds(r.Held, index) {
							w.failf("%s lacks entry %d of ledger %d, which counts as replicated", s, index, g.ID)
						}
					}
				})
				for !answered && node.up == server && w.sim.Step() {
				}
			}
		}
	}
}

// unrest names what is yet to be sealed, repaired or given back.
func (w *world) unrest() string {
	members := map[string]*metadata.Node{}
	for _, m := range w.truth.Nodes() {
		p := w.node(m.Name).up
		switch members[m.Store] = m; {
		case p == nil || p.store.Identity() != m.Store || m.State == metadata.Leaving:
			return m.Name + " is down or leaving"
		case p.store.Health().InDoubt:
			return m.Name + " is in doubt"
		case p.store.Stats().TornLedgers+p.store.Stats().DamagedSegments > 0:
			return m.Name + " has torn ledgers or damaged segments"
		case int(p.store.Stats().Format) != w.truth.Version():
			return m.Name + " doesn't write the cluster's format"
		case p.harmed && p.store.Stats().ScrubPasses < p.passesAtHealing+2: // The first may have begun before the damage.
			return m.Name + " has yet to be scrubbed"
		case p.memory.Publishes.Used()+p.memory.State.Used()+p.manager.Stats().TailBytes != 0:
			return m.Name + " holds memory"
		}
		for _, s := range p.manager.tracker.members {
			for _, lag := range s.lag {
				if lag.Load() != 0 {
					return m.Name + " counts lag"
				}
			}
		}
	}
	wanted := min(len(members), 3)
	if r := w.config.Replication; r.WriteQuorum != 0 {
		wanted = min(len(members), r.WriteQuorum)
	}
	for _, h := range w.logs {
		log, _, _ := w.truth.Log(h.ref)
		for _, g := range log.Ledgers {
			if !g.Sealed || g.Suspect || g.Unchecked > 0 || g.WriteQuorum < wanted ||
				slices.ContainsFunc(g.Stores, func(identity string) bool { return members[identity] == nil }) {
				return fmt.Sprintf("ledger %+v", g)
			}
		}
	}
	return ""
}
