// Package simulation has only tests. They run real schedulers and a real admin client on memetcd, under the fake clock
// of testing/synctest, inject faults and operators' commands, and check the result with package journal.
//
// A seed determines the scenario: the jobs, the number of processes, and the kind, time and duration of each fault and
// command. It does not determine the execution. The order of goroutines, of select cases and of map keys, and the
// engine's retry jitter differ between runs, and with them each message's latency and sometimes a fault's target. A
// seed that failed once may therefore need many repetitions to fail again, so a failure prints its whole trace.
//
//	go test ./internal/testing/simulation -run TestPromises -seed 17 -count 100 -failfast
//	go test ./internal/testing/simulation -run TestPromises -seeds 10000 -timeout 0
package simulation
