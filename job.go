package shardjob

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/sharding"
)

// Handler does one item's work for one fire. Nil means that the work is done, even if ctx was cancelled. An error or
// a panic is a failed attempt.
//
// A handler should return soon after ctx is cancelled; [context.Cause] gives the reason. It may be called again for
// the same run after a crash, with [Shard.Recovered] set.
type Handler func(ctx context.Context, s *Shard) error

// Middleware wraps each attempt of a handler. It is the hook for before and after each run.
type Middleware func(next Handler) Handler

// Job is a name, a schedule, a shard count and a handler. Only Name and Handler are required.
//
// Instances agree on all fields except the functions and Dates. While two versions of a service overlap, the settings
// that most instances declare apply.
type Job struct {
	// Name is unique in the namespace, and matches [A-Za-z0-9._-]+.
	Name string
	// RenamedFrom is the job's previous name. Once no live instance has that name, its pause, overrides, cursors,
	// checkpoints, requests and history move to Name; until then the job waits. It has no effect if there is no such
	// job, so it can stay. Empty: a new Name is a new job.
	RenamedFrom string
	// Description is shown to operators.
	Description string
	// Handler is called once for each item at each fire.
	Handler Handler

	// Cron is the schedule, as [ParseCron] reads it. Empty: the job runs only when triggered.
	Cron string
	// TimeZone is an IANA name such as "Europe/Berlin". Empty: UTC, never the host's zone.
	TimeZone string
	// Start and End limit the schedule to the fires between them, both included. Zero: no limit.
	Start, End time.Time
	// Exclude lists dates in TimeZone on which the job does not fire, as "2027-12-25" or
	// "2027-12-24..2027-12-26".
	Exclude []string
	// Jitter delays every fire by a fixed offset below it, which is derived from the job's name and is the same on
	// all instances. It does not change [Shard.FireTime].
	Jitter time.Duration

	// FixedDelay schedules each item by itself, in place of Cron: its next run starts this long after its last one
	// ended, however that ended. A new job's first runs start at once.
	FixedDelay time.Duration
	// Continuous runs the handler for as long as its instance holds the item, in place of Cron. The handler's
	// context is cancelled on a move, a drain, a pause or a change of the job, and its successor starts only after it
	// has returned. Any other return is a failure, and the handler restarts after Retry's delay, which by default
	// doubles from a second to a minute.
	Continuous bool
	// Broadcast runs each fire once on every live instance that has the job and matches Placement's selector, in
	// place of Shards. [Shard.Count] is the number of those instances.
	Broadcast bool

	// Shards is the number of items, up to 100,000. Zero: 1.
	Shards int
	// Placement selects which instances get which items. Zero: sticky and balanced over all of them.
	Placement sharding.Placement
	// Parameter is passed to every item, and ItemParameters to the item of each key. They are stored unencrypted.
	Parameter      string
	ItemParameters map[int]string
	// Dates names up to 64 business dates for [Shard.Date]. A name has lower-case letters, digits and '_'. Like
	// Handler, they belong to the code that registers the job, and are not stored.
	Dates map[string]Date

	// Misfire is the policy for fires that an item could not start on time. Zero: [MisfireRunOnce].
	Misfire Misfire
	// MisfireGrace is how late [MisfireSkip] still starts a fire. Keep it above the lease TTL, or a
	// failover skips a fire. Zero: a minute, or three lease TTLs if that is longer.
	MisfireGrace time.Duration
	// MisfireBacklog is how many of the newest missed fires [MisfireRunAll] runs. Zero: 1,000.
	MisfireBacklog int

	// Overlap is the policy for a fire that comes due while the item's last one runs. Zero: [OverlapWait].
	Overlap Overlap
	// MaxOverlap is how many scheduled runs of an item [OverlapAllow] runs at once, up to 64. Zero: 10.
	MaxOverlap int

	// Timeout cancels the context of each attempt. Zero: none.
	Timeout time.Duration
	// Deadline is when each fire must have succeeded: a time of day in TimeZone, such as "06:00", at its first
	// occurrence after the fire, or a duration after the fire, such as "90m". A miss is reported by package alert, by
	// admin's Status and in the metrics, and cancels nothing. Empty: none.
	Deadline string
	// Retry is the policy for failed attempts. Zero: no retries.
	Retry Retry
	// AtMostOnce disables failover: a run that a crash, a lost lease or a drain interrupts is recorded as
	// interrupted instead of being run again.
	AtMostOnce bool
	// CrashLimit is how many consecutive holders may crash with a run before it fails. A checkpoint or a clean
	// handover resets the count. Zero: 3.
	CrashLimit int
	// Paused pauses the job in the write that first stores it with this field set, so a new job has no fire before. It
	// applies once for each job: a resume outlives every restart and deploy, and clearing the field resumes nothing.
	Paused bool
	// PauseAfterFailures pauses the job after this many consecutive failed fires, until an operator resumes it. Zero:
	// never.
	PauseAfterFailures int

	// Priority orders runs that wait for one of [Config.MaxConcurrent] slots, or for a permit of Pool. Zero: normal.
	Priority Priority
	// MaxConcurrent limits the job's concurrent handlers in the whole cluster. A run that waits for a permit holds
	// no slot, and the wait is outside Timeout. Zero: no limit.
	MaxConcurrent int
	// Pool names one of [Config.Pools]. Each attempt needs one of its permits, and waits as for MaxConcurrent.
	Pool string

	// WaitFor is called before each attempt, outside Timeout, to block the run until a condition is met; see
	// [Shard.Wait]. Its error is the attempt's.
	WaitFor Handler

	// BeforeFire is called once in the cluster before a fire's first handler, and its items wait for it. Its error
	// is that of each item's attempt, so a retry calls it again; [NoRetry], [RetryAfter] and [Skip] work as in a
	// handler. It is also called again if the run that called it is interrupted first. Each call has its own
	// Timeout. With BeforeFire, an item of a backfill stays within 200 fires of the slowest.
	BeforeFire func(ctx context.Context, fire Fire) error
	// AfterFire is called once in the cluster after all of a fire's items have ended, unless none of
	// them made an attempt. Calls come one at a time, each with a Timeout of its own, and later fires
	// do not wait for them. A call is repeated only after a crash, a lost lease or a drain that times
	// out. Its error is logged.
	AfterFire func(ctx context.Context, fire Fire, outcome Outcome) error

	// History is how many fires the ledger keeps of this job. Zero: the namespace's setting.
	History int
	// Annotations are stored with the settings, for tools. Keys that start with "shardjob/" are
	// reserved.
	Annotations map[string]string
}

// Misfire is a policy for fires that an item could not start on time, because its last run was long or no instance
// was live. Every fire that a policy does not run is recorded as skipped.
type Misfire string

const (
	// MisfireRunOnce runs the newest fire that is due.
	MisfireRunOnce Misfire = record.MisfireRunOnce
	// MisfireRunAll runs each missed fire, in order.
	MisfireRunAll Misfire = record.MisfireRunAll
	// MisfireSkip runs the newest fire only if the item was idle when it came due, and it is within
	// [Job.MisfireGrace].
	MisfireSkip Misfire = record.MisfireSkip
)

// Overlap is a policy for a fire that comes due while the item's last scheduled run has not ended.
type Overlap string

const (
	// OverlapWait lets the run finish, and then applies [Job.Misfire].
	OverlapWait Overlap = record.OverlapWait
	// OverlapCancel cancels the run, and starts the fire once its handler has returned.
	OverlapCancel Overlap = record.OverlapCancel
	// OverlapAllow starts the fire beside the run, up to [Job.MaxOverlap]. The runs share the item's checkpoint.
	OverlapAllow Overlap = record.OverlapAllow
)

// Retry is how a run's failed attempts are repeated. A run holds no slot while it waits, and the
// item's later scheduled fires wait for it.
type Retry struct {
	// Max is the number of retries, so a run has up to Max+1 attempts. Zero: none.
	Max int
	// Delay is the wait before the first retry. Zero: a second.
	Delay time.Duration
	// Factor, from 1 to 1,000, multiplies the delay for each further retry. Zero: the delay is fixed.
	Factor float64
	// MaxDelay caps a growing delay. Zero: an hour, or Delay if that is longer.
	MaxDelay time.Duration
	// Jitter is the fraction of each delay, from 0 to 1, that may be subtracted at random.
	Jitter float64
}

// Priority orders runs that wait for a slot. A low priority is delayed, but never starved.
type Priority int

// The five priorities.
const (
	PriorityLowest Priority = iota - 2
	PriorityLow
	PriorityNormal
	PriorityHigh
	PriorityHighest
)

// Fire is what all items of one fire have in common. A rerun is a fire of its own.
type Fire struct {
	// Job, FireTime, Request, Count and Parameter are as in [Shard].
	Job       string
	FireTime  time.Time
	Request   string
	Count     int
	Parameter string
}

// Outcome is how a fire's items ended.
type Outcome struct {
	// State is the worst of their states, which are, from the worst: "failed", "timed_out",
	// "interrupted", "stopped", "skipped" and "succeeded".
	State string
	// Message is that of the first item in that state.
	Message string
	// These count the items. Failed includes those that timed out or were interrupted.
	Succeeded, Failed, Stopped, Skipped int
	// Started is the first item's start, and Ended the last one's end.
	Started, Ended time.Time

	instances string // separated by spaces; a slice would make Outcome incomparable
}

// Instances returns the instance of each item of a [Job.Broadcast] fire, including any that died. It is empty for
// other jobs.
func (o Outcome) Instances() []string { return strings.Fields(o.instances) }

func (j Job) buildSpec() *record.Spec {
	spec := &record.Spec{
		Description: j.Description,
		Cron:        j.Cron, Zone: j.TimeZone, Start: record.At(j.Start), End: record.At(j.End), Exclude: j.Exclude,
		Jitter: record.Duration(j.Jitter),
		Shards: cmp.Or(j.Shards, 1), Placement: record.Placement(j.Placement),
		Parameter: j.Parameter, ItemParameters: j.ItemParameters,
		Misfire: string(j.Misfire), MisfireGrace: record.Duration(j.MisfireGrace), MisfireBacklog: j.MisfireBacklog,
		Timeout: record.Duration(j.Timeout),
		Retry: record.Retry{
			Max: j.Retry.Max, Delay: record.Duration(j.Retry.Delay), Factor: j.Retry.Factor,
			MaxDelay: record.Duration(j.Retry.MaxDelay), Jitter: j.Retry.Jitter,
		},
		AtMostOnce: j.AtMostOnce, CrashLimit: j.CrashLimit,
		Priority: int(j.Priority), MaxConcurrent: j.MaxConcurrent,
		History: j.History, Annotations: j.Annotations}
	if policy := CountPolicyOf(j.Handler); policy != "" {
		spec.Annotate(record.AnnotationCountPolicy, string(policy))
	}
	if j.Paused {
		spec.Annotate(record.AnnotationPaused, "true")
	}
	if j.RenamedFrom != "" {
		spec.Annotate(record.AnnotationRenamedFrom, j.RenamedFrom)
	}
	if j.Deadline != "" {
		spec.Annotate(record.AnnotationDeadline, j.Deadline)
	}
	spec.SetModes(record.Modes{
		Continuous: j.Continuous, Broadcast: j.Broadcast, FixedDelay: j.FixedDelay, Overlap: string(j.Overlap), MaxOverlap: j.MaxOverlap,
		Pool: j.Pool, PauseAfterFailures: j.PauseAfterFailures,
	})
	if j.Placement.Strategy == sharding.Load {
		spec.RequireCapability(record.CapabilityModes)
	}
	return spec
}
