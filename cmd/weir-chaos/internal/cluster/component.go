package cluster

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Component is a node's disk or clock. It can be made to fail in a build with the tag "faults".
type Component struct {
	name string
	// suffix, appended to the data directory's path, names the file that controls the fault.
	suffix string
}

// The components. The fault of a disk is a duration, which is added to each sync. That of the store's disk may also
// be "full". The fault of the clock is a duration, which is added to the time of day.
var (
	StoreDisk = Component{"the store's disk", ".fault"}
	RaftDisk  = Component{"Raft's disk", ".raft-fault"}
	Clock     = Component{"the clock", ".clock-fault"}
)

func (c Component) String() string { return c.name }

func (p *Processes) control(node int, component Component) string {
	return p.servers[node].DataDir + component.suffix
}

// Break gives a component a fault, which lasts through restarts until Restore is called.
func (p *Processes) Break(node int, component Component, fault string) error {
	return errors.Join(p.Restore(node, component), os.WriteFile(p.control(node, component), []byte(fault), 0o644))
}

// Hit returns nil once the fault has affected an operation of the node.
func (p *Processes) Hit(node int, component Component) error {
	_, err := os.Stat(p.control(node, component) + ".hit")
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s has not met the fault of %s, for which it must be built with the tag faults",
			Name(node), component)
	}
	return err
}

// Restore undoes Break.
func (p *Processes) Restore(node int, component Component) error {
	return errors.Join(os.RemoveAll(p.control(node, component)), os.RemoveAll(p.control(node, component)+".hit"))
}
