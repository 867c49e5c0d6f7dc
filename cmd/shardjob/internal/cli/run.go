package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/console"
	"github.com/shardjob/shardjob/internal/logqueue"
	"github.com/shardjob/shardjob/jobfile"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/standalone"
)

// runFlags are the per-machine settings, which are not in the job file.
type runFlags struct {
	scheduler            shardjob.Config
	logs                 runlog.Config
	logStore             logStoreFlags
	token                tokenFlags
	member               memberFlags
	dataDir, etcdPort    string
	previousState        previousStatePolicy
	listen, advertiseURL string
	quiet, debug         bool
}

func (a *app) newRunCommand() *cobra.Command {
	var o runFlags
	cmd := newCommand("run FILE|DIRECTORY", "Run a job file or a directory of them, standalone or as a cluster member", func(cmd *cobra.Command, args []string) error {
		return a.runJobFile(cmd.Context(), args[0], &o)
	})
	cmd.Long = `Run a job file: alone on an embedded etcd, with --member and --peers as one of three
runners that form an etcd cluster, or with --endpoints on an existing etcd.

A directory's .yaml and .yml files run together, and their jobs can depend on each other.

SIGHUP reloads the files, and an invalid one keeps its last valid jobs. SIGTERM and Ctrl-C let
runs finish for up to --drain-timeout. Unless that is set, the runner waits for at_most_once
runs with no limit. A second signal cancels all runs immediately.
Each flag can also be set in the environment: --lease-ttl is SHARDJOB_LEASE_TTL.`
	cmd.PreRunE = rejectZeroFlags("lease-ttl", "drain-timeout", "weight", "max-queue", "history", "history-age", "log-max-size", "log-max-total", "log-max-age")
	f, s := cmd.Flags(), &o.scheduler
	addDurationFlag(f, &s.LeaseTTL, "lease-ttl", 10*time.Second, "etcd lease TTL: the failover delay after a crash")
	addDurationFlag(f, &s.DrainTimeout, "drain-timeout", 0, "grace period for runs after SIGTERM (default: 20s, and no limit for at_most_once jobs)")
	f.StringVar(&s.InstanceID, "instance-id", "", "this instance's ID (default: generated)")
	f.StringVar(&s.Host, "host-name", "", "host name for disable and static placement (default: the system's)")
	f.StringVar(&s.Address, "address", "", "`address` at which this runner's tasks receive routed requests, in any form")
	f.StringToStringVar(&s.Labels, "labels", nil, "labels for jobs' selectors, as zone=eu,tier=batch")
	f.IntVar(&s.Weight, "weight", 1, "this instance's share of the items, relative to the others")
	f.IntVar(&s.MaxConcurrent, "max-concurrent", 0, "maximum number of concurrent tasks on this instance (default: no limit)")
	f.IntVar(&s.MaxQueue, "max-queue", 100_000, "maximum number of runs that wait for a --max-concurrent slot")
	// The flag defaults to 0, because workflows have a lower default for their step history.
	f.IntVar(&s.History, "history", 0, "number of fires per job that the ledger retains (default 1000)")
	addDurationFlag(f, &s.HistoryAge, "history-age", 35*24*time.Hour, "retention period of a fire in the ledger")
	f.BoolVar(&s.NoCompaction, "no-compaction", false, "disable compaction, for an etcd with auto-compaction")
	f.StringVar(&o.dataDir, "data-dir", "", "directory for the embedded etcd and the logs (default: one for this file in ~/.local/state/shardjob)")
	f.Func("previous-state", "if the jobs have state in another data directory, `import|ignore`: import its pauses and overrides, or ignore it (default: refuse to start)", o.previousState.set)
	f.StringVar(&o.etcdPort, "etcd-port", "", "loopback TCP `port` of the embedded etcd, open to every local user (default: a private Unix socket)")
	o.member.addFlags(f)
	f.StringVar(&o.listen, "listen", "127.0.0.1:0", "HTTP listen `address`; a non-loopback address requires a token")
	f.StringVar(&o.advertiseURL, "advertise-url", "", "`URL` at which other machines reach --listen")
	o.token.addFlags(f)
	f.Var((*sizeFlag)(&o.logs.MaxSize), "log-max-size", "size limit of one attempt's log (default 10MiB)")
	f.Var((*sizeFlag)(&o.logs.MaxTotal), "log-max-total", "total size limit of all logs (default 1GiB)")
	addDurationFlag(f, &o.logs.MaxAge, "log-max-age", 14*24*time.Hour, "retention period of a log")
	o.logStore.addFlags(f)
	f.BoolVarP(&o.quiet, "quiet", "q", false, "do not echo task output to the runner's log")
	f.BoolVar(&o.debug, "debug", false, "enable debug logging")
	bindEnvironment(f)
	return cmd
}

// rejectZeroFlags rejects 0 for flags where the library treats it as the default: --weight 0 would mean 1.
func rejectZeroFlags(names ...string) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		for _, name := range names {
			if flag := cmd.Flags().Lookup(name); flag.Changed && flag.Value.String() == "0" {
				return newExitError(exitUsage, "--%s cannot be 0; set a positive value, or omit the flag for the default", name)
			}
		}
		return nil
	}
}

func (a *app) newLogger(debug bool) *slog.Logger {
	options := &slog.HandlerOptions{}
	if debug {
		options.Level = slog.LevelDebug
	}
	if a.out.json {
		return logqueue.Wrap(slog.New(slog.NewJSONHandler(os.Stderr, options)))
	}
	return logqueue.Wrap(slog.New(slog.NewTextHandler(os.Stderr, options)))
}

func (a *app) runJobFile(ctx context.Context, path string, o *runFlags) error {
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)
	defer signal.Stop(reloads)
	r := &runner{loader: &jobfile.Loader{Path: path, Types: jobfile.Builtin()}, log: a.newLogger(o.debug), reloads: reloads}
	defer logqueue.Flush(r.log)
	cluster, err := o.member.buildCluster(&a.connectionFlags)
	if err != nil {
		return err
	}
	logBackend, err := o.logStore.newBackend()
	if err = cmp.Or(err, createLogStoreDirectory(logBackend)); err != nil {
		return err
	}
	protectCredentials(r.log)
	if err := setFallbackRoots(); err != nil {
		return err
	}
	first, err := r.loadFile()
	if err != nil {
		return a.reportFileErrors(err)
	}
	local := localRunner{File: first.project.path, Embedded: len(a.spec.Endpoints) == 0, Namespace: cmp.Or(a.namespace, defaultNamespace)}
	server, err := newHTTPServer(o.listen, o.advertiseURL, o.token)
	if err != nil {
		return err
	}
	defer server.Close()
	if cluster != nil {
		cluster.Handler = newMemberLogHandler(server)
	}
	directory, lock, imports, err := lockDataDirectory(ctx, first.project, local.Embedded, o, r.log)
	if err != nil {
		return err
	}
	defer lock.Close()
	var lastValid jobfile.State
	if first.diagnostics != nil {
		if lastValid = directory.readLoaderState(); len(lastValid.Files) == 0 && local.Embedded && cluster == nil {
			return a.reportFileErrors(first.diagnostics) // the first start of a standalone runner on this directory
		}
	}
	directory.Namespace, directory.Endpoints, directory.Started = local.Namespace, a.spec.Endpoints, time.Now()
	local.DataDirectory, r.directory = directory.path, &directory
	etcd, closeEtcd, err := a.connectRunnerEtcd(ctx, r, cluster, o)
	if err != nil {
		return err
	}
	defer closeEtcd()
	if first.diagnostics != nil {
		if first, err = r.recoverInvalidFiles(ctx, first, lastValid, etcd, a.namespace); err != nil {
			return a.reportFileErrors(err)
		}
	}
	for _, state := range imports {
		if err := state.importEdits(ctx, etcd, a.namespace, r.log); err != nil {
			return err
		}
	}
	if err := directory.recordLoad(first.project, r.loader.State); err != nil {
		return fmt.Errorf("writing to the data directory: %w", err)
	}
	o.logs.Dir, o.logs.Echo, o.logs.Logger = filepath.Join(directory.path, logDirectoryName), !o.quiet, r.log
	if o.logs.Shared, err = newLogStore(logBackend, a.namespace); err != nil {
		return err
	}
	logs, err := runlog.Open(o.logs)
	if err != nil {
		return err
	}
	defer logs.Close()
	if r.alertLogs, err = newAlertLogConfig(logs, o.logs.Shared, server, cluster); err != nil {
		return err
	}

	metrics := newMetricsRegistry()
	o.scheduler.Registerer = metrics
	if err := a.initRunner(r, etcd, o.scheduler, logs, server); err != nil {
		return err
	}
	stopReplacing, err := replacePredecessors(ctx, directory.path, r.scheduler.Config(), local.Embedded && cluster == nil, r.log)
	if err != nil {
		return fmt.Errorf("writing to the data directory: %w", err)
	}
	defer stopReplacing()
	stopConsole, err := a.mountConsole(ctx, server, etcd, metrics, console.Config{Namespaces: []string{a.namespace}, OnDemand: !local.Embedded, LogStore: logBackend})
	if err != nil {
		return err
	}
	defer stopConsole()
	defer server.serve(r.log)()
	local.Endpoints, local.LogURL, local.Token = a.spec.Endpoints, r.scheduler.Config().LogURL, server.token
	if unpublish, err := local.publish(); err != nil {
		r.log.Warn("cannot publish the discovery record; other commands need --endpoints to reach this runner", "error", err)
	} else {
		defer unpublish()
	}
	r.log.Info("starting", "file", path, "jobs", len(first.file.Entries), "namespace", a.namespace,
		"endpoints", strings.Join(a.spec.Endpoints, ","), "embedded", local.Embedded, "data_dir", directory.path, "url", server.url)
	return r.run(ctx, first)
}

// lockDataDirectory returns the runner's data directory, and the previous states to import into its etcd.
func lockDataDirectory(ctx context.Context, p project, embedded bool, o *runFlags, log *slog.Logger) (dataDirectory, *flock.Flock, []previousState, error) {
	selection, err := newDataDirectorySelection(o.dataDir, p, embedded)
	if err != nil {
		return dataDirectory{}, nil, nil, err
	}
	imports, err := selection.checkPreviousState(ctx, o.previousState, log)
	if err != nil {
		return dataDirectory{}, nil, nil, err
	}
	directory, lock, err := selection.lock()
	if err == nil && len(directory.Paths) > 0 && !directory.hasPath(p.path) {
		log.Info("continuing with the state that the job file had under another path", "previous_paths", strings.Join(directory.Paths, ","))
	}
	return directory, lock, imports, err
}

// initRunner creates the scheduler and the client of r, and registers /logs/ and /readyz on server.
func (a *app) initRunner(r *runner, etcd *clientv3.Client, config shardjob.Config, logs *runlog.Store, server *httpServer) (err error) {
	config.Etcd, config.Namespace, config.MaxTxnOps, config.EtcdQuotaBytes = etcd, a.namespace, a.maxTxnOps, a.quotaBytes
	config.Logger, config.LogURL, config.Middleware = r.log, server.url+"/logs", []shardjob.Middleware{logs.Middleware}
	if r.scheduler, err = shardjob.New(config); err != nil {
		return exitError{errors.Unwrap(err), exitUsage}
	}
	if r.client, err = a.newAdminClient(etcd); err != nil {
		return err
	}
	handler, err := logs.Handler(server.token, config.LogURL)
	if err != nil {
		return exitError{err, exitUsage}
	}
	server.mux.Handle("/logs/", http.StripPrefix("/logs", handler))
	server.mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if r.scheduler.Ready() != nil { // the endpoint is unauthenticated, so only the log has the reason
			http.Error(w, "not ready", http.StatusServiceUnavailable)
		}
	})
	return nil
}

// connectRunnerEtcd starts the embedded etcd, or dials --endpoints until etcd responds or ctx is done.
func (a *app) connectRunnerEtcd(ctx context.Context, r *runner, cluster *standalone.Cluster, o *runFlags) (_ *clientv3.Client, stop func(), _ error) {
	log := r.log
	if len(a.spec.Endpoints) == 0 {
		config := standalone.Config{Dir: filepath.Join(r.directory.path, etcdDirectoryName), Cluster: cluster, QuotaBytes: a.quotaBytes, Logger: log}
		if o.etcdPort != "" {
			config.Listen = ":" + o.etcdPort
			log.Warn("every user of this machine can operate the jobs through --etcd-port", "port", o.etcdPort)
		}
		server, err := standalone.Start(ctx, config)
		if err != nil {
			return nil, nil, fmt.Errorf("the embedded etcd: %w", err)
		}
		a.spec.Endpoints, a.namespace = []string{server.Endpoint()}, cmp.Or(a.namespace, defaultNamespace)
		r.etcdFailed = server.Failed()
		return server.Client(), server.Close, nil
	}
	client, err := a.waitForEtcd(ctx, func(err error) { log.Warn("waiting for etcd", "error", err) })
	return client, func() { _ = client.Close() }, err
}
