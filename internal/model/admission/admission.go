// Package admission decides whether an instance has the CPU, file descriptors and processes to start
// another handler. It does no I/O and has no clock: the caller passes in each Sample.
//
// It limits measured usage, not the number of handlers, so handlers that sleep or wait for I/O are
// not limited to the number of CPUs.
package admission

import "time"

// Resource names what a run is queued for. The empty Resource means that the run may start.
type Resource string

// The values complete the sentence "the run is queued for …".
const (
	CPU         Resource = "CPU"
	Descriptors Resource = "file descriptors"
	Processes   Resource = "processes"
)

// DescriptorsPerRun and ProcessesPerRun are the assumed usage of a run that started after the last
// Sample. They are the usage of a shell task.
const (
	DescriptorsPerRun = 8
	ProcessesPerRun   = 4
)

// The CPU limits, as multiples of Sample.CPUs.
const (
	// jobRunnablePerCPU keeps every CPU busy while one job's next runs are being claimed.
	jobRunnablePerCPU = 2
	// maxJobRunnablePerCPU replaces it for a job whose handlers mostly wait: they are runnable only briefly, when
	// they start and return, and the lower limit would split each of its fires into many writes.
	maxJobRunnablePerCPU = 12
	// instanceRunnablePerCPU bounds the scheduling delay of lease renewals at 16 time slices.
	instanceRunnablePerCPU = 16
	// overloadRunnablePerCPU is the level that shrinks the windows, if it lasts for overloadDuration.
	overloadRunnablePerCPU = 32
	overloadDuration       = 500 * time.Millisecond
)

// unconditionalRuns is the number of handlers that execute regardless of any Sample, so that usage
// by the rest of the process or machine cannot starve the instance.
const unconditionalRuns = 4

// Sample is a measurement of the process's resource usage.
type Sample struct {
	Time time.Time
	CPUs int
	// Runnable counts the goroutines and commands that are using a CPU or waiting for one.
	Runnable    int
	Descriptors Usage
	Processes   Usage
}

// Usage is the usage of a resource that has a hard limit. A zero Limit means that it has none.
type Usage struct{ Used, Limit int }

// Job is the admission state of one job. The zero value is ready to use.
type Job struct {
	executing int
	window    window
	waits     bool // see detectWaiting
	// probes is allocated when the job first reaches a limit, which most jobs never do.
	probes *jobProbes
}

type jobProbes struct{ cpu, descriptors, processes probe }

// Controller is the admission state of one instance. It is not safe for concurrent use.
type Controller struct {
	sample    Sample
	sampleID  uint32
	unsampled int // executing handlers that started after sample
	executing int
	cpuProbe  probe

	saturatedSince  time.Time // since when every Sample has been at or above the job limit
	overloadedSince time.Time
	overloadCount   int
}

// Permit identifies an executing handler to Finish.
type Permit struct{ sampleID uint32 }

// Observe replaces the Sample that decisions are based on.
func (c *Controller) Observe(sample Sample) {
	c.sample, c.unsampled = sample, 0
	c.sampleID++
	updateSince(&c.saturatedSince, sample.Time, sample.Runnable >= c.scaleByCPUs(jobRunnablePerCPU))
	updateSince(&c.overloadedSince, sample.Time, sample.Runnable >= c.scaleByCPUs(overloadRunnablePerCPU))
	if c.hasLasted(c.overloadedSince, overloadDuration) {
		c.overloadCount++
		c.overloadedSince = sample.Time
	}
}

// updateSince sets since to now when condition becomes true, and to zero while it is false.
func updateSince(since *time.Time, now time.Time, condition bool) {
	if !condition {
		*since = time.Time{}
	} else if since.IsZero() {
		*since = now
	}
}

func (c *Controller) hasLasted(since time.Time, duration time.Duration) bool {
	return !since.IsZero() && c.sample.Time.Sub(since) >= duration
}

func (c *Controller) scaleByCPUs(perCPU int) int { return perCPU * max(c.sample.CPUs, 2) }

// SampleTime returns the time of the last Sample.
func (c *Controller) SampleTime() time.Time { return c.sample.Time }

// IsIdle reports whether the next run is admitted regardless of any Sample.
func (c *Controller) IsIdle() bool { return c.executing < unconditionalRuns }

// CanOverload reports whether enough handlers execute to overload the CPU if all became runnable.
// The caller must then pass in Samples even while no run is queued.
func (c *Controller) CanOverload() bool { return c.executing > c.scaleByCPUs(overloadRunnablePerCPU) }

// CheckInstance returns the resource that no job may use more of, or "". pendingStarts is the number
// of runs that the caller has admitted but not yet passed to Start.
func (c *Controller) CheckInstance(pendingStarts int) Resource {
	executing, unsampled := c.executing+pendingStarts, c.unsampled+pendingStarts
	limit, runnable := c.scaleByCPUs(instanceRunnablePerCPU), c.sample.Runnable+unsampled
	switch {
	case executing < unconditionalRuns:
		return ""
	case newGauge(c.sample.Descriptors, DescriptorsPerRun, unsampled).reaches(instanceSixteenths):
		return Descriptors
	case newGauge(c.sample.Processes, ProcessesPerRun, unsampled).reaches(instanceSixteenths):
		return Processes
	case executing < limit:
		return ""
	case pendingStarts > 0 && runnable >= limit, !c.allows(&c.cpuProbe, newCPUDemand(runnable, limit, c.executing)):
		return CPU
	}
	return ""
}

// CheckJob returns the resource that job may not use more of, or "". The limits of a job are below
// those of CheckInstance, which leaves capacity for the jobs that have few handlers executing.
func (c *Controller) CheckJob(job *Job) Resource {
	if job.executing < unconditionalRuns {
		return ""
	}
	descriptors := newGauge(c.sample.Descriptors, DescriptorsPerRun, c.unsampled)
	processes := newGauge(c.sample.Processes, ProcessesPerRun, c.unsampled)
	limit, runnable := c.scaleByCPUs(jobRunnablePerCPU), c.sample.Runnable+c.unsampled
	if c.detectWaiting(job) {
		limit = c.scaleByCPUs(maxJobRunnablePerCPU)
	}
	if job.probes == nil && (runnable >= limit || descriptors.reaches(jobSixteenths) || processes.reaches(jobSixteenths)) {
		job.probes = &jobProbes{}
	}
	switch probes := job.probes; {
	case probes == nil:
	case !c.allowsGauge(&probes.descriptors, descriptors, job.executing):
		return Descriptors
	case !c.allowsGauge(&probes.processes, processes, job.executing):
		return Processes
	case job.executing >= limit && !c.allows(&probes.cpu, c.newJobCPUDemand(runnable, limit, job.executing)):
		return CPU
	}
	if c.shrinkWindow(job); job.executing >= c.windowSize(job) && !c.growWindow(job) {
		return CPU
	}
	return ""
}

// detectWaiting reports whether any Sample so far has shown that most of job's handlers were blocked.
func (c *Controller) detectWaiting(job *Job) bool {
	job.waits = job.waits || job.executing-c.unsampled > 2*c.sample.Runnable+c.scaleByCPUs(jobRunnablePerCPU)
	return job.waits
}

// Start counts a handler of job as executing.
func (c *Controller) Start(job *Job) Permit {
	c.shrinkWindow(job)
	if job.executing == unconditionalRuns { // with fewer, the caller may not have taken a Sample
		job.window.otherRunnable = int32(c.sample.Runnable)
	}
	job.executing++
	c.executing++
	c.unsampled++
	return Permit{c.sampleID}
}

// Finish reverses Start for a handler that has returned or, if returned is false, has begun a wait
// after which it is admitted again.
func (c *Controller) Finish(job *Job, permit Permit, returned bool) {
	c.shrinkWindow(job)
	if returned {
		c.detectWaiting(job)
		c.acknowledgeRun(job)
	}
	if probes := job.probes; probes != nil {
		for _, p := range [...]*probe{&probes.cpu, &probes.descriptors, &probes.processes} {
			p.decay(job.executing)
		}
	}
	// The instance's ceiling does not decay, or a frequent job would need a new probe for every two runs.
	c.cpuProbe.minExecuting = min(c.cpuProbe.minExecuting, c.executing-1)
	job.executing--
	c.executing--
	if permit.sampleID == c.sampleID {
		c.unsampled--
	}
	if job.executing == 0 {
		job.probes = nil
	}
}

// gauge is a Usage in units of runs.
type gauge struct{ used, limit, perRun int }

func newGauge(usage Usage, perRun, unsampledRuns int) gauge {
	return gauge{used: usage.Used/perRun + unsampledRuns, limit: (usage.Limit + perRun - 1) / perRun, perRun: perRun}
}

// reaches reports whether the usage is at least that many sixteenths of the limit.
func (g gauge) reaches(sixteenths int) bool { return g.limit > 0 && g.used >= g.limit*sixteenths/16 }

// The thresholds of a gauge, in sixteenths of its limit. The last eighth is for the rest of the process.
const jobSixteenths, probeSixteenths, instanceSixteenths = 12, 13, 14

func (c *Controller) allowsGauge(p *probe, g gauge, executing int) bool {
	return g.limit == 0 || c.allows(p, demand{
		used: g.used, limit: g.limit * jobSixteenths / 16, executing: executing,
		minGrowth: 4 * probeHeadroom * g.perRun, // more than runs with one descriptor or process can add
		isCapped:  g.reaches(probeSixteenths),
	})
}
