package admission

import "time"

const (
	// probeHeadroom is how far above the current usage a probe sets the ceiling.
	probeHeadroom       = 2
	initialProbeBackoff = 250 * time.Millisecond
	probeBackoffFactor  = 4
)

// probe finds out whether a job is the cause of a shortage, which a Sample does not tell: the cause
// may be another job or the rest of the process.
//
// It lets the job start runs up to a ceiling just above the current usage. A job that does not use
// the resource never reaches the ceiling, so all its runs start. A job that uses it stops after
// probeHeadroom runs, and is probed again with exponential backoff.
type probe struct {
	ceiling      int
	minExecuting int // the job's fewest executing handlers since probedAt
	probedAt     time.Time
	backoff      time.Duration
}

// demand is the input of a probe's decision.
type demand struct {
	used, limit int
	executing   int // handlers of the probe's job
	// A probe has succeeded if more than minGrowth runs were added under its ceiling.
	minGrowth int
	// isCapped forbids another probe after one that did not succeed.
	isCapped bool
}

func newCPUDemand(runnable, limit, executing int) demand {
	return demand{used: runnable, limit: limit, executing: executing, minGrowth: 2 * probeHeadroom}
}

// newJobCPUDemand caps the probes of a CPU-bound job at maxJobRunnablePerCPU. Otherwise the
// probes of jobs with long runs would add up to the instance's limit, at which all other jobs queue.
func (c *Controller) newJobCPUDemand(runnable, limit, executing int) demand {
	d := newCPUDemand(runnable, limit, executing)
	d.isCapped = executing <= 2*runnable && runnable >= c.scaleByCPUs(maxJobRunnablePerCPU)
	return d
}

// allows reports whether one more run may start.
func (c *Controller) allows(p *probe, d demand) bool {
	if d.used < d.limit {
		if d.used < d.limit/2 {
			*p = probe{}
		}
		return true
	}
	if c.unsampled > 0 { // d.used is an estimate, which must not move the ceiling
		return d.used < p.ceiling
	}
	ceiling := d.used + probeHeadroom
	// Most handlers of such a job add no usage. It goes above a job that probes at the same time.
	if d.executing > 2*d.used {
		ceiling += probeHeadroom
	}
	if p.ceiling = min(p.ceiling, ceiling); d.used < p.ceiling {
		return true
	}
	if d.executing-p.minExecuting > d.minGrowth {
		p.backoff = min(p.backoff, initialProbeBackoff)
	} else if d.isCapped && p.backoff > 0 {
		return false
	}
	if c.sample.Time.Sub(p.probedAt) < p.backoff {
		return false
	}
	*p = probe{
		ceiling: ceiling, minExecuting: d.executing, probedAt: c.sample.Time,
		backoff: max(initialProbeBackoff, probeBackoffFactor*p.backoff),
	}
	return true
}

// decay is called when one of executing handlers finishes. It lowers the ceiling if those handlers
// can account for all the usage, so that the probes of a job that uses the resource do not add up.
func (p *probe) decay(executing int) {
	p.minExecuting = min(p.minExecuting, executing-1)
	if executing <= p.ceiling {
		p.ceiling--
	}
}
