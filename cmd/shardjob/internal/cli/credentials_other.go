//go:build !linux

package cli

// denyProcessInspection does nothing, since only Linux has PR_SET_DUMPABLE.
func denyProcessInspection() error { return nil }
