package localcluster

import "syscall"

// dieWithParent has no means here.
func dieWithParent() *syscall.SysProcAttr { return nil }
