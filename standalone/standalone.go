// Package standalone runs etcd in the process, alone or as a member of a [Cluster], so that nothing else has to be
// installed.
//
// The server needs no maintenance: it compacts its history, defragments its database and clears its own NOSPACE
// alarm. It serves etcd's gRPC API, so etcdctl works with it. It has no HTTP API, and by default only the current
// user and a cluster's authenticated peers can connect.
//
// If the disk fills while the server runs, etcd cannot continue: the process prints the cause and exits with status
// 1. No acknowledged write is lost.
package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/etcdhttp"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"go.etcd.io/etcd/server/v3/storage"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/logqueue"
)

const (
	loopback      = "127.0.0.1"
	minQuotaBytes = 1 << 20
)

// Config specifies a Server's data directory and listen address.
type Config struct {
	// Dir is the data directory. It is required, and created if it is missing. Only the current user can read the
	// data.
	Dir string

	// Listen is a TCP address for clients, as "host:port". The default host is
	// 127.0.0.1, as in ":2379", and port 0 is any free one. Whoever can reach
	// the address, including every local user, can read and write everything.
	//
	// Empty: a Unix socket that only the current user can reach. It is in Dir
	// or, if Dir cannot hold one, in a private temporary directory.
	Listen string

	// Cluster makes the server a member of a replicated etcd. Nil: it runs alone.
	Cluster *Cluster

	// Logger receives etcd's errors and storage maintenance events. The default is slog.Default().
	Logger *slog.Logger

	// QuotaBytes limits the size of the database file. The default is etcd's, 2 GiB, and the minimum is 1 MiB.
	QuotaBytes int64

	// UnsafeNoFsync makes writes faster, but a power failure can lose or corrupt the data. It is for tests.
	UnsafeNoFsync bool
}

// Server is a running etcd. Its methods are safe for concurrent use.
type Server struct {
	endpoint  string
	client    *clientv3.Client
	cleanups  []func() // run by Close in reverse order
	closeOnce sync.Once
	failed    chan error
}

// Start starts etcd and returns once it accepts requests. ctx bounds only the startup: the server runs until Close,
// so that a scheduler can still drain after ctx is cancelled.
//
// A new member of a cluster waits until it has joined. One that restarts waits only 5 s for a quorum, and its requests
// then fail until there is one.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	if cfg.Dir == "" {
		return nil, errors.New("standalone etcd: Dir is empty; set it to the data directory")
	}
	cfg.QuotaBytes = cmp.Or(cfg.QuotaBytes, storage.DefaultQuotaBytes)
	if cfg.QuotaBytes < minQuotaBytes {
		return nil, fmt.Errorf("standalone etcd: QuotaBytes is %d; use at least %d (1 MiB), or 0 for 2 GiB", cfg.QuotaBytes, minQuotaBytes)
	}
	cfg.Logger = logqueue.Wrap(cmp.Or(cfg.Logger, slog.Default()))

	s := &Server{failed: make(chan error, 1)}
	if err := s.start(ctx, cfg); err != nil {
		s.stop()
		return nil, fmt.Errorf("standalone etcd: %w", err)
	}
	return s, nil
}

func (s *Server) start(ctx context.Context, cfg Config) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	lock, err := lockDataDirectory(cfg.Dir)
	if err != nil {
		return err
	}
	s.closeOnStop(lock)

	var listener net.Listener
	if strings.TrimSpace(cfg.Listen) == "" {
		listener, err = s.listenUnix(ctx, cfg.Dir)
	} else {
		listener, err = s.listenTCP(ctx, cfg)
	}
	if err != nil {
		return err
	}
	member, err := s.prepareMember(ctx, cfg)
	if err != nil {
		return err
	}
	hook := newFatalHook(cfg.Dir)
	etcd, err := s.startEtcd(ctx, newEtcdConfig(cfg, s.endpoint, hook), hook, member)
	if err != nil {
		return err
	}
	maintainer := &storageMaintainer{etcd: etcd.Server, quotaBytes: cfg.QuotaBytes, log: cfg.Logger}
	s.cleanups = append(s.cleanups, background.Start(context.Background(), maintainer.run))

	// Serving gRPC here instead of through embed omits the HTTP API, to which any web page could post, and lets
	// Close cancel open watches immediately.
	rpc := v3rpc.Server(etcd.Server, nil, nil,
		grpc.WaitForHandlers(true),
		grpc.ConnectionTimeout(5*time.Second), // Stop waits for unfinished handshakes
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: embed.DefaultGRPCKeepAliveMinTime}))
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := rpc.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			cfg.Logger.Error("standalone etcd no longer accepts connections", "error", err)
		}
	})
	s.cleanups = append(s.cleanups, serving.Wait, rpc.Stop)
	if member != nil {
		if err := s.serveCluster(ctx, member, etcd.Server, rpc); err != nil {
			return err
		}
	}

	s.client, err = clientv3.New(clientv3.Config{Endpoints: []string{s.endpoint}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	s.closeOnStop(s.client)
	return nil
}

// startEtcd returns once etcd is ready, and registers it for Close unless it has failed fatally. member is nil for a
// server that runs alone.
func (s *Server) startEtcd(ctx context.Context, cfg *embed.Config, hook *fatalHook, member *member) (*embed.Etcd, error) {
	if member != nil {
		member.configureEtcd(cfg)
	}
	var etcd *embed.Etcd
	loaded := make(chan error, 1)
	go func() { // the hook may block this goroutine
		var err error
		etcd, err = loadEtcd(cfg)
		for attempt := 1; err != nil && attempt < maxLoadAttempts && member.canRetryLoad() && backoff.Sleep(ctx, time.Second); attempt++ {
			etcd, err = loadEtcd(cfg)
		}
		loaded <- err
	}()
	select {
	case err := <-hook.startErrors:
		return nil, err
	case err := <-loaded:
		if err != nil {
			return nil, cmp.Or(newDiskFullError(cfg.Dir, err.Error()), fmt.Errorf("data directory %q: %w", cfg.Dir, err))
		}
	}
	var err error
	var quorumTimeout <-chan time.Time
	stopErr := errors.New("etcd stopped while starting; see the log")
	if member != nil {
		member.listener.raft.Store(new(etcdhttp.NewPeerHandler(etcd.GetLogger(), etcd.Server)))
		s.cleanups = append(s.cleanups, background.Start(context.Background(), func(ctx context.Context) { member.repairAppliedIndex(ctx, etcd.Server) }))
		if stopErr = errRemoved; member.hasData && len(etcd.Server.Cluster().Members()) > 1 {
			quorumTimeout = time.After(maxQuorumWait)
		}
	}
	select {
	case err := <-hook.startErrors:
		return nil, err
	case <-etcd.Server.ReadyNotify():
	case <-quorumTimeout:
		member.log.Warn("standalone etcd has no quorum; nothing runs until most of its members are reachable", "peers", formatPeers(member.Peers))
	case <-etcd.Server.StopNotify():
		err = fmt.Errorf("data directory %q: %w", cfg.Dir, stopErr)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	close(hook.started)
	s.cleanups = append(s.cleanups, etcd.Close)
	return etcd, err
}

// loadEtcd converts etcd's panic on a corrupt data directory into an error. Files that etcd had already opened stay
// open.
func loadEtcd(cfg *embed.Config) (etcd *embed.Etcd, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("etcd cannot load it, so it may be damaged; restore it or move it away (%v)", cause)
		}
	}()
	return embed.StartEtcd(cfg)
}

// listenTCP listens on cfg.Listen, which is "port", ":port", "host:port" or "http://host:port", and sets s.endpoint.
func (s *Server) listenTCP(ctx context.Context, cfg Config) (net.Listener, error) {
	hostPort := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(cfg.Listen), "http://"), "/")
	if _, err := strconv.Atoi(hostPort); err == nil {
		hostPort = ":" + hostPort
	}
	host, port, err := net.SplitHostPort(hostPort)
	if err != nil {
		return nil, fmt.Errorf("listen address %q is not a host and port such as \"127.0.0.1:2379\"", cfg.Listen)
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(cmp.Or(host, loopback), cmp.Or(port, "0")))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another address, or port 0 for any free port", err)
	}
	s.closeOnStop(listener)
	s.endpoint = listener.Addr().String()
	if addr := listener.Addr().(*net.TCPAddr); !addr.IP.IsLoopback() {
		cfg.Logger.Warn("standalone etcd is open to the network, with no TLS or password", "listen", cfg.Listen)
		if addr.IP.IsUnspecified() {
			s.endpoint = net.JoinHostPort(loopback, strconv.Itoa(addr.Port))
		}
	}
	return listener, nil
}

func newEtcdConfig(cfg Config, endpoint string, hook *fatalHook) *embed.Config {
	c := embed.NewConfig()
	c.Name = "standalone"
	c.Dir = cfg.Dir
	c.QuotaBackendBytes = cfg.QuotaBytes
	c.UnsafeNoFsync = cfg.UnsafeNoFsync
	c.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(errorLogCore{logger: cfg.Logger}, zap.WithFatalHook(hook), zap.WithPanicHook(hook)))
	c.AutoCompactionMode = embed.CompactorModePeriodic
	c.AutoCompactionRetention = "5m"

	// A member must have a peer URL, but nothing listens on this one or dials it. It is persisted, so it must not
	// depend on the client port.
	c.AdvertisePeerUrls = []url.URL{{Scheme: "http", Host: loopback + ":0"}}
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.AdvertiseClientUrls = []url.URL{{Scheme: "http", Host: endpoint}}
	if path, isUnix := strings.CutPrefix(endpoint, "unix://"); isUnix {
		c.AdvertiseClientUrls = []url.URL{{Scheme: "unix", Path: path}}
	}
	c.ListenPeerUrls, c.ListenClientUrls = nil, nil

	// A single member cannot lose an election, so a short timeout only speeds up the start.
	c.TickMs, c.ElectionMs = 20, 100
	return c
}

// Endpoint returns the address at which clients, such as etcdctl, reach the
// server: "unix:///path", or "host:port" if Config.Listen is set.
func (s *Server) Endpoint() string { return s.endpoint }

// Client returns a client of the server. Close closes it.
func (s *Server) Client() *clientv3.Client { return s.client }

// Failed receives an error if a cluster member stops by itself, as it does when it is removed. Call Close then.
func (s *Server) Failed() <-chan error { return s.failed }

// Close disconnects all clients, stops the server and releases its data directory and port. Every acknowledged write
// is persisted. Later calls do nothing.
func (s *Server) Close() { s.closeOnce.Do(s.stop) }

func (s *Server) stop() {
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
}

// closeOnStop registers c for Close. c must hold no data, because its Close error is ignored.
func (s *Server) closeOnStop(c io.Closer) {
	s.cleanups = append(s.cleanups, func() { _ = c.Close() })
}
