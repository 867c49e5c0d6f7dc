package standalone_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/standalone"
)

// Tests that start processes are not parallel: until its exec, a child holds the file locks and ports that another
// test has just released.

func startServer(t *testing.T, cfg standalone.Config) (*standalone.Server, *testbed.Log) {
	t.Helper()
	log := testbed.NewLog(t)
	cfg.Logger = log.Logger
	if cfg.Dir == "" {
		cfg.Dir = t.TempDir()
	}
	server, err := standalone.Start(t.Context(), cfg)
	requireNoError(t, err)
	t.Cleanup(server.Close)
	return server, log
}

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func putKey(t *testing.T, server *standalone.Server, key, value string) {
	t.Helper()
	_, err := server.Client().Put(t.Context(), key, value)
	requireNoError(t, err)
}

func requireValue(t *testing.T, server *standalone.Server, key, want string) {
	t.Helper()
	got, err := server.Client().Get(t.Context(), key)
	requireNoError(t, err)
	if len(got.Kvs) != 1 || string(got.Kvs[0].Value) != want {
		t.Fatalf("%s is %v, want %q", key, got.Kvs, want)
	}
}

func checkStartError(t *testing.T, cfg standalone.Config, want string) {
	t.Helper()
	server, err := standalone.Start(t.Context(), cfg)
	if err == nil {
		server.Close()
	}
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("Start(%+v) = %v, want an error with %q", cfg, err, want)
	}
}

func TestDataSurvivesARestartOnAnotherPort(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first, firstLog := startServer(t, standalone.Config{Dir: dir, Listen: testbed.ReserveAddr(t)})
	putKey(t, first, "k", "v")
	first.Close()

	addr := testbed.ReserveAddr(t)
	second, secondLog := startServer(t, standalone.Config{Dir: dir, Listen: addr})
	requireValue(t, second, "k", "v")
	members, err := second.Client().MemberList(t.Context())
	requireNoError(t, err)
	if got := members.Members[0].ClientURLs[0]; got != "http://"+addr {
		t.Errorf("the member advertises %s, want %s", got, addr)
	}
	second.Close()
	if text := firstLog.String() + secondLog.String(); text != "" {
		t.Errorf("a clean start and stop logged:\n%s", text)
	}
}

func TestCloseCancelsWatchesAndLeaksNoGoroutines(t *testing.T) {
	before := goleak.IgnoreCurrent()
	server, _ := startServer(t, standalone.Config{})
	client := testbed.NewClient(t, server.Endpoint())
	<-client.Watch(t.Context(), "k", clientv3.WithCreatedNotify())
	server.Close()
	requireNoError(t, client.Close())
	testbed.WaitUntilNoError(t, "etcd's goroutines to end", func() error { return goleak.Find(before) })
}

func TestCancellingTheStartContextLeavesTheServerRunning(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	server, err := standalone.Start(ctx, standalone.Config{Dir: t.TempDir()})
	cancel()
	requireNoError(t, err)
	defer server.Close()
	putKey(t, server, "k", "v")

	if _, err := standalone.Start(ctx, standalone.Config{Dir: t.TempDir()}); !errors.Is(err, context.Canceled) {
		t.Errorf("Start with an ended context = %v", err)
	}
}

func TestDataDirectoryOrPortInUseIsRejected(t *testing.T) {
	t.Parallel()
	dir, other := t.TempDir(), t.TempDir()
	server, _ := startServer(t, standalone.Config{Dir: dir, Listen: ":0"})
	checkStartError(t, standalone.Config{Dir: dir}, fmt.Sprintf("%q is in use", dir))
	checkStartError(t, standalone.Config{Dir: other, Listen: server.Endpoint()}, server.Endpoint()+": bind: address already in use")

	putKey(t, server, "k", "v")
	startServer(t, standalone.Config{Dir: other}) // the failed start released its directory
}

func TestDataDirectoryOfAnExternalEtcdIsRejected(t *testing.T) {
	cluster := testbed.StartCluster(t, testbed.Options{})
	checkStartError(t, standalone.Config{Dir: cluster.Members[0].Dir}, "is in use by another etcd")
}

func TestInvalidConfigIsRejected(t *testing.T) {
	t.Parallel()
	damaged := t.TempDir()
	file := filepath.Join(damaged, "member", "snap", "db")
	requireNoError(t, os.MkdirAll(filepath.Dir(file), 0o700))
	requireNoError(t, os.WriteFile(file, []byte(strings.Repeat("junk", 1<<13)), 0o600))

	checkStartError(t, standalone.Config{}, "Dir is empty")
	checkStartError(t, standalone.Config{Dir: file}, "not a directory")
	checkStartError(t, standalone.Config{Dir: damaged}, "invalid database")
	checkStartError(t, standalone.Config{Dir: t.TempDir(), QuotaBytes: 64}, "QuotaBytes is 64")
	checkStartError(t, standalone.Config{Dir: t.TempDir(), Listen: "https://127.0.0.1:0"}, "is not a host and port")
	checkStartError(t, standalone.Config{Dir: t.TempDir(), Listen: ":99999"}, "invalid port")
}

func TestCorruptWriteAheadLogIsAnError(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	server, log := startServer(t, standalone.Config{Dir: dir})
	server.Close()
	files, err := filepath.Glob(filepath.Join(dir, "member", "wal", "*.wal"))
	requireNoError(t, err)
	requireNoError(t, os.WriteFile(files[0], []byte(strings.Repeat("junk", 8)), 0o600))
	checkStartError(t, standalone.Config{Dir: dir, Logger: log.Logger}, "may be damaged")
}

func TestEveryListenAddressFormBindsLoopback(t *testing.T) {
	t.Parallel()
	for _, form := range []string{"%s", ":%s", " http://127.0.0.1:%s/ "} {
		addr := testbed.ReserveAddr(t)
		_, port, _ := net.SplitHostPort(addr)
		server, log := startServer(t, standalone.Config{Listen: fmt.Sprintf(form, port), UnsafeNoFsync: true})
		if server.Endpoint() != addr || log.Contains("open to the network") {
			t.Errorf("%q listens on %s, want only %s", form, server.Endpoint(), addr)
		}
		server.Close()
	}
}

func TestTheDataIsPrivate(t *testing.T) {
	t.Parallel()
	missing, empty, shared := filepath.Join(t.TempDir(), "a", "b"), t.TempDir(), t.TempDir()
	requireNoError(t, os.WriteFile(filepath.Join(shared, "notes"), nil, 0o644))
	requireNoError(t, errors.Join(os.Chmod(empty, 0o755), os.Chmod(shared, 0o755)))
	for _, dir := range []string{missing, empty, shared} {
		server, _ := startServer(t, standalone.Config{Dir: dir, UnsafeNoFsync: true})
		server.Close()
	}
	for dir, want := range map[string]os.FileMode{
		missing: 0o700, empty: 0o700, shared: 0o755, filepath.Join(shared, "member"): 0o700,
	} {
		info, err := os.Stat(dir)
		requireNoError(t, err)
		if got := info.Mode().Perm(); got != want {
			t.Errorf("%s has mode %o, want %o", dir, got, want)
		}
	}
}

func TestEtcdctlWorks(t *testing.T) {
	server, _ := startServer(t, standalone.Config{})
	testbed.RunEtcdctl(t, []string{server.Endpoint()}, "put", "k", "v")
	requireValue(t, server, "k", "v")
}
