package engine

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/internal/engine/metrics"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// scrapeTimeout is how long a scrape waits for the holder. A blocked event loop must not block the service's other
// metrics.
const scrapeTimeout = 3 * time.Second

// RegisterMetrics registers the instance's metrics until Run returns. Call it before Run.
func (in *Instance) RegisterMetrics(registerer prometheus.Registerer) (err error) {
	in.metrics, err = metrics.Register(registerer, in.Registry.Namespace(), in.ID, in.collectState)
	return err
}

// collectState runs in the goroutine of a scrape.
func (in *Instance) collectState() metrics.State {
	state := metrics.State{Leader: in.leading.Load(), Healthy: in.Health() == nil, Registered: in.Jobs.has, Load: &metrics.Load{}}
	h := in.Host.holder.Load()
	if h == nil {
		return state
	}
	if h.guard.Context().Err() == nil {
		state.LeaseMargin = max(0, h.guard.Margin())
	}
	reply := make(chan *metrics.Load, 1)
	select {
	case h.loadRequests <- reply:
		state.Load = <-reply
	case <-h.loopDone:
	case <-time.After(scrapeTimeout):
		state.Load = nil
	}
	return state
}

func (h *holder) collectLoadMetrics() *metrics.Load {
	load := &metrics.Load{Queued: h.countQueued(), Running: h.runningCount + len(h.orphanedAttempts), Jobs: map[string]metrics.JobLoad{}}
	for name, j := range h.jobs {
		if jobLoad := j.collectLoad(); jobLoad.Held+jobLoad.Unheld > 0 {
			load.Jobs[name] = jobLoad
		}
	}
	return load
}

func (j *job) collectLoad() (jobLoad metrics.JobLoad) {
	for _, it := range j.items.All {
		if it.machine == nil {
			if !j.env.Rotates { // under rotation, all instances but one have an unheld item
				jobLoad.Unheld++
			}
			continue
		}
		// A continuous item has no success and no fire to report.
		if jobLoad.Held++; j.env.Active.Disabled.Has(it.index) || j.env.Timeline.Modes().Continuous {
			continue
		}
		if jobLoad.Enabled++; jobLoad.Enabled == 1 || it.machine.LastSuccess() < jobLoad.LastSuccess {
			jobLoad.LastSuccess = it.machine.LastSuccess()
		}
		if next := j.env.Timeline.Next(it.lastStartedFire); next != 0 && j.env.Timeline.CurrentSkipReason(it.index) == "" {
			if due := next.Add(j.env.Offset); jobLoad.NextDue == 0 || due < jobLoad.NextDue {
				jobLoad.NextDue = due
			}
		}
	}
	return jobLoad
}

// recordStart sets the attempt's due time if it is the first known attempt of its run.
func (h *holder) recordStart(a *Attempt) {
	a.metrics = h.metrics
	due := a.Run.Fire.Add(a.assignedItem.job.env.Offset)
	switch {
	case a.Run.Request == "":
		a.assignedItem.lastStartedFire = a.Run.Fire
	case a.Request != nil && a.Request.Kind != record.KindBackfill:
		due = max(a.Request.Created, a.Request.NotBefore)
	default:
		return // a backfill's runs wait for each other by design
	}
	if a.Run.Started == 0 && a.Run.Failures == 0 {
		a.dueTime = due
	}
}

// recordWrite updates the metrics for an applied write.
func (h *holder) recordWrite(it *assignedItem, write *itemstore.Write) {
	j := it.job
	if write.Acquire != nil && !it.removed {
		if j.counters = h.metrics.Job(j.name); write.Acquire.Holder != "" {
			j.counters.RecordFailover()
		}
	}
	j.counters.RecordResults(write.Results)

	if cursor := write.Record.Cursor; cursor > it.lastStartedFire || it.lastStartedFire > h.loopTime.Add(record.MaxSkew) {
		it.lastStartedFire = cursor
	}
	for i := range write.Record.Open {
		if run := &write.Record.Open[i]; run.Request == "" && run.Started != 0 {
			it.lastStartedFire = max(it.lastStartedFire, run.Fire)
		}
	}
}
