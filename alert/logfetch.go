package alert

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/runlog/logclient"
)

const (
	defaultLogTimeout = 3 * time.Second
	// maxLogsPerMessage bounds a message's size, and the reads that many simultaneous failures cause.
	maxLogsPerMessage = 20
	// uploadPollInterval is how often LogConfig.Shared is listed while an upload may be in flight.
	uploadPollInterval = 200 * time.Millisecond
	// maxUploadAge is the time after an attempt's end from which a missing upload is no longer waited for.
	maxUploadAge = 10 * time.Second
)

// LogConfig says where the log of a failed attempt is read. All sources that are set are read concurrently.
type LogConfig struct {
	// Sources are asked for every log. This process's runlog.Store suffices if no other process runs the jobs.
	Sources []logclient.Source
	// Shared is the logstore.Store to which the instances upload their logs.
	Shared logclient.Source
	// Token returns the token for the logs at an instance's LogURL. Nil: no instance is asked.
	Token func(logURL string) string
	// Transport makes the requests to instances. Nil: [http.DefaultTransport].
	Transport http.RoundTripper
	// Timeout is the time after which a message is sent without the logs that are not read yet. Zero: 3 s.
	Timeout time.Duration
}

func (c *LogConfig) validate() error {
	switch {
	case len(c.Sources) == 0 && c.Shared == nil && c.Token == nil:
		return errors.New("the field Logs has no source; set its Sources, Shared or Token")
	case slices.Contains(c.Sources, nil):
		return errors.New("the field Logs.Sources has a nil element")
	case c.Timeout < 0:
		return fmt.Errorf("the field Logs.Timeout is %v, and cannot be negative", c.Timeout)
	}
	return nil
}

// findFailedRunID returns the run of the lowest failed item, preferring those in state. It returns "" if none failed.
func findFailedRunID(fire *follow.Fire, state record.State) string {
	var first *record.Result
	for _, r := range fire.Results {
		if !slices.Contains(failedStates, r.State) && !isSuperseded(r) {
			continue
		}
		if first == nil || r.State == state && first.State != state || (r.State == state) == (first.State == state) && r.Item < first.Item {
			first = &r
		}
	}
	if first == nil {
		return ""
	}
	return first.GetRunID(fire.Job)
}

var failedStates = []admin.State{admin.Failed, admin.TimedOut, admin.Interrupted}

// logFetcher reads the logs of one route's alerts. Only the delivery goroutine calls addLogs.
type logFetcher struct {
	client *admin.Client
	config LogConfig
	// previous has the logs of the last message by Alert.RunID, so that a retry does not read them again.
	previous map[string]*Log
}

// newLogFetcher returns nil if route's alerts have no logs.
func newLogFetcher(client *admin.Client, config *LogConfig, route *Route) *logFetcher {
	if config == nil || route.OmitLogs {
		return nil
	}
	f := &logFetcher{client: client, config: *config}
	f.config.Timeout = cmp.Or(config.Timeout, defaultLogTimeout)
	return f
}

// addLogs returns a copy of alerts with their logs. It returns within the timeout even if a source does not.
func (f *logFetcher) addLogs(ctx context.Context, alerts []Alert) []Alert {
	ctx, cancel := context.WithTimeout(ctx, f.config.Timeout)
	defer cancel()
	alerts = slices.Clone(alerts)
	listInstances := sync.OnceValues(func() ([]admin.Instance, error) { return f.client.Instances(ctx) })
	var fetches sync.WaitGroup
	logCount := 0
	for i := range alerts {
		a := &alerts[i]
		if a.RunID == "" || logCount == maxLogsPerMessage {
			continue
		}
		logCount++
		if a.Log = f.previous[a.RunID]; a.Log == nil {
			fetches.Go(func() { a.Log = f.fetchLog(ctx, a.Job, a.RunID, listInstances) })
		}
	}
	fetches.Wait()
	f.previous = map[string]*Log{}
	for _, a := range alerts {
		if a.Log != nil && a.Log.Error == "" {
			f.previous[a.RunID] = a.Log
		}
	}
	return alerts
}

// fetchLog returns nil if the run has no log.
func (f *logFetcher) fetchLog(ctx context.Context, job, runID string, listInstances func() ([]admin.Instance, error)) *Log {
	_, query, _ := status.ParseRunID(runID) // findFailedRunID has formatted it, possibly with a former name of job
	run, err := f.findFailedRun(ctx, job, admin.Query{FireTime: query.FireTime, Request: query.Request, Items: query.Items})
	if err != nil {
		return &Log{RunID: runID, Error: formatLogError(err)}
	} else if run == nil {
		return nil
	}
	sources, err := f.listSources(run, listInstances)
	tail := f.readSources(ctx, run, sources)
	log := &Log{RunID: run.ID, Attempt: max(tail.attempt.Number, run.Attempts), Instance: run.Instance, Text: tail.text, Partial: tail.attempt.Partial}
	if run.State == admin.Interrupted { // run.Instance has only recorded the interruption
		log.Instance = ""
	}
	switch {
	case tail.text != "":
		return log
	case tail.isFinal, err == nil && tail.err == nil:
		return nil
	}
	log.Error = formatLogError(errors.Join(err, tail.err))
	return log
}

func formatLogError(err error) string {
	return record.TruncateText(strings.ReplaceAll(err.Error(), "\n", "; "), 300)
}

// findFailedRun returns the newest failed run that matches query or, for a workflow, that of the step which failed
// first. It returns nil if no attempt has failed.
func (f *logFetcher) findFailedRun(ctx context.Context, job string, query admin.Query) (*admin.Run, error) {
	workflowRun, err := f.client.WorkflowRun(ctx, job, admin.WorkflowQuery{FireTime: query.FireTime, Request: query.Request})
	if err == nil {
		steps := slices.DeleteFunc(workflowRun.Steps, func(step admin.StepRun) bool {
			return step.Request == "" || !slices.Contains(failedStates, step.State) && (step.State != admin.Stopped || workflowRun.State != admin.TimedOut)
		})
		if len(steps) == 0 {
			return nil, nil
		}
		step := slices.MinFunc(steps, func(a, b admin.StepRun) int { return a.Ended.Compare(b.Ended) })
		return f.findFailedRun(ctx, step.Job, admin.Query{Request: step.Request})
	} else if !errors.Is(err, admin.ErrNoWorkflow) {
		return nil, err
	}
	for _, states := range [][]admin.State{failedStates, {admin.Stopped}} {
		query.States, query.Limit = states, 1
		runs, err := f.client.Runs(ctx, job, query)
		if len(runs) == 0 && err != nil {
			return nil, err
		} else if len(runs) == 0 || runs[0].Attempts == 0 && runs[0].State != admin.Interrupted {
			continue
		}
		run := &runs[0]
		if run.Attempts > 1 && run.Request == "" { // a continuous run has one attempt, and counts consecutive failures
			stored, err := f.client.Job(ctx, job)
			if err != nil {
				return nil, err
			} else if stored.Settings.Continuous {
				run.Attempts = 1
			}
		}
		return run, nil
	}
	return nil, nil
}

// logSource is a source, and what its reply implies.
type logSource struct {
	logclient.Source
	// isOwner is set for the instance that ran the attempt: if it has no log, none exists.
	isOwner bool
	// isShared is set for the store to which the log may still be being uploaded.
	isShared bool
}

// listSources also returns why the run's instance is not among the sources, if it is not.
func (f *logFetcher) listSources(run *admin.Run, listInstances func() ([]admin.Instance, error)) (sources []logSource, err error) {
	for _, source := range f.config.Sources {
		sources = append(sources, logSource{Source: source})
	}
	if f.config.Shared != nil {
		sources = append(sources, logSource{Source: f.config.Shared, isShared: true})
	}
	if f.config.Token == nil {
		return sources, nil
	}
	instances, err := listInstances()
	owner := slices.IndexFunc(instances, func(i admin.Instance) bool { return i.ID == run.Instance && run.State != admin.Interrupted })
	if owner < 0 { // a successor on the same directory has the log
		err = cmp.Or(err, errors.New("its instance is not live"))
	} else if instances = instances[owner : owner+1]; instances[0].LogURL == "" {
		err = errors.New("its instance has no LogURL")
	}
	for _, instance := range instances {
		if url := instance.LogURL; url != "" {
			sources = append(sources, logSource{Source: logclient.Client{URL: url, Token: f.config.Token(url), Transport: f.config.Transport}, isOwner: owner >= 0})
		}
	}
	return sources, err
}

// logTail is a source's reply.
type logTail struct {
	attempt logclient.Attempt
	text    string
	// isFinal is set if no other source can have a better reply.
	isFinal bool
	err     error
}

// readSources returns the first final reply, or else the newest log among those that arrive before ctx is done.
func (f *logFetcher) readSources(ctx context.Context, run *admin.Run, sources []logSource) (best logTail) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	replies := make(chan logTail, len(sources))
	for _, source := range sources {
		go func() {
			tail := source.readTail(ctx, run)
			// Half of the timeout is left for the last read.
			for start := time.Now(); source.isShared && tail.err == nil && (tail.attempt.ID == "" || tail.attempt.Partial) &&
				run.State != admin.Interrupted && time.Since(run.Ended) < maxUploadAge && time.Since(start) < f.config.Timeout/2 &&
				backoff.Sleep(ctx, uploadPollInterval); {
				tail = source.readTail(ctx, run)
			}
			replies <- tail
		}()
	}
	var errs []error
	for range sources {
		select {
		case tail := <-replies:
			if tail.isFinal {
				return tail
			}
			if errs = append(errs, tail.err); tail.text != "" && cmp.Or(tail.attempt.Started.Compare(best.attempt.Started), cmp.Compare(tail.attempt.Size, best.attempt.Size)) > 0 {
				best = tail
			}
		case <-ctx.Done():
			best.err = errors.Join(append(errs, fmt.Errorf("no response within %v", f.config.Timeout))...)
			return best
		}
	}
	best.err = errors.Join(errs...)
	return best
}

// readTail reads the end of the log of run's last attempt.
func (s logSource) readTail(ctx context.Context, run *admin.Run) (tail logTail) {
	defer func() {
		if value := recover(); value != nil {
			tail = logTail{err: fmt.Errorf("the log source panicked: %v", value)}
		}
	}()
	attempts, err := s.Attempts(ctx, run.ID)
	if err != nil {
		return logTail{err: err}
	}
	if len(attempts) == 0 || attempts[len(attempts)-1].Number < run.Attempts {
		return logTail{isFinal: s.isOwner}
	}
	attempt := attempts[len(attempts)-1]
	body, err := s.Open(ctx, run.ID, attempt.ID, logclient.Options{Offset: -logReadBytes})
	if err != nil {
		return logTail{err: err}
	}
	defer body.Close()
	data, err := io.ReadAll(io.LimitReader(body, logReadBytes))
	if err != nil {
		return logTail{err: err}
	}
	// A recovered attempt has one log on each instance that started it.
	return logTail{attempt: attempt, text: formatLogText(data), isFinal: s.isOwner || !attempt.Partial && !run.Recovered}
}
