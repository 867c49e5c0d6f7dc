package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/runlog/logstore"
)

const storeListTimeout = 30 * time.Second

// namedLogStore is the shared store, or the logs in a data directory.
type namedLogStore struct {
	*logstore.Store
	name string // for messages
}

func (d dataDirectory) openLogs() namedLogStore {
	return namedLogStore{logstore.NewLocal(filepath.Join(d.path, logDirectoryName)), d.path}
}

// listStoppedDataDirectories returns this user's default data directories of namespace that no runner is using. An
// empty namespace matches any.
func listStoppedDataDirectories(namespace string) []dataDirectory {
	root, err := getStateDirectory("data")
	if err != nil {
		return nil
	}
	directories, _ := listDefaultDataDirectories(root) // on failure, the user can still set --data-dir
	runners, _, _ := listLocalRunners()
	return slices.DeleteFunc(directories, func(d dataDirectory) bool {
		return namespace != "" && d.Namespace != namespace || !d.contains(logDirectoryName) ||
			slices.ContainsFunc(runners, func(r localRunner) bool { return r.DataDirectory == d.path })
	})
}

// openSharedStore returns no store if --log-store is not set.
func (r *logReader) openSharedStore(namespace string) ([]namedLogStore, error) {
	backend, err := r.storeFlags.newBackend()
	if err != nil {
		return nil, err
	}
	store, err := newLogStore(backend, namespace)
	if store == nil {
		return nil, err
	}
	return []namedLogStore{{store, r.storeFlags.location}}, nil
}

// openStores returns the shared store, and the data directories of this user's stopped runners on the same etcd.
func (r *logReader) openStores(connection *connectionFlags) ([]namedLogStore, error) {
	stores, err := r.openSharedStore(connection.namespace)
	for _, d := range listStoppedDataDirectories(connection.namespace) {
		if slices.ContainsFunc(d.Endpoints, func(endpoint string) bool { return slices.Contains(connection.spec.Endpoints, endpoint) }) {
			stores = append(stores, d.openLogs())
		}
	}
	return stores, err
}

// addStoredLogs adds the logs that no instance has listed, and records the runs whose log no source has. clients
// has the live instances that serve logs.
func (r *logReader) addStoredLogs(ctx context.Context, logs []attemptLog, runs []admin.Run, clients map[string]logclient.Client) []attemptLog {
	byRun := map[string][]attemptLog{}
	for _, log := range logs {
		byRun[log.run.ID] = append(byRun[log.run.ID], log)
	}
	// isServed reports whether the instance that made the run's last attempt has replied.
	isServed := func(run admin.Run) bool {
		_, isLive := clients[run.Instance]
		return isLive && r.listErrors[run.Instance] == nil && run.State != admin.Interrupted
	}
	runs = slices.DeleteFunc(slices.Clone(runs), func(run admin.Run) bool { return !mayHaveLog(run) })
	storeErrors := map[string]error{}
	ctx, cancel := context.WithTimeout(ctx, storeListTimeout)
	defer cancel()
	for _, store := range r.stores {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(16)
		for _, run := range runs {
			if isServed(run) && run.Attempts == 1 && !run.Recovered {
				continue
			}
			group.Go(func() error {
				attempts, err := store.Attempts(ctx, run.ID)
				r.mu.Lock()
				defer r.mu.Unlock()
				for i, attempt := range attempts {
					// Under --follow, a partial copy would hide the lines that its attempt still writes.
					isGrowing := attempt.Partial && r.follow && isOpen(run) && i == len(attempts)-1 && !run.Recovered
					if !isGrowing && !slices.ContainsFunc(byRun[run.ID], func(log attemptLog) bool { return log.ID == attempt.ID }) {
						instance := textIf(attempt.Number == run.Attempts && !run.Recovered && run.State != admin.Interrupted, run.Instance)
						log := attemptLog{attempt, run, instance, store.name, store}
						logs, byRun[run.ID] = append(logs, log), append(byRun[run.ID], log)
					}
				}
				return err
			})
		}
		if err := group.Wait(); err != nil {
			storeErrors[store.name] = err
		}
	}
	r.missingItems = map[string][]int{}
	for _, run := range runs {
		if !isServed(run) && !slices.ContainsFunc(byRun[run.ID], func(log attemptLog) bool { return log.Number >= run.Attempts }) {
			instance := textIf(run.State != admin.Interrupted, run.Instance)
			r.missingItems[instance] = append(r.missingItems[instance], run.Item)
		}
	}
	if len(r.stores) > 0 { // the stores have replaced such an instance
		maps.DeleteFunc(r.listErrors, func(instance string, _ error) bool { return r.missingItems[instance] == nil })
	}
	maps.Copy(r.listErrors, storeErrors)
	return logs
}

// newMissingLogsError names each instance that has logs which were not printed. It returns nil if there is none.
func (r *logReader) newMissingLogsError() error {
	var lines []string
	for _, instance := range slices.Sorted(maps.Keys(r.missingItems)) {
		if r.listErrors[instance] != nil {
			continue // joinFetchErrors names it
		}
		items := slices.Compact(slices.Sorted(slices.Values(r.missingItems[instance])))
		subject := "the run's log"
		if !r.isQueue {
			subject = fmt.Sprintf("the log of item %d", items[0]) + textIf(len(items) > 1, fmt.Sprintf(" and of %d more", len(items)-1))
		}
		location := "the instance that was interrupted"
		if instance != "" {
			location = fmt.Sprintf("instance %s, which is down or serves no logs", instance)
		}
		lines = append(lines, fmt.Sprintf("%s, if there was output, is on %s", subject, location))
	}
	if len(lines) == 0 {
		return nil
	}
	return newExitError(exitNotFound, "%s\nOn its machine, run \"shardjob logs %s --data-dir DIRECTORY\"%s. A Go service serves logs only with package runlog and Config.LogURL.",
		strings.Join(lines, "\n"), r.job, textIf(r.storeFlags.location == "", "; or set --log-store, if the runners have one"))
}

// withStoredLogs extends the RunE of "logs" to work without etcd.
func (a *app) withStoredLogs(r *logReader, runWithEtcd func(*cobra.Command, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if r.dataDir != "" {
			d := dataDirectory{path: r.dataDir}
			if !d.contains(logDirectoryName) {
				return newExitError(exitNotFound, "--data-dir %s is not a readable data directory: it must contain the directory %q", r.dataDir, logDirectoryName)
			}
			return a.printStoredFire(cmd, r, args[0], d.openLogs())
		}
		etcdErr := runWithEtcd(cmd, args)
		if getExitCode(etcdErr) != exitUnreachable || r.follow || r.printedLineCount > 0 {
			return etcdErr
		}
		stores, err := r.openSharedStore(cmp.Or(a.namespace, defaultNamespace))
		if err != nil {
			return err
		}
		if len(a.spec.Endpoints) == 0 && len(stores) == 0 {
			for _, d := range listStoppedDataDirectories(a.namespace) {
				if slices.Contains(d.Jobs, args[0]) {
					stores = append(stores, d.openLogs())
				}
			}
		}
		if len(stores) != 1 {
			hint := "To read a stopped runner's logs without etcd, set --data-dir."
			for _, store := range stores {
				hint += "\n  --data-dir " + store.name
			}
			return fmt.Errorf("%w\n%s", etcdErr, hint)
		}
		a.out.printDiagnostic("etcd is unreachable, so these logs are from %s alone.", stores[0].name)
		return a.printStoredFire(cmd, r, args[0], stores[0])
	}
}

// printStoredFire prints the newest matching fire of which store has a log.
func (a *app) printStoredFire(cmd *cobra.Command, r *logReader, job string, store namedLogStore) error {
	if r.follow {
		return newExitError(exitUsage, "--follow needs etcd, and cannot be combined with --data-dir")
	}
	c, err := a.newTimeCodec("")
	if err != nil {
		return err
	}
	if err := c.parseFlags(cmd.Flags()); err != nil {
		return err
	}
	logs, err := store.FindFire(cmd.Context(), logstore.FireQuery{Job: job, FireTime: r.query.FireTime, Request: r.query.Request})
	if err != nil {
		return fmt.Errorf("the logs in %s cannot be read: %s", store.name, err.Error()) // flattened, as in joinFetchErrors
	}
	itemCount := 0
	for _, log := range logs {
		itemCount = max(itemCount, log.Item+1)
	}
	if r.query.Items != nil {
		logs = slices.DeleteFunc(logs, func(log logstore.FireLog) bool { return !slices.Contains(r.query.Items, log.Item) })
	}
	if len(logs) == 0 {
		return newExitError(exitNotFound, "%s has no matching log of job %q; a workflow's logs are those of the jobs WORKFLOW.STEP, and --fire is in UTC unless --zone is set", store.name, job)
	}
	r.out.indent = false
	r.out.printDiagnostic("The fire at %s:", c.format(logs[0].FireTime))
	slices.SortStableFunc(logs, func(a, b logstore.FireLog) int { return a.Item - b.Item })
	for _, log := range logs {
		run := admin.Run{ID: log.RunID, Item: log.Item, Count: itemCount}
		r.copyLog(cmd.Context(), attemptLog{log.Attempt, run, "", store.name, listedLog{store.Store, log.Log}})
	}
	return errors.Join(cmd.Context().Err(), r.joinFetchErrors())
}

// listedLog opens one log of a store, whose run id may be unknown.
type listedLog struct {
	store *logstore.Store
	log   logstore.Log
}

func (l listedLog) Open(ctx context.Context, _, _ string, options logclient.Options) (io.ReadCloser, error) {
	return l.store.OpenLog(ctx, l.log, options.Offset)
}
