// Package bench runs Shardjob and its peers on the same work, each as three processes on a real
// store with fsync on. docs/benchmarks.md has the method and the figures.
//
//	go test -C bench -bench . -timeout 0
package bench
