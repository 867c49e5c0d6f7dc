// Package jobfile reads the YAML files of "shardjob run": jobs, workflows and timer queues whose handlers are
// tasks, with their alerts and history. docs/jobfile.md is its manual.
package jobfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/container"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/shell"
	"github.com/shardjob/shardjob/task/sqltask"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

// maxFileBytes is the size limit of a job file or a crontab.
const maxFileBytes = 16 << 20

// Type describes a task type.
type Type struct {
	// New returns a pointer to an empty config. That is a struct with yaml tags, whose fields are
	// strings, numbers, bools, durations, and slices, maps, structs and pointers of those.
	New func() task.Task
	// Short is the key that is set by a value that is not a mapping, as in `shell: echo`. Empty: none.
	Short string
}

// Types maps a job's YAML key to a task type. A job's own keys take precedence.
type Types map[string]Type

// Builtin returns the task types of "shardjob run", in a new map that callers may extend.
func Builtin() Types {
	return Types{
		"shell":     {func() task.Task { return new(shell.Config) }, "script"},
		"exec":      {func() task.Task { return new(shell.Config) }, "command"},
		"http":      {func() task.Task { return new(httptask.Config) }, "url"},
		"sql":       {func() task.Task { return new(sqltask.Config) }, ""},
		"container": {func() task.Task { return new(container.Config) }, "image"},
	}
}

// Diagnostic is an error or a note about one line of a file.
type Diagnostic struct {
	File    string `json:"file"`
	Line    int    `json:"line"`
	Message string `json:"message"`
}

// String returns "file:line: message".
func (d Diagnostic) String() string { return fmt.Sprintf("%s:%d: %s", d.File, d.Line, d.Message) }

// Diagnostics is the error for invalid files, sorted by file and line.
type Diagnostics []Diagnostic

// Error returns one line for each element.
func (list Diagnostics) Error() string {
	lines := make([]string, len(list))
	for i, diagnostic := range list {
		lines[i] = diagnostic.String()
	}
	return strings.Join(lines, "\n")
}

// Entry is a job, a workflow, a step or a timer queue.
type Entry struct {
	// Job holds the settings. A step's Name is "<workflow>.<step>". A queue's job is continuous, and has no Handler.
	Job shardjob.Job
	// Type is the task's key, or "workflow". Task is nil for a workflow.
	Type string
	Task task.Task
	// Workflow is the name of a step's workflow. It is empty for other entries.
	Workflow string
	// StartOn is the job whose success starts this one, or empty.
	StartOn string
	// File is the path of the file that defines the entry.
	File string

	rule  *depend.Rule
	queue *queueConfig // without its Handler
	// queueTask is a queue's Task with its paths resolved.
	queueTask task.Task
}

// IsTimerQueue reports whether the entry is in the section "queues".
func (e Entry) IsTimerQueue() bool { return e.queue != nil }

// isEqual ignores the handlers, which are derived from the tasks, and the files, between which a job can move.
func (e Entry) isEqual(other Entry) bool {
	e.Job.Handler, other.Job.Handler, e.File = nil, nil, other.File
	return reflect.DeepEqual(e, other)
}

// File is a valid job file, or the union of those in a directory.
type File struct {
	// Paths lists the files.
	Paths []string
	// IsDirectory is set for a directory. SkippedDirectories lists its subdirectories with YAML files, which are not read.
	IsDirectory        bool
	SkippedDirectories []string
	// Entries lists each job that Apply registers.
	Entries []Entry
	// Pools is the size of each pool that the file declares.
	Pools map[string]int

	workflows []workflow.Workflow
	alerts    []alertSpec
	history   *historySpec
}

// Apply adds the file's pools, jobs, workflows and queues to sched, replacing any with the same names.
func (f *File) Apply(sched *shardjob.Scheduler) error { return f.Reapply(sched, &File{}) }

// Reapply is like Apply, for a scheduler to which previous has been applied. It does not replace a continuous job that
// is the same in both files, since that would restart its tasks. A job that sched refuses does not stop the others.
func (f *File) Reapply(sched *shardjob.Scheduler, previous *File) error {
	if len(f.Pools) > 0 {
		pools := maps.Collect(maps.All(sched.Config().Pools))
		maps.Copy(pools, f.Pools)
		if err := sched.SetPools(pools); err != nil {
			return err
		}
	}
	continuous := map[string]Entry{}
	for _, entry := range previous.Entries {
		if entry.Job.Continuous {
			continuous[entry.Job.Name] = entry
		}
	}
	jobs, unbuilt := map[string]shardjob.Job{}, map[string]bool{}
	var errs []error
	for _, entry := range f.Entries {
		job, err := entry.buildJob(sched)
		if err != nil {
			errs, unbuilt[cmp.Or(entry.Workflow, entry.Job.Name)] = append(errs, err), true
			continue
		}
		if jobs[job.Name] = job; entry.Workflow == "" && entry.Task != nil {
			register := sched.Replace
			if job.Continuous && entry.isEqual(continuous[job.Name]) {
				register = sched.Register // an operator may have deleted the job
			}
			if err := register(job); err != nil && !errors.Is(err, shardjob.ErrAlreadyRegistered) {
				errs = append(errs, err)
			}
		}
	}
	for _, w := range f.workflows {
		if unbuilt[w.Name] {
			continue
		}
		w.Job, w.Steps = jobs[w.Name], slices.Clone(w.Steps)
		for i, step := range w.Steps {
			if step.Handler != nil {
				w.Steps[i].Job = jobs[w.Name+"."+step.Name]
				w.Steps[i].Name = step.Name
			}
		}
		errs = append(errs, workflow.Replace(sched, w))
	}
	return errors.Join(errs...)
}

// buildJob returns the job to register with sched.
func (e Entry) buildJob(sched *shardjob.Scheduler) (shardjob.Job, error) {
	job := e.Job
	job.Annotations = e.annotateTask()
	if e.queue != nil {
		return e.buildQueueJob(sched, job.Annotations)
	}
	var err error
	if e.rule != nil {
		job, err = depend.Apply(sched, job, *e.rule)
	}
	if e.StartOn != "" && err == nil {
		job, err = depend.StartOn(sched, job, e.StartOn)
	}
	return job, err
}
