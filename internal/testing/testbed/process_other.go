//go:build !linux

package testbed

import "syscall"

// setParentDeathSignal does nothing: only Linux has Pdeathsig.
func setParentDeathSignal(*syscall.SysProcAttr) {}
