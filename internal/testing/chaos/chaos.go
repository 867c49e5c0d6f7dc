// Package chaos tests real worker processes under injected faults.
//
// Each worker (see the worker directory) appends its handler calls to its own journal file. [journal.Check] compares the
// journals with the operators' commands and the ledger. The package's tests start the processes and inject the faults:
//
//	go test ./internal/testing/chaos -v -timeout 0 -run '^TestChaos$' -chaos.faults 300 -chaos.seed 7
package chaos

import (
	"time"

	"github.com/shardjob/shardjob/internal/testing/journal"
)

// WorkerSettings is the first argument of a worker process, as JSON.
type WorkerSettings struct {
	Endpoints    []string
	Namespace    string
	ID           string
	JournalPath  string
	GatePath     string // Gated handlers block while this file exists
	LeaseTTL     time.Duration
	DrainTimeout time.Duration
	Slots        int
	Pools        map[string]int
	Jobs         []journal.Job
}

// CrashExitCode is the exit code of a worker that a Crashing handler ended.
const CrashExitCode = 42
