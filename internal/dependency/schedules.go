package dependency

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// maxCandidates bounds the fires of the waiting job that one search examines. It covers over two
// years of a daily job.
const maxCandidates = 1000

// Annotation holds a job's condition, as JSON.
const Annotation = "shardjob/depends"

// Job is the part of a job's settings that CheckSchedules needs.
type Job struct {
	Cron, Zone string
	// Workflow is set for a step, which has that workflow's fire times.
	Workflow string
	// Condition is the value of Annotation, or empty.
	Condition string
	// StartOn is the value of record.AnnotationStartOn, or empty.
	StartOn string
	// HasSingleItemFires is set for a continuous or fixed-delay job.
	HasSingleItemFires bool
}

// SingleItemReason says why no run can depend on a job with Job.HasSingleItemFires.
const SingleItemReason = "it is continuous or has a fixed delay, so its items share no fire that could succeed"

// condition is the stored form of depend.Condition.
type condition struct {
	Job    string      `json:"job"`
	Window string      `json:"window"`
	And    []condition `json:"and"`
	Or     []condition `json:"or"`
}

// matcher tests fires of a waiting job against the schedules of the jobs in its condition.
type matcher struct {
	getJob func(string) Job
	zone   *time.Location // of the windows
	// zoneOverride, if set, replaces the time zone of every upstream schedule.
	zoneOverride *time.Location
	// lastMismatch describes the last single condition that a fire did not meet.
	lastMismatch func() string
}

// listSources returns the named job, and then each workflow or upstream job from which it has its fire times.
func listSources(name string, getJob func(string) Job) (sources []Job) {
	for visited := map[string]bool{}; name != "" && !visited[name]; {
		job := getJob(name)
		sources, visited[name], name = append(sources, job), true, cmp.Or(job.Workflow, job.StartOn)
	}
	return sources
}

// getOrigin returns the job whose schedule gives the named one its fire times.
func getOrigin(name string, getJob func(string) Job) Job {
	if sources := listSources(name, getJob); len(sources) > 0 {
		return sources[len(sources)-1]
	}
	return Job{}
}

// compileSchedule returns nil for a job with no valid cron. It ignores Start, End and Exclude, so that
// a program does not stop being valid when a date passes.
func compileSchedule(job Job) *cron.Schedule {
	schedule, _ := timeline.Compile(record.Schedule{Cron: job.Cron, Zone: job.Zone})
	return schedule
}

// CheckSchedules returns an error if no scheduled fire of the named job can meet its condition, or if some cannot
// only because the time zones differ. getJob returns the zero Job for an unknown name.
func CheckSchedules(name string, getJob func(string) Job) error {
	var root condition
	job, origin := getJob(name), getOrigin(name, getJob)
	if job.StartOn != "" && getJob(job.StartOn).HasSingleItemFires {
		return fmt.Errorf("job %q cannot start on job %q: %s", name, job.StartOn, SingleItemReason)
	}
	if json.Unmarshal([]byte(job.Condition), &root) != nil {
		return nil // package depend validates a condition before it stores it
	}
	if err := checkModes(root, job, getJob); err != nil {
		return fmt.Errorf("the dependency of job %q on %w", name, err)
	}
	schedule := compileSchedule(origin)
	if schedule == nil {
		return nil
	}
	m := &matcher{getJob: getJob, zone: schedule.Location()}
	sources := listSources(name, getJob)
	if i := slices.IndexFunc(sources, func(source Job) bool { return source.Zone != "" }); i >= 0 {
		zone, _ := cron.LoadZone(sources[i].Zone) // Job.Validate reports an unknown zone
		m.zone = cmp.Or(zone, m.zone)
	}
	now := time.Now()
	subject := func() string {
		return fmt.Sprintf("the dependency of job %q (cron %q in %s)", name, origin.Cron, schedule.Location())
	}
	if !m.hasMatchingFire(root, schedule, now) {
		return fmt.Errorf("%s can never be met: %s; align the schedules, or use a wider window", subject(), m.lastMismatch())
	}
	if !m.hasOtherZone(root) {
		return nil
	}
	inOneZone := &matcher{getJob: getJob, zone: m.zone, zoneOverride: m.zone}
	if !m.findUnmetFire(root, schedule, now).IsZero() && inOneZone.findUnmetFire(root, schedule, now).IsZero() {
		return fmt.Errorf("%s cannot be met all year, because the time zones differ: %s; use one time zone, or a wider window", subject(), m.lastMismatch())
	}
	return nil
}

// checkModes returns an error for the first part of c that the modes of dependent or of an upstream job rule out.
func checkModes(c condition, dependent Job, getJob func(string) Job) error {
	switch window, _ := ParseWindow(c.Window); {
	case c.Job == "":
	case getJob(c.Job).HasSingleItemFires:
		return fmt.Errorf("job %q can never be met: %s", c.Job, SingleItemReason)
	case dependent.HasSingleItemFires && window.Name == SameFire:
		return fmt.Errorf(`job %q can never be met: a continuous or fixed-delay job has no fire time in common with it; use a window such as "today"`, c.Job)
	}
	for _, part := range slices.Concat(c.And, c.Or) {
		if err := checkModes(part, dependent, getJob); err != nil {
			return err
		}
	}
	return nil
}

// hasMatchingFire reports whether a fire of schedule after now meets root, or the schedule has ended.
func (m *matcher) hasMatchingFire(root condition, schedule *cron.Schedule, now time.Time) bool {
	firstFire := schedule.Next(now)
	if firstFire.IsZero() {
		return true
	}
	for i, fire := 0, firstFire; i < maxCandidates && !fire.IsZero(); i++ {
		earliest := m.getEarliestMatch(root, fire)
		if earliest.Equal(fire) {
			return true
		}
		fire = schedule.Next(earliest.Add(-time.Millisecond))
	}
	m.getEarliestMatch(root, firstFire) // so that lastMismatch names the next fire
	return false
}

// findUnmetFire returns a fire of schedule in the year after now that does not meet root, or zero. It
// examines the first fire of each day.
func (m *matcher) findUnmetFire(root condition, schedule *cron.Schedule, now time.Time) time.Time {
	for day := range 366 {
		_, endOfDay := Window{Name: Today}.GetBounds(now.In(m.zone).AddDate(0, 0, day))
		if fire := schedule.Next(endOfDay.Time()); !fire.IsZero() && !m.getEarliestMatch(root, fire).Equal(fire) {
			return fire
		}
	}
	return time.Time{}
}

func (m *matcher) hasOtherZone(c condition) bool {
	if schedule := compileSchedule(getOrigin(c.Job, m.getJob)); schedule != nil {
		return schedule.Location().String() != m.zone.String()
	}
	return slices.ContainsFunc(c.And, m.hasOtherZone) || slices.ContainsFunc(c.Or, m.hasOtherZone)
}

// getEarliestMatch returns fire if c can be met for it, and otherwise a later lower bound of the
// fire times for which it can. A job with no known schedule can always succeed.
func (m *matcher) getEarliestMatch(c condition, fire time.Time) time.Time {
	if c.Job != "" {
		return m.getEarliestJobMatch(c, fire.In(m.zone))
	}
	bounds := []time.Time{}
	for _, part := range slices.Concat(c.And, c.Or) {
		bounds = append(bounds, m.getEarliestMatch(part, fire))
	}
	if len(c.Or) > 0 {
		return slices.MinFunc(bounds, time.Time.Compare)
	}
	return slices.MaxFunc(append(bounds, fire), time.Time.Compare)
}

func (m *matcher) getEarliestJobMatch(c condition, fire time.Time) time.Time {
	upstream := getOrigin(c.Job, m.getJob)
	schedule := compileSchedule(upstream)
	window, err := ParseWindow(c.Window)
	if schedule == nil || err != nil {
		return fire
	}
	first, last := window.GetBounds(fire)
	var shift time.Duration // from an upstream fire to the same wall clock time in zoneOverride
	if m.zoneOverride != nil {
		_, upstreamOffset := fire.In(schedule.Location()).Zone()
		_, overrideOffset := fire.In(m.zoneOverride).Zone()
		shift = time.Duration(upstreamOffset-overrideOffset) * time.Second
	}
	next := schedule.Next(first.Time().Add(-shift - time.Millisecond))
	if next.IsZero() || record.At(next.Add(shift)) <= last {
		return fire
	}
	m.lastMismatch = func() string {
		return fmt.Sprintf("job %q (cron %q in %s) has no fire in the window %q of the fire at %s",
			c.Job, upstream.Cron, schedule.Location(), window.Name, fire.Format(time.RFC3339))
	}
	next = next.Add(shift).In(m.zone)
	switch {
	case window.IsPast(): // the window moves only at midnight
		_, endOfDay := Window{Name: Today}.GetBounds(fire)
		return max(record.At(next), endOfDay+1).Time()
	case window.Name == ThisHour, window.Name == Today:
		start, _ := window.GetBounds(next)
		return start.Time()
	}
	return next
}
