package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/runlog/logclient"
)

// logReader prints the logs of one fire.
type logReader struct {
	out          *output
	client       *admin.Client
	job          string
	query        admin.Query
	isQueue      bool // its runs are those of timers, whose Item is a partition
	isContinuous bool // each run has one attempt, and its Attempts counts consecutive failures
	tokenFlags   tokenFlags
	token        string
	follow, raw  bool
	storeFlags   logStoreFlags
	dataDir      string
	// stores have the logs that no live instance serves.
	stores []namedLogStore
	// missingItems has, by instance, the items whose log the last listing did not find in any source.
	missingItems map[string][]int
	// latestRuns is nil unless the items share no fire and no fire is selected. It then has the id of each item's
	// latest started run.
	latestRuns map[int]string
	// timerRun replaces the ledger, which a failed timer can outlive. It is Recovered, so that every instance is asked.
	timerRun *admin.Run
	// ledgerErr is an [admin.ErrUnreadable], which is returned after all readable logs are printed.
	ledgerErr error

	mu               sync.Mutex
	printedLineCount int
	// listErrors are those of the last listing, and fetchErrors those of all reads. Both are by attemptLog.sourceName.
	listErrors, fetchErrors map[string]error
}

// attemptLog identifies one attempt's log on one instance.
type attemptLog struct {
	logclient.Attempt
	run      admin.Run
	instance string // empty if unknown
	// sourceName is the instance or the store that source reads.
	sourceName string
	source     interface {
		Open(ctx context.Context, runID, attemptID string, options logclient.Options) (io.ReadCloser, error)
	}
}

func (a *app) newLogsCommand() *cobra.Command {
	r := &logReader{out: a.out, fetchErrors: map[string]error{}}
	cmd := a.newZonedCommand("logs JOB", "Print the output of a fire, by default the latest that ran", func(ctx context.Context, client *admin.Client, job admin.Job, c *timeCodec) error {
		if job.IsWorkflow() {
			return newExitError(exitUsage, "a workflow's steps have the logs: \"shardjob logs %s.STEP\"; \"shardjob workflow status %[1]s\" lists them", job.Name)
		}
		isFireSelected := !r.query.FireTime.IsZero() || r.query.Request != ""
		if job.IsQueue() && !isFireSelected {
			return newQueueUsageError(job.Name, `print the output of a timer's failed run with "shardjob timer logs %s ID"`)
		}
		if err := r.prepare(&a.connectionFlags, client, job); err != nil {
			return err
		}
		if (job.Settings.Continuous || job.Settings.FixedDelay != 0) && !isFireSelected {
			return r.printLatestRuns(ctx, job.Count)
		}
		return r.printFire(ctx, c)
	})
	cmd.RunE = a.withStoredLogs(r, cmd.RunE)
	f := cmd.Flags()
	r.addFlags(f)
	f.StringVar(&r.dataDir, "data-dir", "", "read only this data `directory` of a runner, without etcd")
	addFireFlags(f, &r.query.FireTime, &r.query.Request)
	addItemsFlag(f, &r.query.Items)
	f.BoolVarP(&r.follow, "follow", "f", false, "stream until the fire has ended, across retries and failovers; a continuous or fixed-delay job until interrupted")
	return cmd
}

func (a *app) newTimerLogsCommand() *cobra.Command {
	r := &logReader{out: a.out, fetchErrors: map[string]error{}}
	cmd := a.newTimerIDCommand("logs", "Print the output of a timer's failed run", func(ctx context.Context, target timerTarget) error {
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		if err := r.prepare(&a.connectionFlags, target.client, target.queue); err != nil {
			return err
		}
		t, err := target.client.Timer(ctx, target.queue.Name, target.id)
		if err != nil {
			return err
		}
		if t.Failure == nil {
			return newExitError(exitNotFound, "%v has no failed run, and only the log of one can be found", target)
		}
		r.query.FireTime = t.Failure.FireTime
		r.timerRun = &admin.Run{ID: t.Failure.RunID, Instance: t.Failure.Instance, Attempts: t.Failure.Attempts, State: admin.Failed, Recovered: true}
		return r.printSelectedFire(ctx, c)
	})
	tokenFlagSet := pflag.NewFlagSet("", pflag.ContinueOnError) // addFlags would bind --quoted to the environment
	r.addFlags(tokenFlagSet)
	cmd.Flags().AddFlagSet(tokenFlagSet)
	return cmd
}

func (r *logReader) addFlags(f *pflag.FlagSet) {
	r.tokenFlags.addFlags(f)
	r.storeFlags.addFlags(f)
	bindEnvironment(f)
	f.BoolVar(&r.raw, "raw", false, "print the raw bytes, with control characters and without prefixes")
}

func (r *logReader) prepare(connection *connectionFlags, client *admin.Client, job admin.Job) (err error) {
	r.client, r.job, r.isQueue = client, job.Name, job.IsQueue()
	r.isContinuous = job.Settings.Continuous && !r.isQueue
	r.out.indent = false // one JSON object per line
	if r.stores, err = r.openStores(connection); err != nil {
		return err
	}
	r.token, err = r.tokenFlags.readToken()
	return err
}

// printFire prints the logs of the newest fire that matches r.query.
func (r *logReader) printFire(ctx context.Context, c *timeCodec) error {
	if err := r.selectFire(ctx); err != nil {
		return cmp.Or(r.ledgerErr, err)
	}
	return r.printSelectedFire(ctx, c)
}

func (r *logReader) printSelectedFire(ctx context.Context, c *timeCodec) error {
	if err := r.printLogs(ctx); err != nil || r.ledgerErr != nil || r.printedLineCount > 0 {
		return errors.Join(err, r.ledgerErr)
	}
	r.out.printDiagnostic("The fire at %s has no log: it had no output, or its log was removed.", c.format(r.query.FireTime))
	return nil
}

func (r *logReader) listRuns(ctx context.Context) ([]admin.Run, error) {
	if r.timerRun != nil {
		return []admin.Run{*r.timerRun}, nil
	}
	runs, err := r.client.Runs(ctx, r.job, r.query)
	if errors.Is(err, admin.ErrUnreadable) {
		r.ledgerErr, err = err, nil
	}
	return runs, err
}

// selectFire narrows r.query to the newest fire that has an attempt or, with --follow, is still open.
func (r *logReader) selectFire(ctx context.Context) error {
	r.query.Limit = 200
	for {
		runs, err := r.listRuns(ctx)
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(runs, func(run admin.Run) bool { return mayHaveLog(run) || r.follow && isOpen(run) }); i >= 0 {
			r.query.FireTime, r.query.Request, r.query.Limit = runs[i].FireTime, runs[i].Request, record.MaxShards
			if r.query.Request == "" { // a scheduled run ends after its fire time, so older pages are irrelevant
				r.query.Since = r.query.FireTime.Add(-record.MaxSkew)
			}
			r.limitItems(runs[i].Count)
			return nil
		}
		if r.query.Request != "" && r.follow { // the request may be stored but not started
			if outcome, err := r.client.Progress(ctx, r.job, r.query.Request); err == nil && outcome.Ended.IsZero() && backoff.Sleep(ctx, logPollInterval) {
				continue
			}
		}
		return r.newNoRunError()
	}
}

// limitItems selects the first of count items, unless --items is set.
func (r *logReader) limitItems(count int) {
	if r.query.Items == nil && !r.isQueue && count > defaultItemLimit {
		r.out.printDiagnostic("These are the first %d of %d items; select others with --items.", defaultItemLimit, count)
		for item := range defaultItemLimit {
			r.query.Items = append(r.query.Items, item)
		}
	}
}

// printLatestRuns prints each item's latest run and, with --follow, its later runs until ctx is done.
func (r *logReader) printLatestRuns(ctx context.Context, itemCount int) error {
	const maxScannedRuns = 5000
	r.limitItems(itemCount)
	r.latestRuns, r.query.Limit = map[int]string{}, maxScannedRuns
	if err := errors.Join(r.printLogs(ctx), r.ledgerErr); err != nil || r.printedLineCount > 0 {
		return err
	}
	if len(r.latestRuns) == 0 {
		return r.newNoRunError()
	}
	r.out.printDiagnostic("The latest runs have no log: they had no output, or their logs were removed.")
	return nil
}

// selectRecentRuns returns each item's started runs back to the one in latestRuns, or else its latest, and updates
// latestRuns. runs has the most recent first.
func (r *logReader) selectRecentRuns(runs []admin.Run) (recent []admin.Run) {
	latest, isComplete := map[int]string{}, map[int]bool{}
	for _, run := range runs {
		if hasStarted := run.State == admin.Running || !run.Started.IsZero(); hasStarted && !isComplete[run.Item] {
			recent, latest[run.Item] = append(recent, run), cmp.Or(latest[run.Item], run.ID)
			isComplete[run.Item] = r.latestRuns[run.Item] == "" || r.latestRuns[run.Item] == run.ID
		}
	}
	maps.Copy(r.latestRuns, latest)
	r.query.Since = time.Now().Add(-2 * record.MaxSkew) // a later poll needs no older page
	return recent
}

func (r *logReader) newNoRunError() error {
	return newExitError(exitNotFound, "job %q has no started run that matches; see \"shardjob runs %[1]s\"", r.job)
}

const logPollInterval = 300 * time.Millisecond

// mayHaveLog includes an interrupted run, whose Attempts omits the attempt that its crashed holder had started.
func mayHaveLog(run admin.Run) bool { return run.Attempts > 0 || run.State == admin.Interrupted }

func isOpen(run admin.Run) bool { return !run.State.Final() }

func (r *logReader) printLogs(ctx context.Context) error {
	var following sync.WaitGroup
	ctx, cancel := context.WithCancel(ctx)
	defer following.Wait()
	defer cancel()
	seen := map[[2]string]bool{}
	for {
		logs, open, err := r.listLogs(ctx)
		if err != nil {
			return err
		}
		for _, log := range logs {
			if key := [2]string{log.run.ID, log.ID}; seen[key] {
				continue
			} else if seen[key] = true; r.follow && log.Running {
				following.Go(func() { r.copyLog(ctx, log) })
			} else {
				r.copyLog(ctx, log)
			}
		}
		if !r.follow || !open {
			following.Wait()
			return cmp.Or(ctx.Err(), errors.Join(r.joinFetchErrors(), r.newMissingLogsError()))
		}
		if !backoff.Sleep(ctx, logPollInterval) {
			return ctx.Err()
		}
	}
}

// listLogs returns the fire's logs, and whether more can appear. The log of an earlier attempt, or one from before a
// restart, can be on any instance.
func (r *logReader) listLogs(ctx context.Context) (logs []attemptLog, open bool, err error) {
	if r.follow && r.query.Request != "" {
		outcome, err := r.client.Progress(ctx, r.job, r.query.Request)
		open = err == nil && outcome.Ended.IsZero() && outcome.Through.IsZero()
	}
	runs, err := r.listRuns(ctx)
	if err != nil {
		return nil, false, err
	}
	if r.latestRuns != nil {
		runs, open = r.selectRecentRuns(runs), true
	} else {
		runs = slices.DeleteFunc(runs, func(run admin.Run) bool { return run.Request != r.query.Request })
	}
	for i := range runs {
		if r.isContinuous {
			runs[i].Attempts = min(runs[i].Attempts, 1)
		}
	}
	clients, err := r.newLogClients(ctx)
	if err != nil {
		return nil, false, err
	}
	r.listErrors = map[string]error{}
	var group errgroup.Group
	group.SetLimit(16)
	for instance, client := range clients {
		group.Go(func() error {
			found, err := listInstanceLogs(ctx, instance, client, slices.DeleteFunc(slices.Clone(runs), func(run admin.Run) bool {
				_, live := clients[run.Instance]
				return live && run.Instance != instance && run.Attempts <= 1 && !run.Recovered && run.State != admin.Interrupted
			}))
			r.mu.Lock()
			defer r.mu.Unlock()
			if logs = append(logs, found...); err != nil {
				r.listErrors[instance] = err
			}
			return nil
		})
	}
	err = group.Wait()
	logs = r.addStoredLogs(ctx, logs, runs, clients)
	slices.SortFunc(logs, func(a, b attemptLog) int { return cmp.Or(a.run.Item-b.run.Item, a.Started.Compare(b.Started)) })
	return logs, open || slices.ContainsFunc(runs, isOpen), err
}

// newLogClients returns a client for each instance that serves logs. A local runner's token is sent only to that
// runner.
func (r *logReader) newLogClients(ctx context.Context) (map[string]logclient.Client, error) {
	servers, err := (*status.Reader)(r.client).Registry().ReadServers(ctx)
	if err != nil {
		return nil, err
	}
	clients := map[string]logclient.Client{}
	for _, instance := range servers.Instances {
		if url := instance.LogURL; url != "" {
			clients[instance.ID] = logclient.Client{URL: url, Token: cmp.Or(findLocalToken(url), r.token)}
		}
	}
	return clients, nil
}

func listInstanceLogs(ctx context.Context, instance string, client logclient.Client, runs []admin.Run) (logs []attemptLog, err error) {
	for _, run := range runs {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		attempts, err := client.Attempts(ctx, run.ID)
		if cancel(); err != nil {
			return logs, err
		}
		for _, attempt := range attempts {
			logs = append(logs, attemptLog{attempt, run, instance, instance, client})
		}
	}
	return logs, nil
}

func (r *logReader) recordFetchError(instance string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fetchErrors[instance] = err
}

// joinFetchErrors returns an error that names each instance or store whose logs could not be read.
func (r *logReader) joinFetchErrors() error {
	var errs []error
	maps.Copy(r.fetchErrors, r.listErrors)
	for _, instance := range slices.Sorted(maps.Keys(r.fetchErrors)) {
		err := r.fetchErrors[instance]
		hint := textIf(errors.Is(err, logclient.ErrUnauthorized), "; set SHARDJOB_HTTP_TOKEN or --http-token-file to its token")
		// The cause is flattened, so that it does not determine the exit code.
		errs = append(errs, fmt.Errorf("the logs on %s cannot be read: %s%s", instance, err.Error(), hint))
	}
	return errors.Join(errs...)
}

func (r *logReader) copyLog(ctx context.Context, log attemptLog) {
	body, err := log.source.Open(ctx, log.run.ID, log.ID, logclient.Options{Follow: r.follow})
	if err != nil {
		r.recordFetchError(log.sourceName, err)
		return
	}
	defer body.Close()
	for lines := bufio.NewReaderSize(body, 64<<10); err == nil || errors.Is(err, bufio.ErrBufferFull); {
		var text []byte
		if text, err = lines.ReadSlice('\n'); len(text) > 0 {
			r.printLine(log, text, lines.Buffered() == 0)
		}
	}
	if !errors.Is(err, io.EOF) {
		r.recordFetchError(log.sourceName, err)
	} else if log.Partial {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.out.printDiagnostic("The log of item %d, attempt %d, ends at its last upload, which was before the attempt ended.", log.run.Item, log.Number)
	}
}

func (r *logReader) printLine(log attemptLog, text []byte, flush bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.printedLineCount++
	line := struct {
		Run      string `json:"run"`
		Item     int    `json:"item"`
		Attempt  int    `json:"attempt"`
		Instance string `json:"instance"`
		Text     string `json:"text"`
	}{log.run.ID, log.run.Item, log.Number, log.instance, strings.TrimRight(string(text), "\r\n")}
	_ = r.out.printValue(line, func() { // strings and numbers always encode
		if r.raw {
			_, _ = r.out.Write(text)
			return
		}
		source := cmp.Or(log.run.Member, textIf(log.run.Count > 1 && !r.isQueue, fmt.Sprint("item ", line.Item)))
		prefix := joinNonEmpty(", ", source, textIf(line.Attempt > 1, fmt.Sprint("attempt ", line.Attempt)))
		_, _ = fmt.Fprintf(r.out, "%s%s\n", textIf(prefix != "", "["+prefix+"] "), escapeControls(line.Text, "\t"))
	})
	if flush {
		_ = r.out.Flush()
	}
}
