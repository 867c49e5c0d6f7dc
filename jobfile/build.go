package jobfile

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/task"
)

// builder converts the decoded spec of one file to jobs, and reports errors that involve several keys.
type builder struct {
	*decoder
	*linker
	version fileVersion
	// isChanged is set if version differs from the file's last valid one.
	isChanged   bool
	failedStage stage

	spec          fileSpec
	file          File
	graph         stepGraph
	paths         map[string]string // the YAML path of each job, workflow, step and queue, by job name
	encodedGraphs map[string]string // by the name of each valid workflow
	declarations  []declaration
	runningJobs   map[string]bool // a cache for claim.getRank
}

// newBuilder decodes version.
func (l *linker) newBuilder(version fileVersion, fieldCache map[reflect.Type][]field) *builder {
	b := &builder{
		decoder: newDecoder(version.path, l.taskTypes, fieldCache), linker: l, version: version,
		isChanged: version.text != l.state.Files[version.getBaseName()].Text,
		paths:     map[string]string{}, encodedGraphs: map[string]string{},
	}
	if version.readErrors != nil {
		b.errors = version.readErrors
	} else if root := b.parse(version.text); root != nil {
		if b.decode(root, reflect.ValueOf(&b.spec).Elem(), "", field{}); b.hasTooManyErrors() {
			b.spec = fileSpec{}
		}
	}
	addImpliedParents(b.spec.Workflows)
	b.graph = newStepGraph(b.spec.Workflows)
	return b
}

// reserveNames adds the names that the file defines to the linker.
func (b *builder) reserveNames() {
	for i, job := range b.spec.Jobs {
		b.reserveName(job.Name, indexPath("jobs", i))
	}
	for i, w := range b.spec.Workflows {
		b.reserveName(w.Name, indexPath("workflows", i))
		b.workflows[w.Name] = workflowPosition{b, i}
		for j, step := range w.Steps {
			if step.Workflow == "" && step.Name != "" && b.paths[w.Name] == indexPath("workflows", i) {
				b.reserveName(w.Name+"."+step.Name, stepIndex{i, j}.formatPath())
			}
		}
	}
	for i, queue := range b.spec.Queues {
		b.reserveName(queue.Name, indexPath("queues", i))
	}
	b.declarePools()
}

func (b *builder) reserveName(name, path string) {
	if first, taken := b.paths[name]; taken && name != "" {
		b.rejectValue(path+".name", "the name is already used on line %d", b.lines[first])
		return
	}
	b.paths[name], b.owners[name] = path, cmp.Or(b.owners[name], b)
	if name != "" {
		b.declare(jobDeclaration, name, "", path+".name")
	}
}

// reservePreviousName declares the job's RenamedFrom as a name that no other job can have or take over.
func (b *builder) reservePreviousName(path string, job shardjob.Job) {
	if job.RenamedFrom != "" && job.RenamedFrom != job.Name { // Job.Validate reports that
		b.declare(jobDeclaration, job.RenamedFrom, "", path+".renamed_from")
	}
}

// build adds the file's entries, once all files have reserved their names.
func (b *builder) build() {
	for i, job := range b.spec.Jobs {
		b.addJob(indexPath("jobs", i), job)
	}
	for i, queue := range b.spec.Queues {
		b.addQueue(indexPath("queues", i), queue)
	}
	transports := b.graph.collectTransports()
	for i, w := range b.spec.Workflows {
		w.Annotations = jobconfig.AddTransports(w.Annotations, transports[w.Name]...)
		b.addWorkflow(i, w)
	}
	for i := range b.file.Entries {
		b.file.Entries[i].File = b.version.path
	}
	b.buildAlerts()
	b.buildHistory()
}

// suggestName returns "" after maxSuggestions calls, because each call scans all names.
func (b *builder) suggestName(name string, names iter.Seq[string]) string {
	const maxSuggestions = 20
	if b.suggestionCount++; b.suggestionCount > maxSuggestions {
		return ""
	}
	return human.FormatSuggestion(name, slices.Sorted(names))
}

func (b *builder) addJob(path string, spec jobSpec) {
	job := b.newJob(path, spec.commonSpec, nil)
	job.Continuous, job.Broadcast, job.RenamedFrom = spec.Continuous, spec.Broadcast, spec.RenamedFrom
	b.reservePreviousName(path, job)
	b.setSchedule(path, &job, spec.scheduleSpec)
	b.setExecution(path, &job, spec.executionSpec)
	b.checkJob(path, job)
	b.checkFactReferences(path, spec.Task, factScope{dates: job.Dates})
	b.file.Entries = append(b.file.Entries, Entry{
		Job: job, Type: spec.Task.Type, Task: spec.Task.Task, StartOn: b.buildStartOn(path, spec.scheduleSpec), rule: b.buildRule(path, spec.commonSpec),
	})
}

var priorities = map[string]shardjob.Priority{
	"lowest": shardjob.PriorityLowest, "low": shardjob.PriorityLow, "high": shardjob.PriorityHigh, "highest": shardjob.PriorityHighest,
}

func (b *builder) newJob(path string, s commonSpec, inheritedDates map[string]shardjob.Date) shardjob.Job {
	return shardjob.Job{
		Name: s.Name, Description: s.Description, Paused: s.Paused, Parameter: s.Parameter, Timeout: s.Timeout, Priority: priorities[s.Priority],
		Placement: sharding.Placement(s.Placement), CrashLimit: s.CrashLimit, History: s.History, Annotations: s.Annotations,
		Deadline: b.buildDeadline(path, s.Deadline), Dates: b.buildDates(path, s.Dates, inheritedDates),
	}
}

func (b *builder) setSchedule(path string, job *shardjob.Job, s scheduleSpec) {
	job.Cron, job.TimeZone, job.Exclude, job.Jitter = strings.Join(strings.Fields(s.Cron), " "), strings.TrimSpace(s.TimeZone), s.Exclude, s.Jitter
	job.Misfire, job.MisfireGrace, job.MisfireBacklog = shardjob.Misfire(s.Misfire), s.MisfireGrace, s.MisfireBacklog
	job.FixedDelay, job.Overlap, job.MaxOverlap, job.PauseAfterFailures = s.FixedDelay, shardjob.Overlap(s.Overlap), s.MaxOverlap, s.PauseAfterFailures
	zone, err := cron.LoadZone(job.TimeZone)
	if err != nil {
		b.addError(path+".time_zone", "%v", err)
		job.TimeZone, zone = "", time.UTC // so that the cron expression is still validated
	} else if schedule, err := cron.Parse(job.Cron, job.TimeZone); err == nil {
		zone = schedule.Location() // the expression may have a CRON_TZ prefix
	}
	parseDate := func(key, text string) human.Span {
		span, err := human.ParseDate(text, zone)
		if err != nil && text != "" {
			b.addError(joinPath(path, key), "%v", err)
		}
		return span
	}
	job.Start, job.End = parseDate("start", s.Start).First, parseDate("end", s.End).Last
}

func (b *builder) setExecution(path string, job *shardjob.Job, s executionSpec) {
	job.ItemParameters, job.AtMostOnce, job.MaxConcurrent, job.Pool = s.ItemParameters, s.AtMostOnce, s.MaxConcurrent, s.Pool
	b.checkPoolDeclared(path+".pool", s.Pool)
	job.Retry = b.buildRetry(path, s.Retry, job.Continuous)
	if s.Shards != nil {
		if job.Shards = *s.Shards; job.Shards == 0 {
			b.addError(path+".shards", "0 is not from 1 to %d; to run nothing, pause the job", record.MaxShards)
		}
	}
	if b.checkTask(path, s.Task) {
		if validator, ok := s.Task.Task.(task.JobValidator); ok {
			b.reportFieldErrors(path, validator.ValidateJob(*job))
		}
		*job = task.Attach(*job, b.resolvePaths(joinPath(path, s.Task.Type), s.Task.Task))
	}
}

func (b *builder) buildRetry(path string, spec *retrySpec, isContinuous bool) shardjob.Retry {
	if spec == nil {
		return shardjob.Retry{}
	}
	if b.lines[path+".retry.max"] == 0 && !isContinuous {
		b.addError(path+".retry.max", "this key is required")
	}
	return shardjob.Retry(*spec)
}

// checkTask validates the task of the mapping at path, and reports whether it has one.
func (b *builder) checkTask(path string, spec taskSpec) (hasTask bool) {
	if spec.Task != nil {
		b.reportFieldErrors(joinPath(path, spec.Type), spec.Task.Validate())
		return true
	}
	keys := slices.Sorted(maps.Keys(b.types))
	if !slices.ContainsFunc(keys, func(key string) bool { return b.invalid[joinPath(path, key)] }) {
		b.addError(path, "the task is missing; add one of %s", strings.Join(keys, ", "))
	}
	return false
}

// reportFieldErrors reports the field errors in err, whose fields are relative to path.
func (d *decoder) reportFieldErrors(path string, err error) {
	var flat task.Mistakes
	flat.Add("", err)
	if all, ok := flat.Err().(interface{ Unwrap() []error }); ok {
		for _, element := range all.Unwrap() {
			fieldError, _ := errors.AsType[*task.FieldError](element)
			d.addError(joinPath(path, fieldError.Field), "%v", fieldError.Err)
		}
	}
}

func noopHandler(context.Context, *shardjob.Shard) error { return nil }

// checkJob validates job except for its handler. checkTask reports a missing task.
func (b *builder) checkJob(path string, job shardjob.Job) {
	job.Handler = noopHandler
	b.reportValidationErrors(path, job.Validate(), nil)
	b.checkAnnotations(path, job.Annotations)
}

func (b *builder) checkAnnotations(path string, annotations map[string]string) {
	for key := range annotations {
		if strings.HasPrefix(key, "shardjob/") && b.lines[path+".annotations."+key] != 0 { // written in the file
			b.addError(path+".annotations."+key, `keys that start with "shardjob/" are reserved`)
		}
	}
}

var (
	validationErrorPattern = regexp.MustCompile(`^(?:(?:job|workflow|route|queue) ".*?": )*(?:step "(.*?)": )?(?:([A-Z][A-Za-z.]*): )?(.*)$`)
	// conflictPattern matches the start of a [jobconfig.ConflictError]. Its group is the other field.
	conflictPattern   = regexp.MustCompile(`^it cannot be combined with ([A-Z][A-Za-z.]*)`)
	camelCaseBoundary = regexp.MustCompile(`([a-z])([A-Z])`)
)

// formatKey returns the YAML path of a field of the Go API, such as retry.max_delay for Retry.MaxDelay.
func formatKey(field string) string {
	return strings.ToLower(camelCaseBoundary.ReplaceAllString(field, "${1}_$2"))
}

// reportValidationErrors reports an error of the Go API. Each of its lines may name a step and a field.
func (b *builder) reportValidationErrors(path string, err error, steps map[string]string) {
	if err == nil {
		return
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		parts, errorPath := validationErrorPattern.FindStringSubmatch(line), path
		if step, known := steps[parts[1]]; known {
			errorPath = step
		}
		message := strings.Replace(parts[3], "add it to After", "add it to after", 1)
		if conflict := conflictPattern.FindStringSubmatch(message); conflict != nil {
			message = strings.Replace(message, conflict[1], formatKey(conflict[1]), 1)
		}
		b.addError(joinPath(errorPath, formatKey(parts[2])), "%s", message)
	}
}
