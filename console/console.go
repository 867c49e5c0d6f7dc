// Package console is a read-only web console for Shardjob, with a JSON API and the cluster's metrics.
//
// It reads only etcd and the instances' logs, so it works while every instance is down. All viewers of a namespace
// share one watch cache. docs/console.md is the manual.
package console

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/runlog/logstore"
)

const (
	minTokenLength = 16
	// viewIdleTimeout is how long an on-demand view outlives its last request.
	viewIdleTimeout = 10 * time.Minute
	// maxDiscoveredViews bounds the views of discovered namespaces.
	maxDiscoveredViews = 16
	reconcileInterval  = 30 * time.Second
)

// Config configures a console.
type Config struct {
	// Etcd is the client to use. The caller owns it. Its user needs no write permission.
	Etcd *clientv3.Client
	// Namespaces are shown, and exported by Collector. At least one is required; the first is the default.
	Namespaces []string
	// Discover also offers every other namespace that the etcd user can list.
	Discover bool
	// OnDemand watches a namespace only while it has viewers. Set it where every instance mounts a console, since
	// each watch receives all of the namespace's writes.
	OnDemand bool
	// MaxTxnOps and EtcdQuotaBytes are as in shardjob.Config.
	MaxTxnOps      int
	EtcdQuotaBytes int64

	// Token must come with every request, as a bearer token or as the password of basic
	// authentication. A browser can also sign in once, with "?token=" and the token. It has at least
	// 16 characters. Empty: a random one for this process, and Run logs a sign-in link.
	Token string
	// Unguarded disables authentication, for a console behind the caller's own.
	Unguarded bool
	// URL is where browsers reach the console, for the sign-in link. Empty: the link is relative.
	URL string
	// Logger gets the sign-in link. Nil: [slog.Default].
	Logger *slog.Logger

	// LogToken returns the token for the logs at an instance's LogURL. Nil: logs cannot be read.
	LogToken func(namespace, logURL string) string
	// LogTransport fetches logs. Nil: [http.DefaultTransport].
	LogTransport http.RoundTripper
	// LogStore is the shared store of logs that no live instance serves. Only those of Namespaces are read. Nil: none.
	LogStore logstore.Backend
	// Endpoints appear in the suggested commands. Nil: those of Etcd.
	Endpoints []string
}

// Console is an [http.Handler]. It shows nothing until Run is called. Its links are relative, so
// mount it under any path with [http.StripPrefix].
type Console struct {
	config         Config
	defaultClient  *admin.Client
	members        *memberMonitor
	viewGoroutines sync.WaitGroup
	// started is closed once Run has been called.
	started chan struct{}
	// Followed logs stay open, so they have a separate semaphore and block no download.
	followSlots, downloadSlots chan struct{}

	mu         sync.Mutex
	ctx        context.Context // Run's, while that runs
	openViews  map[string]*view
	discovered []string
}

// New returns a console. It does not contact etcd.
func New(config Config) (*Console, error) {
	config.Token = strings.TrimSpace(config.Token)
	switch {
	case len(config.Namespaces) == 0:
		return nil, errors.New("console: Namespaces is empty; name at least one")
	case config.Token != "" && config.Unguarded:
		return nil, errors.New("console: set Token or Unguarded, not both")
	case config.Token != "" && len(config.Token) < minTokenLength:
		return nil, fmt.Errorf("console: the token has %d characters, and needs at least %d", len(config.Token), minTokenLength)
	}
	c := &Console{config: config, members: newMemberMonitor(config.Etcd), started: make(chan struct{}), openViews: map[string]*view{}}
	c.followSlots, c.downloadSlots = make(chan struct{}, maxStreams), make(chan struct{}, maxStreams)
	for _, namespace := range slices.Backward(config.Namespaces) {
		var err error
		if c.defaultClient, err = c.newClient(namespace); err != nil {
			return nil, fmt.Errorf("console: %w", errors.Unwrap(err))
		}
	}
	if config.Endpoints == nil {
		c.config.Endpoints = config.Etcd.Endpoints()
	}
	c.config.Namespaces = slices.Compact(slices.Sorted(slices.Values(config.Namespaces)))
	return c, nil
}

func (c *Console) newClient(namespace string) (*admin.Client, error) {
	return admin.New(admin.Config{Etcd: c.config.Etcd, Namespace: namespace, MaxTxnOps: c.config.MaxTxnOps, EtcdQuotaBytes: c.config.EtcdQuotaBytes})
}

// Run keeps the console's caches current, through any outage of etcd. It returns when ctx has ended and its
// goroutines have. Call it once.
func (c *Console) Run(ctx context.Context) {
	c.mu.Lock()
	c.ctx = ctx
	c.mu.Unlock()
	close(c.started)
	c.logSignInLink()
	c.viewGoroutines.Go(func() { c.members.run(ctx, c.hasOpenViews) })
	for more := true; more; more = backoff.Sleep(ctx, reconcileInterval) {
		c.reconcileViews(ctx)
	}
	c.mu.Lock()
	c.ctx = nil
	c.mu.Unlock()
	c.viewGoroutines.Wait()
}

func (c *Console) reconcileViews(ctx context.Context) {
	if !c.config.OnDemand {
		for _, namespace := range c.config.Namespaces {
			_, _ = c.getView(namespace) // it fails only once ctx has ended
		}
	}
	var listed []string
	if c.config.Discover {
		listed, _ = c.defaultClient.Namespaces(ctx) // without permission to list, only Config.Namespaces are shown
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if listed != nil {
		c.discovered = listed
	}
	for namespace, v := range c.openViews {
		if time.Since(v.lastUsed) > viewIdleTimeout {
			c.closeView(namespace)
		}
	}
}

func (c *Console) hasOpenViews() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.openViews) > 0
}

func (c *Console) closeView(namespace string) {
	c.openViews[namespace].stop()
	delete(c.openViews, namespace)
}

func (c *Console) listNamespaces() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(c.config.Namespaces, c.discovered))))
}

// getView returns the view of namespace, and starts it if necessary.
func (c *Console) getView(namespace string) (*view, error) {
	select {
	case <-c.started:
	case <-time.After(time.Second): // the first request may race with "go c.Run(ctx)"
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx == nil || c.ctx.Err() != nil {
		return nil, newHTTPError(http.StatusServiceUnavailable, "The console is not running.")
	}
	v := c.openViews[namespace]
	if v == nil {
		if !slices.Contains(c.config.Namespaces, namespace) && !slices.Contains(c.discovered, namespace) {
			return nil, newHTTPError(http.StatusNotFound, "This console has no namespace %.200q.", namespace)
		}
		client, err := c.newClient(namespace)
		if err != nil {
			return nil, err
		}
		c.evictOldestView()
		v = newView(c.ctx, client, c.members)
		c.openViews[namespace] = v
		c.members.requested.Send()
		c.viewGoroutines.Go(v.run)
	}
	v.lastUsed = time.Now()
	return v, nil
}

// evictOldestView closes the least recently used discovered view, if maxDiscoveredViews are open.
func (c *Console) evictOldestView() {
	var discovered []string
	for namespace := range c.openViews {
		if !slices.Contains(c.config.Namespaces, namespace) {
			discovered = append(discovered, namespace)
		}
	}
	if len(discovered) >= maxDiscoveredViews {
		c.closeView(slices.MinFunc(discovered, func(a, b string) int { return c.openViews[a].lastUsed.Compare(c.openViews[b].lastUsed) }))
	}
}
