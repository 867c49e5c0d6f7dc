package cli

import "golang.org/x/sys/unix"

// denyProcessInspection prevents unprivileged processes of the same user from reading this process's environment and
// memory. It also disables core dumps. A child's exec resets it.
func denyProcessInspection() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }
