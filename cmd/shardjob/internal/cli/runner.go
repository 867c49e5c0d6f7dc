package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/jobfile"
)

// runner synchronizes a scheduler's jobs with a job file or a directory of them.
type runner struct {
	loader    *jobfile.Loader
	log       *slog.Logger
	reloads   <-chan os.Signal
	scheduler *shardjob.Scheduler
	client    *admin.Client
	// alertLogs has the sources of the logs in alerts.
	alertLogs *alert.LogConfig
	// directory is the locked data directory, whose manifest is rewritten on each reload.
	directory *dataDirectory
	// etcdFailed receives an error if the embedded etcd stops.
	etcdFailed <-chan error

	// applied is the file that the scheduler has. It is nil at the start and after a partial reload.
	applied *jobfile.File
	// registered maps each step's job name to its workflow, and each other job's name to "".
	registered map[string]string
	// removed is the same for jobs that left the file. An open workflow run may still need such a step.
	removed       map[string]string
	stopFollowers func()
}

// loadedFile is the valid jobs of the job file or the directory.
type loadedFile struct {
	file    *jobfile.File
	project project
	// diagnostics has the errors of the directory's files that are not in file, or not in their current version.
	diagnostics jobfile.Diagnostics
}

func (r *runner) loadFile() (next loadedFile, err error) {
	if next.file, err = r.loader.Load(); next.file == nil {
		return next, err
	}
	next.diagnostics, _ = errors.AsType[jobfile.Diagnostics](err)
	next.project, err = newProject(r.loader.Path, next.file)
	return next, err
}

func (r *runner) run(ctx context.Context, first loadedFile) error {
	stopSignals := make(chan os.Signal, 3)
	signal.Notify(stopSignals, os.Interrupt, syscall.SIGTERM)
	defer signal.Stop(stopSignals)
	r.removed, r.stopFollowers = map[string]string{}, func() {}
	defer func() { r.stopFollowers() }()
	if err := r.applyFile(ctx, first); err != nil {
		return err
	}
	runErr := make(chan error, 1)
	runCtx, drain := context.WithCancel(ctx)
	defer drain()
	go func() { runErr <- r.scheduler.Run(runCtx) }()
	cleanupTicker := time.NewTicker(2 * time.Second)
	defer cleanupTicker.Stop()
	for signalCount := 0; ; {
		select {
		case err := <-runErr:
			if r.log.Info("stopped"); errors.Is(err, shardjob.ErrShutdown) {
				return nil
			}
			return err
		case err := <-r.etcdFailed:
			drain()
			r.scheduler.Hurry()
			return errors.Join(fmt.Errorf("the embedded etcd: %w", err), <-runErr)
		case <-r.reloads:
			r.reload(ctx)
		case <-cleanupTicker.C:
			r.unregisterRemovedJobs(ctx)
		case <-stopSignals:
			switch signalCount++; signalCount {
			case 1:
				r.log.Info("waiting for runs to finish; a second signal cancels them")
			case 2:
				r.log.Warn("cancelling the runs; a third signal exits immediately")
				r.scheduler.Hurry()
			default:
				os.Exit(exitInterrupted) // equivalent to a crash, which the tasks and etcd tolerate
			}
		}
	}
}

func (r *runner) reload(ctx context.Context) {
	next, err := r.loadFile()
	if err != nil {
		r.scheduler.ExtensionHost().SetConfigError(err)
		if fileErrors, ok := errors.AsType[jobfile.Diagnostics](err); ok {
			r.logDiagnostics(fileErrors)
			err = summarizeFileErrors(fileErrors)
		}
		r.log.Error("reload failed; the jobs are unchanged", "error", err)
		return
	}
	if err := r.directory.recordLoad(next.project, r.loader.State); err != nil {
		r.log.Warn("cannot record the reload in the data directory", "error", err)
	}
	if err := r.applyFile(ctx, next); err != nil {
		r.scheduler.ExtensionHost().SetConfigError(err)
		r.log.Error("reload was applied only partially", "error", err)
	} else {
		r.log.Info("reloaded", "file", r.loader.Path, "jobs", len(next.file.Entries), "error_count", len(next.diagnostics))
	}
}

func (r *runner) logDiagnostics(diagnostics jobfile.Diagnostics) {
	for _, diagnostic := range diagnostics {
		r.log.Error(diagnostic.String())
	}
}

// reportUnappliedFiles reports the files of a directory that are not in effect to the log and the scheduler's health.
func (r *runner) reportUnappliedFiles(next loadedFile) {
	for _, path := range next.file.SkippedDirectories {
		r.log.Warn("the YAML files in a subdirectory are not loaded", "subdirectory", path)
	}
	r.logDiagnostics(next.diagnostics)
	for _, path := range listInvalidFiles(next.diagnostics) {
		if _, isRetained := r.loader.State.Files[filepath.Base(path)]; isRetained {
			r.log.Error("a file has errors; its last valid version stays in effect", "file", path)
		} else {
			r.log.Error("a file has errors and no last valid version; this runner runs none of its jobs", "file", path)
		}
	}
	r.scheduler.ExtensionHost().SetConfigError(summarizeFileErrors(next.diagnostics))
}

func (r *runner) applyFile(ctx context.Context, next loadedFile) error {
	r.reportUnappliedFiles(next)
	followers, err := next.file.Followers()
	if err != nil {
		return err
	}
	// Start the followers first, so that they are likely to have a position before the first result.
	r.stopFollowers()
	r.stopFollowers = r.startFollowers(ctx, followers)
	if err = next.file.Reapply(r.scheduler, cmp.Or(r.applied, &jobfile.File{})); err != nil {
		r.applied = nil
	} else {
		r.applied = next.file
	}
	maps.Copy(r.removed, r.registered)
	r.registered = map[string]string{}
	for _, entry := range next.file.Entries {
		r.registered[entry.Job.Name] = entry.Workflow
		delete(r.removed, entry.Job.Name)
	}
	r.unregisterRemovedJobs(ctx)
	return err
}

// unregisterRemovedJobs unregisters the jobs in r.removed that no workflow run needs. Once none is left, it
// withdraws the pools that left the file, for which such a job would otherwise wait.
func (r *runner) unregisterRemovedJobs(ctx context.Context) {
	isRequired := map[string]func(step string) bool{}
	for _, name := range slices.Sorted(maps.Keys(r.removed)) {
		workflow := r.removed[name]
		_, isRegistered := r.registered[workflow]
		if isRegistered && isRequired[workflow] == nil {
			isRequired[workflow] = r.readRequiredSteps(ctx, workflow)
		}
		if !isRegistered || !isRequired[workflow](name) {
			delete(r.removed, name)
			if r.scheduler.Unregister(name) == nil { // it fails if an operator has deleted the job
				r.log.Info("unregistered a job that was removed from the file; its state is retained until it is deleted", "job", name)
			}
		}
	}
	if len(r.removed) == 0 && r.applied != nil && !maps.Equal(r.scheduler.Config().Pools, r.applied.Pools) {
		_ = r.scheduler.SetPools(r.applied.Pools) // a subset of the current pools is valid
	}
}

// readRequiredSteps returns a predicate for the steps that a run of workflow may still request. The active graph
// lags behind the file. It is read before the items, so that a run on an older graph is seen as open.
func (r *runner) readRequiredSteps(ctx context.Context, workflow string) func(step string) bool {
	ctx, cancel := context.WithTimeout(ctx, time.Second) // signal handling is blocked meanwhile
	defer cancel()
	graph, err := r.client.Workflow(ctx, workflow)
	if err == nil || errors.Is(err, admin.ErrNoWorkflow) {
		var items []admin.Item
		items, err = r.client.Items(ctx, workflow)
		if err == nil && !slices.ContainsFunc(items, func(it admin.Item) bool { return len(it.Open) > 0 }) {
			return func(step string) bool {
				return slices.ContainsFunc(graph.Steps, func(s admin.Step) bool { return s.Job == step })
			}
		}
	}
	return func(string) bool { return !errors.Is(err, admin.ErrNoJob) }
}

// startFollowers runs the alerts and the history until stop is called, so that they outlive a drain.
func (r *runner) startFollowers(ctx context.Context, followers *jobfile.Followers) (stop func()) {
	followers.AlertLogs = r.alertLogs
	return background.Start(context.WithoutCancel(ctx), func(ctx context.Context) {
		if err := errors.Join(followers.Run(ctx, r.client, r.scheduler.Config().LeaseTTL, r.log), followers.Close()); err != nil {
			r.log.Error("alerts and history have stopped", "error", err)
		}
	})
}
