//go:build !faults

package broker

import "github.com/weir/weir/broker/internal/vfs"

// disk is what the store writes to. A build with the tag "faults" has one that can be made to fail.
func (n *Node) disk() vfs.FS { return vfs.OS{} }
