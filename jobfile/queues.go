package jobfile

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"strings"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/sharding"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/timer"
)

// defaultQueueConcurrency is below package timer's default, because each task is a process or a connection. At 1,000,
// timers that are due together would exhaust a process's descriptors or a database's connections, and fail.
const defaultQueueConcurrency = 32

const payloadFact = "timer_payload"

type (
	queueConfig = timer.Config[json.RawMessage]
	queueEvent  = timer.Event[json.RawMessage]
)

func (b *builder) addQueue(path string, spec queueSpec) {
	config := queueConfig{
		Name: spec.Name, Description: spec.Description, Annotations: spec.Annotations,
		Shards: cmp.Or(spec.Shards, timer.DefaultShards), Placement: sharding.Placement(spec.Placement),
		Concurrency: cmp.Or(spec.Concurrency, defaultQueueConcurrency), MaxFailed: spec.MaxFailed,
		Timeout: spec.Timeout, Retry: b.buildRetry(path, spec.Retry, false), CrashLimit: spec.CrashLimit,
		Misfire: shardjob.Misfire(spec.Misfire), MisfireGrace: spec.MisfireGrace, MisfireBacklog: spec.MisfireBacklog,
	}
	withHandler := config
	withHandler.Handler = func(context.Context, queueEvent) error { return nil }
	b.reportValidationErrors(path, withHandler.Validate(), nil)
	b.checkAnnotations(path, spec.Annotations)
	b.checkTask(path, spec.Task)
	b.checkNeedsNoCheckpoint(path, "a timer", spec.Task)
	if t, isHTTP := spec.Task.Task.(*httptask.Config); isHTTP {
		taskPath := joinPath(path, spec.Task.Type)
		if t.ParameterAsBody {
			b.addError(taskPath+".parameter_as_body", "a queue has no parameter; remove the key, and the timer's payload is the body")
		}
		if t.Output {
			b.addError(taskPath+".output", "a timer's output is not stored; remove the key")
		}
		if method := strings.ToUpper(t.Method); t.Body == "" && method != http.MethodGet && method != http.MethodHead {
			t.BodyFrom = cmp.Or(t.BodyFrom, payloadFact)
		}
	}
	job := shardjob.Job{
		Name: config.Name, Description: config.Description, Annotations: config.Annotations, Continuous: true, Paused: spec.Paused,
		Shards: config.Shards, Placement: config.Placement, Dates: b.buildDates(path, spec.Dates, nil),
	}
	b.checkFactReferences(path, spec.Task, factScope{dates: job.Dates, isQueue: true})
	b.file.Entries = append(b.file.Entries, Entry{
		Job: job, Type: spec.Task.Type, Task: spec.Task.Task, queue: &config,
		queueTask: b.resolvePaths(joinPath(path, spec.Task.Type), spec.Task.Task),
	})
}

// buildQueueJob returns the job that fires the queue's timers on sched, and passes each to the task as facts.
func (e Entry) buildQueueJob(sched *shardjob.Scheduler, annotations map[string]string) (shardjob.Job, error) {
	config, handler := *e.queue, e.queueTask.Handler()
	config.Annotations = annotations
	if limit := sched.Config().MaxConcurrent; limit > 0 {
		config.Concurrency = min(config.Concurrency, limit)
	}
	request, isHTTP := e.Task.(*httptask.Config)
	isBody := isHTTP && request.BodyFrom == payloadFact
	config.Handler = func(ctx context.Context, event queueEvent) error {
		event.Shard.Dates = e.Job.Dates
		facts := map[string]string{"timer_id": event.ID, payloadFact: formatPayload(event.Payload, isBody)}
		return handler(task.WithFacts(ctx, facts), event.Shard)
	}
	job, _, err := timer.NewJob(sched, config)
	job.Paused = e.Job.Paused
	return job, err
}

// formatPayload returns "" for null. A JSON string keeps its quotes only in an HTTP body, whose receiver parses JSON.
func formatPayload(payload json.RawMessage, isBody bool) string {
	var text string
	if err := json.Unmarshal(payload, &text); err != nil || isBody && string(payload) != "null" {
		return string(payload)
	}
	return text
}
