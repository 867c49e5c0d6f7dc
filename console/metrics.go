package console

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/admin"
)

// Collector exports the cluster metrics of Config.Namespaces, from the caches that the pages use. While etcd is
// unreachable it exports only shardjob_cluster_up, so that no stale value is scraped.
func (c *Console) Collector() prometheus.Collector { return collector{c} }

type collector struct{ console *Console }

func newDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("shardjob_"+name, help, append([]string{"namespace"}, labels...), nil)
}

// Prometheus reserves the label "job".
const jobLabel = "job_name"

var (
	upDesc          = newDesc("cluster_up", "1 if the console's cache of the namespace is current.")
	instancesDesc   = newDesc("cluster_instances", "Live instances.")
	leadersDesc     = newDesc("cluster_leaders", "1 if the namespace has a leader.")
	sizeDesc        = newDesc("etcd_size_bytes", "The size of etcd's database file.")
	quotaDesc       = newDesc("etcd_quota_bytes", "etcd's quota. Absent if etcd reports none and none is configured.")
	lastSuccessDesc = newDesc("cluster_job_last_success_timestamp_seconds", "The fire time up to which every enabled item has had a success.", jobLabel)
	nextDueDesc     = newDesc("cluster_job_next_due_timestamp_seconds", "When the oldest fire that has not started is due. Absent for a paused or unscheduled job.", jobLabel)
	overrunningDesc = newDesc("cluster_job_overrunning", "1 if a fire is over 15 s late only because earlier runs have not ended.", jobLabel)
	pausedDesc      = newDesc("cluster_job_paused", "1 if the job is paused.", jobLabel)
	failedDesc      = newDesc("cluster_job_last_fire_failed", "1 if the newest fire that ran failed, timed out or was interrupted, or an item of a continuous or fixed-delay job is failing.", jobLabel)
	itemsDesc       = newDesc("cluster_job_items", "Items with and without a live holder.", jobLabel, "state")

	modeDesc             = newDesc("cluster_job_mode", "1 for each execution mode that the job has.", jobLabel, "mode")
	runningDesc          = newDesc("cluster_job_running_items", "Items of a continuous job whose handler is running.", jobLabel)
	pausedByFailuresDesc = newDesc("cluster_job_paused_by_failures", "1 if PauseAfterFailures has paused the job. Absent without that setting.", jobLabel)
	loadDesc             = newDesc("cluster_job_load", "The total load of the items that an instance holds, under the strategy load.", jobLabel, "instance_id")
	deadlineDesc         = newDesc("cluster_job_deadline_missed", "1 if the newest fire whose deadline has passed has not succeeded. Absent without a deadline.", jobLabel)
	timersDesc           = newDesc("cluster_timers", "A queue's timers: the total, and those that are pending, overdue or failed. Pending and overdue are estimates in a large queue.", jobLabel, "state")
	poolSizeDesc         = newDesc("cluster_pool_size", "The pool's number of permits.", "pool")
	poolInUseDesc        = newDesc("cluster_pool_in_use", "The pool's permits that are held.", "pool")
	poolWaitingDesc      = newDesc("cluster_pool_waiting", "Runs that wait for a permit of the pool.", "pool")
)

func (collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		upDesc, instancesDesc, leadersDesc, sizeDesc, quotaDesc, lastSuccessDesc, nextDueDesc, overrunningDesc, pausedDesc, failedDesc, itemsDesc,
		modeDesc, runningDesc, pausedByFailuresDesc, loadDesc, deadlineDesc, timersDesc, poolSizeDesc, poolInUseDesc, poolWaitingDesc,
	} {
		descs <- desc
	}
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	for _, namespace := range c.console.config.Namespaces {
		gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
			// A manually created key can have a name that is not a valid label value; that job is omitted.
			if metric, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value, append([]string{namespace}, labels...)...); err == nil {
				metrics <- metric
			}
		}
		v, err := c.console.getView(namespace)
		up := err == nil && v.snapshot.Load() != nil && v.getConnectionStatus().Connected
		if gauge(upDesc, boolToFloat(up)); up {
			v.collect(gauge)
		}
	}
}

func (v *view) collect(gauge func(*prometheus.Desc, float64, ...string)) {
	s, now := v.snapshot.Load(), time.Now()
	gauge(instancesDesc, float64(len(s.instances)))
	gauge(leadersDesc, boolToFloat(s.leader != ""))
	if space := v.storage.Load(); space != nil && space.err == nil {
		gauge(sizeDesc, float64(space.Size))
		if !space.QuotaAssumed {
			gauge(quotaDesc, float64(space.Quota))
		}
	}
	for _, j := range s.jobs {
		timestampGauge := func(desc *prometheus.Desc, t time.Time) {
			if !t.IsZero() {
				gauge(desc, float64(t.UnixMilli())/1000, j.Name)
			}
		}
		timestampGauge(lastSuccessDesc, j.LastSuccess)
		timestampGauge(nextDueDesc, j.Due)
		gauge(overrunningDesc, boolToFloat(j.Overrunning(now)), j.Name)
		gauge(pausedDesc, boolToFloat(j.Paused), j.Name)
		gauge(failedDesc, boolToFloat(j.IsFailing), j.Name)
		gauge(itemsDesc, float64(len(j.Items)-j.unheld), j.Name, "held")
		gauge(itemsDesc, float64(j.unheld), j.Name, "unheld")
		v.collectModes(gauge, j)
		if j.Settings.Deadline != "" {
			gauge(deadlineDesc, boolToFloat(j.isPastDeadline()), j.Name)
		}
		if counts := j.timers.counts; j.timers.isRead && j.timers.errorText == "" {
			for state, count := range map[string]int64{"total": counts.Total, "pending": counts.Pending, "overdue": counts.Overdue, "failed": counts.Failed} {
				gauge(timersDesc, float64(count), j.Name, state)
			}
		}
	}
	for _, pool := range v.snapshot.Load().getPools() {
		gauge(poolSizeDesc, float64(pool.Size), pool.Name)
		gauge(poolInUseDesc, float64(pool.InUse), pool.Name)
		gauge(poolWaitingDesc, float64(pool.Waiting), pool.Name)
	}
}

// collectModes adds no series for a job that has no execution mode.
func (v *view) collectModes(gauge func(*prometheus.Desc, float64, ...string), j *job) {
	s := &j.Settings
	mode := func(name string, isSet bool) {
		if isSet {
			gauge(modeDesc, 1, j.Name, name)
		}
	}
	mode("continuous", s.Continuous)
	mode("broadcast", s.Broadcast)
	mode("fixed_delay", s.FixedDelay != 0)
	mode("overlap_"+s.Overlap, s.Overlap != "")
	if s.Continuous {
		runningCount := 0
		for _, it := range j.Items {
			if slices.ContainsFunc(it.Open, func(run admin.Run) bool { return run.State == admin.Running }) {
				runningCount++
			}
		}
		gauge(runningDesc, float64(runningCount), j.Name)
	}
	if s.PauseAfterFailures > 0 {
		gauge(pausedByFailuresDesc, boolToFloat(j.PauseReason != ""), j.Name)
	}
	for holder, load := range v.getHolderLoads(v.ctx, j) {
		gauge(loadDesc, load, j.Name, holder)
	}
}

func boolToFloat(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
