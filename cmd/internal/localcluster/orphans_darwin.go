package localcluster

import "syscall"

// dieWithParent does nothing, because macOS can't signal a process when its parent dies.
func dieWithParent() *syscall.SysProcAttr { return nil }
