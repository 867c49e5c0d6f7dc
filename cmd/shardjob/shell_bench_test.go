//go:build unix

package main

import (
	"fmt"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"
)

// BenchmarkShellItems compares a standalone runner's rate of short scripts with that of xargs.
func BenchmarkShellItems(b *testing.B) {
	for _, itemCount := range []int{500, 5000} {
		b.Run(fmt.Sprint(itemCount), func(b *testing.B) {
			term := newTerminal(b)
			term.writeFile("jobs.yaml", fmt.Sprintf(`jobs: [{name: wide, shards: %d, shell: 'echo "$SHARDJOB_ITEM"'}]`, itemCount))
			term.startRunner("jobs.yaml", "--quiet")
			var runnerTime, xargsTime time.Duration
			for b.Loop() {
				startedAt := time.Now()
				term.requireSuccess("trigger", "wide", "--wait")
				runnerTime += time.Since(startedAt)

				xargs := exec.Command("xargs", "-P", fmt.Sprint(2*runtime.NumCPU()), "-n", "1", "sh", "-c", `echo "$0"`)
				xargs.Stdin, startedAt = strings.NewReader(strings.Repeat("item\n", itemCount)), time.Now()
				_, err := xargs.Output()
				requireNoError(b, err)
				xargsTime += time.Since(startedAt)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N*itemCount)/runnerTime.Seconds(), "items/s")
			b.ReportMetric(float64(b.N*itemCount)/xargsTime.Seconds(), "xargs-items/s")
		})
	}
}

// BenchmarkShellChain times a step in a standalone runner's chain of short scripts.
func BenchmarkShellChain(b *testing.B) {
	for _, stepCount := range []int{50, 500} {
		b.Run(fmt.Sprint(stepCount), func(b *testing.B) {
			file := []byte("workflows:\n  - name: chain\n    steps:\n      - {name: s0, shell: echo}\n")
			for i := 1; i < stepCount; i++ {
				file = fmt.Appendf(file, "      - {name: s%d, after: s%d, shell: echo}\n", i, i-1)
			}
			term := newTerminal(b)
			term.writeFile("jobs.yaml", string(file))
			term.startRunner("jobs.yaml", "--quiet")
			for b.Loop() {
				term.requireSuccess("trigger", "chain", "--wait")
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(b.Elapsed().Seconds()*1000/float64(b.N*stepCount), "ms/step")
		})
	}
}
