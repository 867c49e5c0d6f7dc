//go:build unix

package shardjob_test

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func measureProcessCPU(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkEditOneJob measures the CPU time that three instances together spend on a change of one job among many.
func BenchmarkEditOneJob(b *testing.B) {
	const editCount, editInterval = 20, 400 * time.Millisecond // so that no two edits share their work
	for _, jobCount := range []int{1000, 100_000} {
		b.Run(fmt.Sprint(jobCount), func(b *testing.B) {
			c := newBenchCluster(b)
			c.Ctx = b.Context()
			instances, jobs := c.startMany(3, nil), newIdleJobs(jobCount, 1)
			registerEverywhere := func(jobs ...shardjob.Job) {
				for _, instance := range instances {
					for _, job := range jobs {
						c.RequireNoError(instance.Register(job))
					}
				}
			}
			registerEverywhere(jobs...)
			for isSettled := false; !isSettled; { // an idle instance writes only its heartbeat
				rev := c.readRevision()
				time.Sleep(5 * time.Second)
				itemKeys := c.GetKeys("execution/", clientv3.WithPrefix(), clientv3.WithCountOnly())
				isSettled = itemKeys.Count >= int64(jobCount) && itemKeys.Header.Revision-rev <= int64(len(instances))
			}
			c.requireAllHeld()
			measureEdits := func(edit func(index int)) time.Duration {
				measureHeap() // it collects the garbage of the previous phase
				before := measureProcessCPU(b)
				for index := range editCount {
					startedAt := time.Now()
					edit(index)
					time.Sleep(editInterval - time.Since(startedAt))
				}
				return (measureProcessCPU(b) - before) / editCount
			}
			for _, phase := range []struct {
				name string
				edit func(index int)
			}{
				{"idle", func(int) {}},
				{"pause", func(index int) { c.RequireNoError(c.Admin.Pause(c.Ctx, jobs[index].Name)) }},
				{"cron", func(index int) { c.RequireNoError(c.Admin.SetCron(c.Ctx, jobs[editCount+index].Name, "0 0 1 1 *")) }},
				{"register", func(index int) {
					registerEverywhere(shardjob.Job{Name: fmt.Sprint("new-", index), Cron: "0 0 29 2 *", Handler: cluster.Succeed})
				}},
			} {
				b.ReportMetric(measureEdits(phase.edit).Seconds()*1000, phase.name+"-cpu-ms")
			}
			c.WaitForJob(fmt.Sprint("new-", editCount-1), func(job admin.Job) bool { return job.Instances == len(instances) })
			b.ReportMetric(0, "ns/op")
		})
	}
}
