package chaos

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// lag is work that a cluster has not finished. Its text changes only with progress.
type lag struct{ text, detail string }

// getJobLag returns the zero lag for a job that has ended every fire up to the history's Through.
func (c *testCluster) getJobLag(job *journal.JobHistory, survivors []*journal.Process) lag {
	status, err := c.Admin.Status(c.T.Context(), job.Name)
	if err != nil {
		return lag{job.Name + " cannot be read", err.Error()}
	}
	if c.periodWatches[job.Name] != nil {
		c.readPeriods(job)
	}
	if job.PauseAfterFailures > 0 && status.Paused {
		c.newOperator(job.Name, 0).resume()
	} else if job.PauseAfterFailures > 0 && !slices.ContainsFunc(job.Periods, func(p journal.Period) bool { return p.Paused }) {
		return lag{text: "its failures have not paused " + job.Name}
	}
	if err = c.history.CheckCaughtUp(job, status, survivors); err == nil && job.Behavior == journal.TimerQueue {
		err = c.timerProgress.CheckCaughtUp(c.T.Context(), c.newTimerClient(), c.history.Through)
	}
	if job.StartOn != "" {
		status.Requests = nil // it keeps getting new ones, and CheckCaughtUp has covered the old ones
	}
	if err == nil && len(status.Requests) == 0 && status.State != admin.JobChanging {
		return lag{}
	}
	return lag{fmt.Sprintf("%s has %d requests open: %v", job.Name, len(status.Requests), err), fmt.Sprintf("%s %+v", status.Why, status.Items)}
}

// readPeriods brings the periods of a job in periodWatches up to date.
func (c *testCluster) readPeriods(job *journal.JobHistory) {
	c.T.Helper()
	w := c.periodWatches[job.Name]
	for current := c.GetKeys("config/" + job.Name + "/" + record.KeyActive).Kvs[0].ModRevision; w.revision < current; {
		response := <-w.responses
		c.RequireNoError(cmp.Or(response.Err(), c.T.Context().Err()))
		for _, event := range response.Events {
			job.Periods, w.revision = append(job.Periods, c.Must(journal.DecodePeriod(event.Kv.Value))), event.Kv.ModRevision
		}
	}
}

// findLag returns the first unfinished work of the cluster, or the zero lag.
func (c *testCluster) findLag(survivors []*cluster.Worker) lag {
	var processes []*journal.Process
	for _, w := range survivors {
		processes = append(processes, w.ReadJournal())
	}
	for _, job := range c.history.Jobs {
		if job.Workflow != nil {
			continue // its workflow waits for it
		}
		if l := c.getJobLag(job, processes); l != (lag{}) {
			return l
		}
	}
	through := c.history.Through
	reached := map[string]record.Time{} // by AfterFire
	for _, p := range processes {
		if !p.HasAttemptAfter(through) {
			return lag{text: p.Name + " has run nothing"}
		}
		for _, hook := range p.Hooks {
			if hook.Kind == journal.AfterFire {
				reached[hook.Job] = max(reached[hook.Job], record.At(hook.Fire))
			}
		}
	}
	for _, job := range c.jobs {
		if job.Hooks && !reached[job.Name].Time().After(through) {
			return lag{text: fmt.Sprintf("the AfterFire of %s is at %v", job.Name, reached[job.Name])}
		}
	}
	return lag{}
}

// waitUntilCaughtUp waits until nothing lags, for as long as the cluster makes progress.
func (c *testCluster) waitUntilCaughtUp(survivors []*cluster.Worker) {
	c.T.Helper()
	seen, lastProgress := map[string]bool{}, time.Now()
	for l := c.findLag(survivors); l != (lag{}); l = c.findLag(survivors) {
		if !seen[l.text] {
			seen[l.text], lastProgress = true, time.Now()
		}
		if time.Since(lastProgress) > testbed.WaitTimeout {
			c.T.Errorf("the cluster makes no progress: %s. %s", l.text, l.detail)
			return
		}
		time.Sleep(250 * time.Millisecond)
	}
}

// stopAndCheck waits until every fire up to now has ended, drains the workers and checks the history. Each of survivors
// must start another attempt.
func (c *testCluster) stopAndCheck(survivors ...*cluster.Worker) *journal.Report {
	c.T.Helper()
	h := &c.history
	h.Through = time.Now()
	c.waitUntilCaughtUp(survivors)
	for _, w := range c.ListLiveWorkers() {
		w.Drain()
	}
	for _, w := range c.Workers {
		w.Wait()
		c.checkExit(w)
		p := w.ReadJournal()
		if h.Processes = append(h.Processes, p); slices.Contains(survivors, w) {
			h.Survivors = append(h.Survivors, p)
		}
	}
	for _, job := range h.Jobs {
		job.Ledger = c.ReadLedger(job.Name)
	}
	return journal.Check(h)
}
