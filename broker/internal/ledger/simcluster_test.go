package ledger

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/broker/internal/budget"
	"github.com/weir/weir/broker/internal/sched"
	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/vfs/memfs"
	"github.com/weir/weir/metadata"
)

// This file is the simulated world: nodes of real ledger and store code, and the network, the
// disks and the consensus between them.

const simTimeout = 400 * time.Millisecond

var errSimTimeout = errors.New("timed out")

type world struct {
	sim    *sched.Sim
	god    *sched.Process // never killed or paused
	random *rand.Rand
	// config and storeConfig hold this run's sizes, and memory its limit.
	config      Config
	storeConfig store.Config
	memory      int64
	nodes       []*simNode

	// truth is the state after every committed command.
	truth    *metadata.State
	commands []metadata.Command
	noLeader bool

	// The chances that a message or a proposal is lost, is late, or is repeated.
	loss, late, repeat float64
	// cursed is a kind of request that is often lost, which opens the races that need just that.
	cursed      store.Op
	cut         map[[2]*simNode]bool
	lastArrival map[[2]*simNode]time.Time

	logs    []*history
	healed  bool
	trace   uint64
	verbose bool
	reached map[string]int
}

type simNode struct {
	w    *world
	name string
	disk *memfs.FS
	// up is the running process, or nil.
	up      *simProcess
	boots   uint64
	removed bool
	// harmed says that bytes of its disk were changed, and full that the disk has no room.
	harmed, full bool
	// offMetadata cuts the node off from consensus. It goes on with its stale replica.
	offMetadata bool
	// sluggish holds back the adds that it sends and the reads that it is sent.
	sluggish bool
	// quiet stops its clients, so that no new add tells it of a fence.
	quiet bool
	// deaf loses the fences that are sent to it.
	deaf bool
}

// simProcess is one start of a node. It is the Stores and the Metadata of its manager.
type simProcess struct {
	*simNode
	sched   *sched.Process
	boot    uint64
	store   *store.Store
	manager *Manager
	memory  *budget.Plan
	replica *metadata.State
	applied int
	clients []*client
	// passesAtHealing is the scrub's count when the faults ended.
	passesAtHealing uint64
}

type simFailure string

func (w *world) failf(format string, args ...any) {
	panic(simFailure(fmt.Sprintf(format, args...)))
}

// note adds an event to the trace by which two runs are compared.
func (w *world) note(format string, args ...any) {
	line := w.sim.Now().Format("04:05.000000 ") + fmt.Sprintf(format, args...)
	h := fnv.New64a()
	h.Write(binary.LittleEndian.AppendUint64([]byte(line), w.trace))
	w.trace = h.Sum64()
	if w.verbose {
		fmt.Println(line)
	}
}

func (w *world) chance(p float64) bool { return w.random.Float64() < p }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.random.Int64N(int64(d))) }

func pick[T any](w *world, choices ...T) T { return choices[w.random.IntN(len(choices))] }

// runUntil runs the world until a condition holds, and reports whether it did so in time.
func (w *world) runUntil(limit time.Duration, condition func() bool) bool {
	for deadline, nextLook := w.sim.Now().Add(limit), w.sim.Now(); w.sim.Now().Before(deadline) && w.sim.Step(); {
		for _, n := range w.nodes {
			if n.up != nil && n.disk.Down() {
				w.reached["power cut inside a write"]++
				n.crash(true)
			}
		}
		if !w.sim.Now().Before(nextLook) {
			if condition() {
				return true
			}
			nextLook = w.sim.Now().Add(5 * time.Millisecond)
		}
	}
	return false
}

// start boots a node, and fails if its store doesn't open.
func (n *simNode) start() error {
	w := n.w
	n.boots++
	p := &simProcess{simNode: n, sched: w.sim.Start(), boot: n.boots, replica: metadata.NewState(), memory: budget.Divide(w.memory)}
	p.sched.Jitter = pick(w, 20*time.Microsecond, 500*time.Microsecond, 3*time.Millisecond)
	p.sched.Skew = w.upTo(time.Second)
	log := zap.NewNop()
	if w.verbose {
		log = zap.NewExample().Named(n.name)
	}
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], w.random.Uint64())
	sc := w.storeConfig
	sc.FS, sc.Sched, sc.Rand, sc.Dir, sc.Log = n.disk, p.sched, rand.NewChaCha8(seed), "/data", log
	sc.OnFailure = func(err error) {
		w.god.AfterFunc(w.upTo(20*time.Millisecond), func() {
			if n.up == p {
				w.reached["store failure"]++
				w.note("%s stops: %v", n.name, err)
				n.crash(w.chance(0.5))
			}
		})
	}
	var err error
	if p.store, err = store.Open(sc); err != nil {
		p.sched.Kill()
		n.disk = n.disk.Kill()
		return err
	}
	w.note("%s starts as %s", n.name, p.store.Identity())
	// Like Raft after a restart, the replica holds only an old snapshot.
	p.catchUp(w.random.IntN(len(w.commands) + 1))
	c := w.config
	c.Local, c.Stores, c.Metadata, c.Peers, c.Memory, c.Sched, c.Log = p.store, p, p, p.peer, p.memory, p.sched, log
	c.Seed = w.random.Uint64() | 1
	p.manager = newManager(c, &forgetfulCache{w: w, keep: pick(w, 0, 0.5, 1), blocks: map[blockKey]*block{}})
	n.up = p
	p.register()
	p.follow()
	return nil
}

func (p *simProcess) registration() metadata.RegisterNode {
	return metadata.RegisterNode{Node: metadata.Node{Name: p.name, Store: p.store.Identity(), Boot: p.boot, MaxVersion: 2}}
}

func (p *simProcess) register() {
	p.Propose(p.registration(), func(err error) {
		if err != nil {
			p.register()
			return
		}
		for _, h := range p.w.logs {
			c := &client{simProcess: p, history: h}
			p.clients = append(p.clients, c)
			c.act()
		}
	})
}

// crash ends a node's process. It restarts by itself.
func (n *simNode) crash(powerCut bool) {
	if n.up == nil {
		return
	}
	w := n.w
	w.note("%s crashes, power cut %v", n.name, powerCut)
	w.tally(n.up)
	n.up.sched.Kill()
	if n.up = nil; powerCut {
		n.disk = n.disk.PowerCut()
	} else {
		n.disk = n.disk.Kill()
	}
	w.god.AfterFunc(w.upTo(pick(w, 20*time.Millisecond, 200*time.Millisecond, time.Second)), n.restart)
}

func (w *world) tally(p *simProcess) {
	s := p.manager.Stats()
	w.reached["takeover"] += int(s.Takeovers)
	w.reached["torn end"] += int(s.TornTakeovers)
	w.reached["mended segment"] += int(p.store.Stats().Mends)
	if format := p.store.Stats().Format; int(format) > w.truth.Version() {
		w.failf("%s writes format %d at cluster version %d", p.name, format, w.truth.Version())
	}
	w.reached["repair"] += int(s.RepairedLedgers)
	w.reached["quarantine"] += int(s.Quarantines)
	w.reached["tail cache hit"] += int(s.TailHits)
	w.reached["read cache hit"] += int(s.CacheHits)
}

func (p *simProcess) peer(name string) PeerHealth {
	n := p.w.node(name)
	if n.up == nil || p.w.cut[[2]*simNode{n, p.simNode}] {
		// Heartbeats are missed only some of the time, so that writers meet dead stores.
		return PeerHealth{Alive: !n.removed && p.w.sim.Now().UnixMilli()/300%3 == 0, Boot: n.boots}
	}
	health := n.up.store.Health()
	return PeerHealth{Alive: true, LowDisk: health.LowDisk, InDoubt: health.InDoubt, Boot: n.boots}
}

func (w *world) node(name string) *simNode {
	for _, n := range w.nodes {
		if n.name == name {
			return n
		}
	}
	panic("no node " + name)
}

// carry delivers a message: mostly soon and in order, but maybe late, twice or never.
func (w *world) carry(from, to *simNode, deliver func()) {
	link := [2]*simNode{from, to}
	if w.cut[link] || w.chance(w.loss) {
		return
	}
	if w.chance(w.repeat) {
		w.god.AfterFunc(w.upTo(2*simTimeout), deliver)
	}
	if w.chance(w.late) {
		w.god.AfterFunc(w.upTo(pick(w, simTimeout/20, simTimeout/4, 2*simTimeout)), deliver)
		return
	}
	at := w.sim.Now().Add(w.upTo(time.Millisecond))
	if at.Before(w.lastArrival[link]) {
		at = w.lastArrival[link]
	}
	w.lastArrival[link] = at
	w.god.AfterFunc(at.Sub(w.sim.Now()), deliver)
}

// once returns a function that passes its first result to done, in the process. If none comes, done gets timedOut.
func once[T any](p *simProcess, timedOut T, done func(T)) func(T) {
	timer := p.sched.AfterFunc(simTimeout, func() { done(timedOut) })
	return func(result T) {
		if timer.Stop() {
			p.sched.AfterFunc(0, func() { done(result) })
		}
	}
}

// Do implements Stores.
func (p *simProcess) Do(name string, req store.Request, done func(store.Response)) {
	w, to := p.w, p.w.node(name)
	answer := once(p, store.Response{Status: store.Failed, Err: errSimTimeout}, done)
	deliver := func() {
		server := to.up
		if server == nil {
			answer(store.Response{Status: store.Failed, Err: errors.New("connection refused")})
			return
		}
		server.sched.AfterFunc(0, func() {
			server.store.Do(req, func(r store.Response) {
				if w.truth.Version() == 1 && (req.Format > store.Format1 || r.Status == store.Torn) {
					w.failf("at version 1, %s asks %s in format %d and is told %s", p.name, name, req.Format, r.Status)
				}
				if w.verbose {
					fmt.Printf("%s   %s>%s op %d ledger %d index %d confirmed %d: %s, %d entries, confirmed %d\n", w.sim.Now().Format("04:05.000000"),
						p.name, name, req.Op, req.Ledger, req.Index, req.Confirmed, r.Status, len(r.Entries), r.Confirmed)
				}
				w.carry(to, p.simNode, func() { answer(r) })
			})
		})
	}
	switch {
	case req.Op == w.cursed && w.chance(0.35), req.Op == store.OpFence && to.deaf:
	case req.Op == store.OpAdd && p.sluggish, req.Op == store.OpRead && to.sluggish:
		delay := simTimeout/4 + w.upTo(simTimeout/4)
		if !to.deaf {
			delay += w.upTo(simTimeout / 2)
		}
		w.god.AfterFunc(delay, func() { w.carry(p.simNode, to, deliver) })
	default:
		w.carry(p.simNode, to, deliver)
	}
}

// commit applies a command to the truth. Replicas learn of it later.
func (w *world) commit(c metadata.Command) error {
	err := w.truth.Apply(c)
	w.commands = append(w.commands, c)
	w.note("commit %s: %v", describe(c), err)
	if rejection, ok := errors.AsType[*metadata.Rejection](err); ok && rejection.Reason == metadata.Invalid {
		w.failf("%s is invalid: %v", describe(c), err)
	}
	for _, h := range w.logs {
		if takeover, ok := c.(metadata.CommitTakeover); ok && err == nil && takeover.Log == h.ref {
			h.noteSkip(takeover)
		}
		h.checkMetadata()
	}
	return err
}

func (p *simProcess) catchUp(index int) {
	for ; p.applied < index; p.applied++ {
		_ = p.replica.Apply(p.w.commands[p.applied]) // the truth gave the same answer
	}
}

// follow keeps the replica trailing the truth.
func (p *simProcess) follow() {
	if p.HasLeader() {
		p.catchUp(len(p.w.commands))
	}
	p.sched.AfterFunc(p.w.upTo(80*time.Millisecond), p.follow)
}

// State implements Metadata.
func (p *simProcess) State() *metadata.State { return p.replica }

// HasLeader implements Metadata.
func (p *simProcess) HasLeader() bool { return !p.w.noLeader && !p.offMetadata }

// Sync implements Metadata.
func (p *simProcess) Sync(done func(error)) { p.consensus(func() error { return nil }, done) }

// Propose implements Metadata.
func (p *simProcess) Propose(c metadata.Command, done func(error)) {
	p.consensus(func() error {
		if _, registers := c.(metadata.RegisterNode); registers && p.up != p {
			return errSimTimeout // Raft's membership keeps a former process from registering
		}
		return p.w.commit(c)
	}, done)
}

func (p *simProcess) consensus(run func() error, done func(error)) {
	w := p.w
	type result struct {
		index int
		err   error
	}
	answer := once(p, result{err: errSimTimeout}, func(r result) {
		p.catchUp(r.index)
		done(r.err)
	})
	if !p.HasLeader() {
		return
	}
	delay := func() time.Duration {
		if w.chance(w.late) {
			return w.upTo(pick(w, simTimeout/4, 2*simTimeout))
		}
		return w.upTo(4 * time.Millisecond)
	}
	deliver := func() {
		if w.noLeader || w.chance(w.loss) {
			return
		}
		r := result{err: run()}
		if r.index = len(w.commands); !w.chance(w.loss) {
			w.god.AfterFunc(delay(), func() { answer(r) })
		}
	}
	w.god.AfterFunc(delay(), deliver)
	if w.chance(2 * w.repeat) {
		w.god.AfterFunc(w.upTo(pick(w, 8*time.Millisecond, 2*simTimeout)), deliver)
	}
}

// forgetfulCache stands in for ristretto, whose goroutine would spoil a replay.
type forgetfulCache struct {
	w      *world
	keep   float64
	blocks map[blockKey]*block
}

func (c *forgetfulCache) get(key blockKey) *block { return c.blocks[key] }
func (c *forgetfulCache) close()                  {}

func (c *forgetfulCache) offer(b *block) {
	if c.w.chance(c.keep) {
		c.blocks[b.key] = b
	}
}
