// Package procfs parses the status of processes and threads in Linux's /proc.
package procfs
