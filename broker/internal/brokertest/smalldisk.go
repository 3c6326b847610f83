package brokertest

import (
	"io/fs"
	"path/filepath"

	"github.com/weir/weir/broker/internal/store"
	"github.com/weir/weir/broker/internal/vfs"
)

// WithDiskOf tells a node's store that its disk has some size, and holds nothing but the data directory.
func WithDiskOf(bytes int64) Option {
	return func(n *Node) {
		n.Hooks.Store = func(c *store.Config) { c.FS = smallDisk{c.FS, n, bytes} }
	}
}

type smallDisk struct {
	vfs.FS
	node  *Node
	total int64
}

func (d smallDisk) Space(string) (vfs.Space, error) {
	return vfs.Space{Free: max(d.total-d.node.DiskUsed(), 0), Total: d.total}, nil
}

// DiskUsed returns the size of the files in the node's data directory.
func (n *Node) DiskUsed() (bytes int64) {
	// A file that goes during the walk takes no room.
	_ = filepath.WalkDir(n.Config.DataDir, func(_ string, file fs.DirEntry, err error) error {
		if err != nil || file.IsDir() {
			return nil
		}
		if info, err := file.Info(); err == nil {
			bytes += info.Size()
		}
		return nil
	})
	return bytes
}
