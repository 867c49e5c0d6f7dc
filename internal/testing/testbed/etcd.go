package testbed

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/shardjob/shardjob/standalone"
)

// etcdBinaryVariable is the environment variable with the path of an etcd executable. If it is set, the tests use
// that executable instead of the version in go.mod.
const etcdBinaryVariable = "SHARDJOB_TEST_ETCD"

// SharedEtcd is the embedded etcd that the tests of one binary share, each in its own namespace. A test that
// compacts, fills or stops etcd, enables auth, or counts revisions, leases or goroutines needs StartCluster instead.
type SharedEtcd struct{ endpoint string }

var startSharedEtcd = sync.OnceValues(func() (*SharedEtcd, error) {
	dir, err := createTempDir(os.TempDir())
	if err != nil {
		return nil, err
	}
	if program := os.Getenv(etcdBinaryVariable); program != "" {
		return startSharedProcess(program, dir)
	}
	server, err := standalone.Start(context.Background(), standalone.Config{
		Dir:           dir,
		Listen:        ":0", // a Proxy forwards TCP
		Logger:        slog.New(slog.NewTextHandler(os.Stderr, nil)),
		UnsafeNoFsync: true,
	})
	if err != nil {
		return nil, err
	}
	return &SharedEtcd{endpoint: server.Endpoint()}, nil
})

// startSharedProcess runs the etcd executable program until the test binary exits.
func startSharedProcess(program, dir string) (*SharedEtcd, error) {
	endpoint, clientErr := reserveAddr()
	peer, peerErr := reserveAddr()
	_, programErr := exec.LookPath(program)
	if err := errors.Join(clientErr, peerErr, programErr); err != nil {
		return nil, err
	}
	err := startCleanupShell(newEtcdCommand("/bin/sh", "-c", `"$0" "$@" & read -r line; kill -s KILL $!`, program,
		"--data-dir="+dir, "--unsafe-no-fsync", "--heartbeat-interval=20", "--election-timeout=100",
		"--listen-client-urls=http://"+endpoint, "--advertise-client-urls=http://"+endpoint, "--listen-peer-urls=http://"+peer,
		"--initial-advertise-peer-urls=http://"+peer, "--initial-cluster=default=http://"+peer))
	if err != nil {
		return nil, err
	}
	client, err := clientv3.New(NewClientConfig(endpoint))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), WaitTimeout)
	defer cancel()
	_, err = client.Get(ctx, "health")
	return &SharedEtcd{endpoint: endpoint}, err
}

// GetSharedEtcd returns the shared etcd, which starts on first use.
func GetSharedEtcd(t testing.TB) *SharedEtcd {
	t.Helper()
	etcd, err := startSharedEtcd()
	requireNoError(t, "start the shared etcd", err)
	return etcd
}

// Endpoint returns the server's "host:port".
func (s *SharedEtcd) Endpoint() string { return s.endpoint }

// Endpoints returns Endpoint as a list.
func (s *SharedEtcd) Endpoints() []string { return []string{s.endpoint} }

// NewClient returns a client of the shared etcd.
func (s *SharedEtcd) NewClient(t testing.TB, options ...grpc.DialOption) *clientv3.Client {
	t.Helper()
	return Dial(t, NewClientConfig(s.endpoint), options...)
}

// NewClient returns a client of endpoints, or of the shared etcd if there are none. It is closed when the test ends.
func NewClient(t testing.TB, endpoints ...string) *clientv3.Client {
	t.Helper()
	if len(endpoints) == 0 {
		return GetSharedEtcd(t).NewClient(t)
	}
	return Dial(t, NewClientConfig(endpoints...))
}

// NewClientConfig returns a client config with no logging, with keepalives and with a short reconnect backoff.
func NewClientConfig(endpoints ...string) clientv3.Config {
	return clientv3.Config{
		Endpoints:            endpoints,
		Logger:               zap.NewNop(),
		DialTimeout:          10 * time.Second,
		DialKeepAliveTime:    10 * time.Second, // gRPC's minimum
		DialKeepAliveTimeout: 5 * time.Second,
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 250 * time.Millisecond},
			MinConnectTimeout: 5 * time.Second,
		})},
	}
}

// Dial returns a client that is closed when the test ends. Add interceptors with grpc.WithChainUnaryInterceptor and
// grpc.WithChainStreamInterceptor, which keep those of clientv3.
func Dial(t testing.TB, cfg clientv3.Config, options ...grpc.DialOption) *clientv3.Client {
	t.Helper()
	cfg.DialOptions = slices.Concat(cfg.DialOptions, options)
	client, err := clientv3.New(cfg)
	requireNoError(t, "connect to etcd", err)
	t.Cleanup(func() { _ = client.Close() }) // the test may have closed it
	return client
}

var (
	namespaceCount        atomic.Int64
	invalidNameCharacters = regexp.MustCompile(`[^A-Za-z0-9_]+`)
)

// NewNamespace returns a valid namespace name that is unique in this test binary.
func NewNamespace(t testing.TB) string {
	return fmt.Sprintf("t%d-%.40s", namespaceCount.Add(1), invalidNameCharacters.ReplaceAllString(t.Name(), "-"))
}

// RequireSystemEtcd returns the path of the installed etcd; see RequireProgram.
func RequireSystemEtcd(t testing.TB) string {
	t.Helper()
	return RequireProgram(t, "etcd")
}

// BuildModuleEtcd returns the path of an etcd built from the version in go.mod, or the value of SHARDJOB_TEST_ETCD.
func BuildModuleEtcd(t testing.TB) string {
	t.Helper()
	if program := os.Getenv(etcdBinaryVariable); program != "" {
		return program
	}
	return BuildProgram(t, "github.com/shardjob/shardjob/internal/testing/testbed/"+moduleEtcdName)
}

const moduleEtcdName = "moduleetcd"

// RunEtcdctl runs the installed etcdctl and returns its standard output. It fails the test if etcdctl fails.
func RunEtcdctl(t testing.TB, endpoints []string, args ...string) string {
	t.Helper()
	flags := []string{"--endpoints=" + strings.Join(endpoints, ","), "--dial-timeout=20s", "--command-timeout=30s"}
	return RunProcess(t, newEtcdCommand(RequireProgram(t, "etcdctl"), append(flags, args...)...))
}

// newEtcdCommand returns a command without the ETCD_ and ETCDCTL_ environment variables.
func newEtcdCommand(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "ETCD") })
	return cmd
}
