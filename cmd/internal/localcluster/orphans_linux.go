package localcluster

import "syscall"

// dieWithParent keeps a crashed test or benchmark from leaving servers behind.
func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
