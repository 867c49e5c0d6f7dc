// Worker is one process of a system under test. It takes a load.Load as its argument and prints "ready". It then
// reads a load.Window from standard input, and at EOF prints its load.Stats.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/pprof"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/shardjob/shardjob/bench/load"
)

// handler is the work of one unit at one fire. Every system calls the same one.
type handler func(unit int, fire time.Time)

// systems start in the background, and return once they are ready.
var systems = map[string]func(context.Context, load.Load, handler) error{
	"shardjob":     runShardjob,
	"river":        runRiver,
	"claim-each":   runClaimEach,
	"claim-batch":  runClaimBatch,
	"gocron":       runGocron,
	"plain-robfig": runPlain,
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

type measurement struct {
	window load.Window
	stats  *load.Stats
}

func run() error {
	var l load.Load
	if len(os.Args) != 2 || json.Unmarshal([]byte(os.Args[1]), &l) != nil || systems[l.System] == nil && !l.Timers {
		return errors.New("the benchmark starts this program; see docs/benchmarks.md")
	}
	var current atomic.Pointer[measurement]
	start := systems[l.System]
	if l.Timers {
		start = runTimers
	}
	err := start(context.Background(), l, func(unit int, fire time.Time) {
		if c := current.Load(); c != nil {
			c.stats.RecordCall(&l, &c.window, unit, fire)
		}
		if l.LogStarts {
			fmt.Println("start", fire.Unix(), time.Now().UnixNano())
		}
		time.Sleep(l.Work)
	})
	if err != nil {
		return err
	}
	fmt.Println("ready")

	var c measurement
	if err := json.NewDecoder(os.Stdin).Decode(&c.window); err != nil {
		return err
	}
	c.stats = load.NewStats(l, c.window)
	current.Store(&c)
	wait := func() error {
		_, err := io.Copy(io.Discard, os.Stdin)
		current.Store(nil)
		return err
	}
	if dir := os.Getenv("BENCH_PROFILES"); dir != "" {
		time.Sleep(time.Until(c.window.First))
		err = writeProfiles(fmt.Sprintf("%s/%s-%d", dir, l.System, l.Process), wait)
	} else {
		err = wait()
	}
	var usage syscall.Rusage
	err = errors.Join(err, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	c.stats.PeakMemory = usage.Maxrss << 10
	return errors.Join(err, json.NewEncoder(os.Stdout).Encode(c.stats))
}

// writeProfiles writes a CPU profile of call, and then a heap profile.
func writeProfiles(name string, call func() error) error {
	cpu, errCPU := os.Create(name + ".cpu")
	heap, errHeap := os.Create(name + ".heap")
	if err := errors.Join(errCPU, errHeap, pprof.StartCPUProfile(cpu)); err != nil {
		return err
	}
	err := call()
	pprof.StopCPUProfile()
	return errors.Join(err, pprof.WriteHeapProfile(heap), cpu.Close(), heap.Close())
}
