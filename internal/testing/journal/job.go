package journal

import (
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Job is one job of a workload. The test registers a job with these settings, and Check verifies them.
type Job struct {
	Name     string
	Shards   int
	Every    time.Duration // zero: no schedule
	OnlyFire time.Time     // if set, the schedule's single fire

	Misfire        shardjob.Misfire
	MisfireGrace   time.Duration
	MisfireBacklog int
	Jitter         time.Duration
	Strategy       string
	Retries        int
	Timeout        time.Duration
	AtMostOnce     bool
	CrashLimit     int
	MaxConcurrent  int

	Continuous         bool
	FixedDelay         time.Duration
	Broadcast          bool
	Overlap            shardjob.Overlap
	MaxOverlap         int // required with OverlapAllow
	Pool               string
	PauseAfterFailures int // no operator may pause such a job

	Behavior Behavior
	Work     time.Duration // the duration of a handler call, or of one of its steps
	Hooks    bool          // the job has a BeforeFire and an AfterFire

	// StartOn names an earlier job, which gets no requests. Each of its successes starts this job, which has no schedule.
	StartOn string

	TimerSlots int // the Concurrency of a TimerQueue

	// Steps makes the job a workflow, which must use MisfireRunAll. After names a step's parents. An OnFailure step runs
	// only for the fires at which its parent fails. A step comes after its parents in Steps.
	Steps     []Job
	After     []string
	OnFailure bool
	If        Condition
	// ForEach names the Listing step whose tasks this step processes. The step must have TaskRetries, and its children must
	// be Collecting.
	ForEach string
}

// Condition makes a step run only if the Choosing step Step has put out Output, which is one of Branches.
type Condition struct{ Step, Output string }

// RetryDelay is the Retry.Delay of every job.
const RetryDelay = 50 * time.Millisecond

// HasSingleItemFires reports whether each item schedules its own runs.
func (j *Job) HasSingleItemFires() bool { return j.Continuous || j.FixedDelay > 0 }

// Behavior is what a job's handler does. The zero value sleeps for Job.Work and succeeds. In a continuous job, a handler
// repeats its behavior until that fails, and reports a success only for Mixed.
type Behavior string

const (
	// Flaky fails or times out a number of times that depends on the run id, and for some runs every time.
	Flaky Behavior = "flaky"
	// Mixed waits before some runs, and ends some attempts with a skip, an error, ErrPermanent or a retry delay.
	Mixed Behavior = "mixed"
	// Failing fails its first attempt, and every attempt of item 0 if IsFailingFire. Its job must have a retry, and the
	// steps after it no children.
	Failing Behavior = "failing"
	// Choosing is a step with one item, whose output is SelectBranch.
	Choosing Behavior = "choosing"
	// Listing is a step with one item, whose output is ListTasks.
	Listing Behavior = "listing"
	// Collecting records the output of its only parent, a ForEach step.
	Collecting Behavior = "collecting"
	// FanOut plans ListTasks, and records the results that it reduces. Its job must have no retries and no timeout.
	FanOut Behavior = "fanout"
	// Broken fails every attempt.
	Broken Behavior = "broken"
	// Loaded reports a load that is skewed toward one item, which changes every few seconds.
	Loaded Behavior = "loaded"
	// Counting increments the counter in its checkpoint after each of a few steps, and yields between steps on request.
	// Its count policy is CountRefuse.
	Counting Behavior = "counting"
	// Gated increments the counter in its checkpoint, then blocks while the test's gate is closed.
	Gated Behavior = "gated"
	// Streaming is a dataflow that processes the next RecordsPerFire numbers at each fire. Its job must fire every second
	// and use MisfireRunAll.
	Streaming Behavior = "streaming"
	// Computing uses Job.Work of CPU time, and ignores its context.
	Computing Behavior = "computing"
	// Crashing exits the process.
	Crashing Behavior = "crashing"
	// TimerQueue fires timers, and fails some of their attempts. Its job must be Continuous. Retries applies to the timers,
	// and so does Misfire, which must not be MisfireSkip.
	TimerQueue Behavior = "timers"
)

// IsFailingFire reports whether a Failing step exhausts its retries at fire.
func IsFailingFire(fire time.Time) bool { return fire.Unix()%3 == 1 }

// The size of a Streaming job's runs, batches and pipeline.
const (
	RecordsPerFire  = 10
	RecordsPerBatch = 2
	BatchesInFlight = 2
)

// GetRecordRange returns the first and the last record of a Streaming job's fire.
func GetRecordRange(fire time.Time) (first, last int64) {
	return fire.Unix()*RecordsPerFire + 1, (fire.Unix() + 1) * RecordsPerFire
}

// JobHistory is a job, the operators' commands for it, and its ledger.
type JobHistory struct {
	Job
	Workflow *JobHistory // set for a step, whose Name then includes the workflow's
	Periods  []Period    // oldest first
	Requests []Request
	Stops    []Stop
	Timers   []*TimerHistory
	Ledger   []admin.Run

	// isInferred means that only Name, Every and Ledger are known. Requests are then not checked against a list, and an
	// item needs results only from its first to its last scheduled attempt, and up to History.Through.
	isInferred bool
}

// NewJobHistories returns an empty history for each job, followed by one for each of its steps.
func NewJobHistories(jobs ...Job) (histories []*JobHistory) {
	for _, job := range jobs {
		history := &JobHistory{Job: job}
		histories = append(histories, history)
		for _, step := range job.Steps {
			step.Name = job.Name + "." + step.Name
			histories = append(histories, &JobHistory{Job: step, Workflow: history})
		}
	}
	return histories
}

// Period is a schedule that was active from After until the next period. It fires at multiples of Every, which is a
// whole number of seconds.
type Period struct {
	After    time.Time
	Every    time.Duration
	Paused   bool
	Disabled record.Items
}

// DecodePeriod returns the period that a value of a job's active key describes.
func DecodePeriod(value []byte) (Period, error) {
	active, err := record.Decode[record.Active](value)
	if err != nil {
		return Period{}, err
	}
	every, _ := time.ParseDuration(strings.TrimPrefix(active.Cron, "@every ")) // zero without a schedule
	return Period{After: active.Since.Time(), Every: every, Paused: active.Paused, Disabled: active.Disabled}, nil
}

// Request is a trigger or a backfill.
type Request struct {
	ID        string
	Count     int
	Fires     []time.Time
	Parameter string
	Parallel  int
	Items     []int                 // nil: all
	Tally     map[admin.State]int64 // of its outcome; nil: not checked
}

// MaxStopDelay is how long after a stop was sent a fire can be due that it stops. Each holder stops what is due when it
// sees the request, within the age that admin allows the last heartbeat.
const MaxStopDelay = 15 * time.Second

// Stop is an operator's stop.
type Stop struct {
	admin.StopOptions
	// Through is the latest fire that it can stop, if it names neither a request nor a fire.
	Through time.Time
	// Ended is when its outcome was read, or zero. No run of the request that it names may start afterwards.
	Ended time.Time
}
