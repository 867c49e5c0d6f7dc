package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/tracecontext"
)

func addTimeoutFlag(flags *pflag.FlagSet, timeout *time.Duration) {
	addDurationFlag(flags, timeout, "timeout", 0, "wait for the outcome with this timeout; the request is not cancelled")
}

// waitFlags are the flags of a command that can wait for what it has stored.
type waitFlags struct {
	wait    bool
	timeout time.Duration
}

// addFlags uses w.wait as the default of --wait.
func (w *waitFlags) addFlags(flags *pflag.FlagSet) {
	flags.BoolVarP(&w.wait, "wait", "w", w.wait, "wait for the outcome, and exit 0 only on success")
	addTimeoutFlag(flags, &w.timeout)
}

func (w *waitFlags) isWaiting() bool { return w.wait || w.timeout != 0 }

// withTraceContext adds the trace context of the environment to ctx.
func withTraceContext(ctx context.Context) context.Context {
	return tracecontext.With(ctx, record.TraceContext{Parent: os.Getenv("TRACEPARENT"), State: os.Getenv("TRACESTATE")})
}

// newRequestCommand returns a command that stores a request with submit. queueAlternative is for newQueueUsageError.
func (a *app) newRequestCommand(use, short, queueAlternative string,
	submit func(ctx context.Context, client *admin.Client, job string, c *timeCodec) (admin.Request, error),
) *cobra.Command {
	var wait waitFlags
	cmd := a.newZonedCommand(use, short, func(ctx context.Context, client *admin.Client, job admin.Job, c *timeCodec) error {
		if job.IsQueue() {
			return newQueueUsageError(job.Name, queueAlternative)
		}
		request, err := submit(withTraceContext(ctx), client, job.Name, c)
		if err != nil {
			return err
		}
		return a.reportRequest(ctx, client, job, request, wait, c)
	})
	wait.addFlags(cmd.Flags())
	return cmd
}

// reportRequest confirms that request is stored, and waits for it if flags say so.
func (a *app) reportRequest(ctx context.Context, client *admin.Client, job admin.Job, request admin.Request, flags waitFlags, c *timeCodec) error {
	text := joinNonEmpty(" for ", fmt.Sprintf("%s: request %s is %sstored", job.Name, request.ID, textIf(request.Existed, "already ")),
		joinNonEmpty(" through ", c.format(request.FireTime), c.format(request.Through))) + "."
	if job.State == admin.JobOrphaned {
		a.out.printDiagnostic("The request cannot start yet. %s", job.Why)
	}
	if !flags.isWaiting() {
		return a.out.printValue(request, func() { a.out.printResult("%s", text) })
	}
	a.out.printDiagnostic("%s", text)
	return a.waitForOutcome(ctx, client, request, flags.timeout)
}

// withOptionalTimeout cancels the context after timeout, unless that is zero. It sets no deadline, since an RPC that
// exceeds one is reported as an outage of etcd.
func withOptionalTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	if timeout > 0 {
		timer := time.AfterFunc(timeout, cancel)
		context.AfterFunc(ctx, func() { timer.Stop() })
	}
	return ctx, cancel
}

func newStillOpenError(request admin.Request) error {
	return newExitError(exitStillOpen, "the %s is still open; wait for it with \"shardjob wait %s %s\"%s",
		request.Kind, request.Job, request.ID, textIf(request.Kind != "stop", fmt.Sprintf(`, or cancel it with "shardjob stop %s --request %s"`, request.Job, request.ID)))
}

// waitForOutcome prints the outcome of request, and returns an error unless it succeeded.
func (a *app) waitForOutcome(ctx context.Context, client *admin.Client, request admin.Request, timeout time.Duration) error {
	waitCtx, cancel := withOptionalTimeout(ctx, timeout)
	defer cancel()
	stopProgress := a.startProgressReporter(waitCtx, textIf(request.Kind == "backfill", "runs"), func(ctx context.Context) (admin.Outcome, error) {
		return client.Progress(ctx, request.Job, request.ID)
	})
	outcome, err := client.Wait(waitCtx, request.Job, request.ID)
	stopProgress(outcome)
	switch {
	case err != nil && waitCtx.Err() != nil:
		return newStillOpenError(request)
	case err != nil:
		return err
	}
	failed := outcome.State != admin.Succeeded && request.Kind != "stop"
	err = a.out.printValue(outcome, func() {
		if request.Kind == "stop" {
			a.out.printResult("%s: the runs have ended.", request.Job)
		} else {
			a.out.printResult("%s: %s", request.Job, joinNonEmpty("; ", string(outcome.State), textIf(outcome.Runs > 1, "runs: "+formatStateCounts(outcome.Tally)), textIf(failed, outcome.Message)))
		}
	})
	if err == nil && failed {
		details := "runs"
		if job, err := client.Job(ctx, request.Job); err == nil && job.IsWorkflow() && request.Kind != "backfill" {
			details = "workflow status"
		}
		return fmt.Errorf("the %s did not succeed; see \"shardjob %s %s --request %s\"", request.Kind, details, request.Job, request.ID)
	}
	return err
}

// startProgressReporter reports etcd outages and draws a progress bar on standard error until stop is called. If that
// is not a terminal, it prints at most one line every five seconds. unit is what read counts; without it there is no bar.
func (a *app) startProgressReporter(ctx context.Context, unit string, read func(context.Context) (admin.Outcome, error)) (stop func(last admin.Outcome)) {
	hasBar, interval, linePrefix, lineSuffix := unit != "", 5*time.Second, "", "\n"
	if hasBar && isTerminal(os.Stderr) {
		interval, linePrefix, lineSuffix = 250*time.Millisecond, "\r\x1b[K", ""
	}
	lastBar := ""
	draw := func(outcome admin.Outcome) {
		if bar := formatProgressBar(outcome, unit); hasBar && outcome.Runs > 0 && bar != lastBar {
			lastBar = bar
			fmt.Fprint(os.Stderr, linePrefix, bar, lineSuffix)
		}
	}
	stopPolling := background.Start(ctx, func(ctx context.Context) {
		for more, wasUnavailable := true, false; more; more = backoff.Sleep(ctx, interval) {
			outcome, err := read(ctx)
			if draw(outcome); isUnavailableError(err) && !wasUnavailable {
				fmt.Fprint(os.Stderr, linePrefix)
				a.out.printDiagnostic("Still waiting, but %s", err)
			}
			wasUnavailable = isUnavailableError(err)
		}
	})
	return func(last admin.Outcome) {
		stopPolling()
		if draw(last); lastBar != "" && lineSuffix == "" {
			fmt.Fprintln(os.Stderr)
		}
	}
}

func formatProgressBar(outcome admin.Outcome, unit string) string {
	const width = 30
	var ended int64
	for _, count := range outcome.Tally {
		ended += count
	}
	fraction := min(1, max(0, float64(ended)/float64(max(outcome.Runs, 1))))
	unsuccessful := ended - outcome.Tally[admin.Succeeded]
	return fmt.Sprintf("[%-*s] %3d%%  %d/%d %s%s", width, strings.Repeat("#", int(fraction*width)), int(fraction*100), ended, outcome.Runs, unit,
		textIf(unsuccessful > 0, fmt.Sprintf(", %d not succeeded", unsuccessful)))
}

func addIDFlag(flags *pflag.FlagSet, id *string) {
	flags.StringVar(id, "id", "", "idempotency key: repeating the command with the same key creates no new request")
}

func addRequestFlags(flags *pflag.FlagSet, id, parameter *string, items *[]int, priority *int) {
	addIDFlag(flags, id)
	flags.StringVarP(parameter, "parameter", "p", "", "overrides the job's parameter; stored unencrypted in etcd")
	addItemsFlag(flags, items)
	priorities := []string{"lowest", "low", "normal", "high", "highest"}
	flags.Func("priority", fmt.Sprint("`name` of the priority among runs that wait for a slot: ", priorities), func(text string) error {
		name, err := parseChoice(text, priorities)
		*priority = slices.Index(priorities, name) - 2
		return err
	})
}

func (a *app) newTriggerCommand() *cobra.Command {
	var o admin.StartOptions
	cmd := a.newRequestCommand("trigger JOB", "Run a job or a workflow once, even if it is paused",
		`fire a timer now with "shardjob timer set %s ID --at now"`,
		func(ctx context.Context, client *admin.Client, job string, c *timeCodec) (admin.Request, error) {
			if !o.At.IsZero() && o.At.Before(c.now.Add(-time.Minute)) && o.ID == "" {
				return admin.Request{}, newExitError(exitUsage, "--at: %s has passed; to run now for that time, use --fire-time", c.format(o.At))
			}
			if len(o.From) > 0 {
				return client.StartWorkflow(ctx, job, o)
			}
			return client.Trigger(ctx, job, o.TriggerOptions)
		})
	f := cmd.Flags()
	addRequestFlags(f, &o.ID, &o.Parameter, &o.Items, &o.Priority)
	f.Var(&timeFlag{&o.At, parseFirstTime, ""}, "at", "run at this `time` instead of now, such as \"tomorrow 06:00\" or \"in 10m\"")
	f.Var(&timeFlag{&o.FireTime, parseFirstTime, ""}, "fire-time", "the fire `time` that is passed to the job")
	f.BoolVar(&o.Beside, "beside", false, "run concurrently with an item's other runs")
	f.StringSliceVar(&o.From, "from", nil, "start a workflow at these `steps`")
	return cmd
}

func (a *app) newRerunCommand() *cobra.Command {
	var o admin.RerunOptions
	cmd := a.newRequestCommand("rerun JOB", "Rerun the unsuccessful items or steps of a fire, by default the latest unsuccessful fire",
		`list its failed timers with "shardjob timers %s --failed", and rerun one with "shardjob timer rerun %[1]s ID"`,
		func(ctx context.Context, client *admin.Client, job string, _ *timeCodec) (admin.Request, error) {
			request, err := client.Rerun(ctx, job, o)
			if err == nil {
				callers, _ := client.Callers(ctx, job, request.FireTime, request.ID) // the rerun is stored, and this is only a hint
				a.printCallerResume(callers)
			}
			return request, err
		})
	addFireFlags(cmd.Flags(), &o.FireTime, &o.Request)
	addIDFlag(cmd.Flags(), &o.ID)
	cmd.Flags().BoolVar(&o.All, "all", false, "include the items or steps that succeeded")
	return cmd
}

func (a *app) newStopCommand() *cobra.Command {
	var o admin.StopOptions
	var wait waitFlags
	cmd := a.newZonedCommand("stop JOB", "Cancel a job's open runs and requests; later fires still run", func(ctx context.Context, client *admin.Client, job admin.Job, c *timeCodec) error {
		request, err := client.Stop(withTraceContext(ctx), job.Name, o)
		if errors.Is(err, admin.ErrNoRequest) && o.Request != "" && o.FireTime.IsZero() && o.Items == nil {
			return a.stopDownstream(ctx, client, job.Name, o.Request, wait, err)
		} else if err != nil {
			return err
		}
		backfills, _ := readOpenDownstreams(ctx, client, job.Name) // the stop is stored, and this is only a hint
		for _, backfill := range backfills {
			a.out.printDiagnostic("The downstream backfill %s continues; stop it with \"shardjob stop %s --request %[1]s\".", backfill.ID, job.Name)
		}
		return a.reportRequest(ctx, client, job, request, wait, c)
	})
	wait.addFlags(cmd.Flags())
	addFireFlags(cmd.Flags(), &o.FireTime, &o.Request)
	addItemsFlag(cmd.Flags(), &o.Items)
	cmd.Flags().Lookup("wait").Usage = "wait until the runs have ended"
	return cmd
}

func (a *app) newWaitCommand() *cobra.Command {
	var timeout time.Duration
	cmd := a.newJobCommand("wait JOB REQUEST", "Wait for a request or a downstream backfill, and exit 0 only on success", func(ctx context.Context, client *admin.Client, args []string) error {
		outcome, err := client.Progress(ctx, args[0], args[1])
		if errors.Is(err, admin.ErrNoRequest) {
			if backfill, readErr := readDownstream(ctx, client, args[0], args[1]); readErr == nil {
				return a.waitForDownstream(ctx, client, backfill, timeout)
			} else if !errors.Is(readErr, admin.ErrNoRequest) {
				return readErr
			}
		}
		if err != nil {
			return err
		}
		return a.waitForOutcome(ctx, client, outcome.Request, timeout)
	})
	addTimeoutFlag(cmd.Flags(), &timeout)
	return cmd
}
