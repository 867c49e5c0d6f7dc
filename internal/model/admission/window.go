package admission

import "time"

const (
	// minBatchPerCPU keeps a small window from limiting the throughput of runs that are claimed in batches.
	minBatchPerCPU = 32
	// A full window doubles after growthInterval, or after slowGrowthInterval if it has been shrunk. The first
	// doubling takes half as long.
	growthInterval     = 500 * time.Millisecond
	slowGrowthInterval = 10 * time.Second
	// growthPerRun is added to a window for each run that returns while the CPU is not saturated.
	growthPerRun = 8
	// saturationDuration tells saturation from handlers that wake together and return at once.
	saturationDuration = 20 * time.Millisecond
)

// window limits a job's executing handlers, like TCP's congestion window. A handler that waits and
// then computes adds nothing to a Sample when it starts, and cannot be queued once it computes. So
// the number of such handlers grows only as fast as their CPU usage can be observed.
type window struct {
	size          int // zero: the initial size
	fullSince     time.Time
	overloadCount int // of the controller, when shrinkWindow last ran
	shrunk        bool
	otherRunnable int32 // Sample.Runnable before the job had many handlers executing
}

// windowSize is at least the instance's limit, which lets the lease be renewed if all the handlers become runnable.
func (c *Controller) windowSize(job *Job) int {
	return max(job.window.size, c.scaleByCPUs(instanceRunnablePerCPU))
}

// WindowRoom returns how many more runs of job may be claimed together.
func (c *Controller) WindowRoom(job *Job) int {
	c.shrinkWindow(job)
	return max(c.windowSize(job), c.scaleByCPUs(minBatchPerCPU)) - job.executing
}

// growWindow doubles a window that has been full for its growth interval with CPU to spare, and
// reports whether it has room now.
func (c *Controller) growWindow(job *Job) bool {
	w, interval := &job.window, growthInterval
	if w.shrunk {
		interval = slowGrowthInterval
	} else if w.size == 0 {
		interval /= 2
	}
	// Handlers that queue for a lock and then compute never reach the instance's limit, since some are always blocked.
	isMostlyBlocked := c.sample.Runnable-int(w.otherRunnable) < c.windowSize(job)/2
	updateSince(&w.fullSince, c.sample.Time, isMostlyBlocked && c.sample.Runnable < c.scaleByCPUs(instanceRunnablePerCPU))
	if c.hasLasted(w.fullSince, interval) {
		w.size, w.fullSince = 2*c.windowSize(job), c.sample.Time
	}
	return c.windowSize(job) > job.executing
}

// acknowledgeRun grows a window that is in use if a run has returned without saturating the CPU.
func (c *Controller) acknowledgeRun(job *Job) {
	if size := c.windowSize(job); job.executing < size/growthPerRun {
		job.window.fullSince = time.Time{}
	} else if !c.hasLasted(c.saturatedSince, saturationDuration) && job.executing >= c.scaleByCPUs(instanceRunnablePerCPU) {
		job.window.size = size + growthPerRun
	}
}

// shrinkWindow halves a window for each overload since the last call. It is called before every
// change of job.executing, so Observe does not need a list of the jobs.
func (c *Controller) shrinkWindow(job *Job) {
	w := &job.window
	overloads := c.overloadCount - w.overloadCount
	w.overloadCount = c.overloadCount
	if overloads > 0 && job.executing > c.scaleByCPUs(instanceRunnablePerCPU) {
		size := c.windowSize(job)
		minSize := min(size, c.scaleByCPUs(overloadRunnablePerCPU)) // a smaller window cannot cause an overload
		w.size, w.shrunk, w.fullSince = max(min(size, job.executing)>>overloads, minSize), true, time.Time{}
	}
}
