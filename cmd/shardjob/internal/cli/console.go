package cli

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/console"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/runlog/logstore"
)

func (a *app) newConsoleCommand() *cobra.Command {
	var address string
	var token tokenFlags
	var logStore logStoreFlags
	var otherNamespaces []string
	cmd := newCommand("console", "Serve the read-only web console and the cluster's metrics", func(cmd *cobra.Command, _ []string) error {
		logBackend, err := logStore.newBackend()
		if err != nil {
			return err
		}
		server, err := newHTTPServer(address, "", token)
		if err != nil {
			return err
		}
		defer server.Close()
		return a.serveConsole(cmd.Context(), server, otherNamespaces, logBackend)
	})
	f := cmd.Flags()
	f.StringVar(&address, "listen", "127.0.0.1:8080", "HTTP listen `address`; a non-loopback address requires a token")
	f.StringSliceVar(&otherNamespaces, "other-namespaces", nil, "additional `namespaces` whose metrics are exported and whose logs are readable")
	token.addFlags(f)
	logStore.addFlags(f)
	bindEnvironment(f)
	return cmd
}

// serveConsole serves until ctx is done. An authenticated client cannot be created while etcd is unreachable, so
// until etcd responds the console uses a client without credentials and reports the outage.
func (a *app) serveConsole(ctx context.Context, server *httpServer, otherNamespaces []string, logBackend logstore.Backend) error {
	etcd, err := a.dial(ctx)
	isUnreachable := getExitCode(err) == exitUnreachable && len(a.spec.Endpoints) > 0
	if isUnreachable {
		etcd, err = a.newNonBlockingClient(err)
	}
	if err != nil {
		return err
	}
	// routes and stop belong to the current console, which startConsole replaces.
	var routes atomic.Pointer[http.ServeMux]
	stop := func() {}
	defer func() { stop() }()
	startConsole := func(etcd *clientv3.Client) error {
		inner := *server
		inner.mux = http.NewServeMux()
		stopNext, err := a.mountConsole(ctx, &inner, etcd, newMetricsRegistry(), console.Config{Namespaces: append([]string{a.namespace}, otherNamespaces...), Discover: true, LogStore: logBackend})
		if err != nil {
			return errors.Join(err, etcd.Close())
		}
		routes.Store(inner.mux)
		stop()
		stop = func() {
			stopNext()
			_ = etcd.Close()
		}
		return nil
	}
	if err := startConsole(etcd); err != nil {
		return err
	}
	server.mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { routes.Load().ServeHTTP(w, r) })
	log := a.newLogger(false)
	defer server.serve(log)()
	log.Info("serving the console", "url", server.url, "namespace", a.namespace)
	if isUnreachable {
		if etcd, err = a.waitForEtcd(ctx, func(error) {}); err == nil {
			err = startConsole(etcd)
		}
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		log.Info("connected to etcd")
	}
	<-ctx.Done()
	return nil
}

// newNonBlockingClient logs dialErr and returns a client that neither dials eagerly nor authenticates.
func (a *app) newNonBlockingClient(dialErr error) (*clientv3.Client, error) {
	a.newLogger(false).Warn("starting without etcd", "error", dialErr)
	config, err := a.buildClientConfig()
	if err != nil {
		return nil, err
	}
	config.Username, config.Password, config.DialTimeout = "", "", 0
	return clientv3.New(*config)
}

func newMetricsRegistry() *prometheus.Registry {
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return metrics
}

// mountConsole registers the console and /metrics on server, and runs the console until stop is called. It ignores
// the cancellation of ctx, so that a runner's drain stays observable.
func (a *app) mountConsole(ctx context.Context, server *httpServer, etcd *clientv3.Client, metrics *prometheus.Registry, config console.Config) (stop func(), err error) {
	config.Etcd, config.Endpoints, config.MaxTxnOps, config.Token = etcd, a.spec.Endpoints, a.maxTxnOps, server.explicitToken
	config.URL, config.Logger = server.url, a.newLogger(false)
	config.EtcdQuotaBytes = a.quotaBytes
	// Any writer of a namespace controls its log URLs, so the token is sent only for config.Namespaces.
	config.LogToken = func(namespace, logURL string) string {
		if token := findLocalToken(logURL); token != "" {
			return token
		}
		if logURL == server.url+"/logs" {
			return server.token
		}
		return textIf(slices.Contains(config.Namespaces, namespace), server.explicitToken)
	}
	c, err := console.New(config)
	if err != nil {
		return nil, exitError{errors.New(strings.TrimPrefix(err.Error(), "console: ")), exitUsage}
	}
	if !config.OnDemand { // a scrape would keep the watch open
		metrics.MustRegister(c.Collector())
	}
	server.mux.Handle("/", c)
	server.mux.Handle("GET /metrics", c.Guard(promhttp.HandlerFor(metrics, promhttp.HandlerOpts{})))
	return background.Start(context.WithoutCancel(ctx), c.Run), nil
}
