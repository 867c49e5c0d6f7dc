package depend_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/workflow/depend"
)

// BenchmarkWaiting has jobs wait for one job, or each for the one before it. It times their triggers
// until all say that they wait, and then the first job's trigger until all have succeeded.
func BenchmarkWaiting(b *testing.B) {
	etcd := testbed.StartCluster(b, testbed.Options{Fsync: true}).NewClient(b)
	for _, shape := range []string{"fan", "chain"} {
		for _, size := range []int{50, 500} {
			b.Run(fmt.Sprint(shape, "/", size), func(b *testing.B) {
				c := &testCluster{cluster.NewOn(b, etcd, testbed.NewNamespace(b))}
				jobs, waits := []shardjob.Job{{Name: "j0"}}, rules{}
				for i := 1; i <= size; i++ {
					jobs = append(jobs, shardjob.Job{Name: fmt.Sprint("j", i)})
					waits[jobs[i].Name] = depend.Rule{Condition: depend.On(jobs[map[string]int{"chain": i - 1}[shape]].Name)}
				}
				c.startInstance(shardjob.Config{LeaseTTL: 10 * time.Second}, waits, jobs...)
				var waitTime, releaseTime time.Duration
				for b.Loop() {
					began := time.Now()
					var requests []admin.Request
					for _, job := range jobs[1:] {
						requests = append(requests, c.submitTrigger(job.Name, began))
					}
					for _, job := range jobs[1:] {
						c.waitForWaitReason(job.Name, 1, "until")
					}
					released := time.Now()
					c.submitTrigger("j0", began)
					for _, request := range requests {
						c.requireOutcomeMessage(request, admin.Succeeded, "")
					}
					waitTime, releaseTime = waitTime+released.Sub(began), releaseTime+time.Since(released)
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(waitTime.Seconds()*1000/float64(b.N*size), "ms-to-wait/job")
				b.ReportMetric(releaseTime.Seconds()*1000/float64(b.N*size), "ms-to-go/job")
			})
		}
	}
}

// BenchmarkCheckCycles checks a workflow that is one chain of steps.
func BenchmarkCheckCycles(b *testing.B) {
	for _, size := range []int{500, 5000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			graph := workflowstore.Graph{Steps: []workflowstore.Step{{Name: "s0"}}}
			for i := 1; i < size; i++ {
				graph.Steps = append(graph.Steps, workflowstore.Step{Name: fmt.Sprint("s", i), After: []string{graph.Steps[i-1].Name}})
			}
			job := shardjob.Job{Name: "w", Annotations: map[string]string{workflowstore.Annotation: record.Encode(&graph)}}
			for b.Loop() {
				if err := depend.CheckCycles(job); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
