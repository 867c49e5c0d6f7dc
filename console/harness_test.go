package console

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/runlog"
)

const (
	testToken = "a-token-for-the-tests"
	// prefix is where every test mounts its console.
	prefix = "/ops/shardjob"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func checkNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeLog(ctx context.Context, s *shardjob.Shard, format string, args ...any) {
	out := runlog.Output(ctx, s)
	defer out.Close()
	fmt.Fprintf(out, format+"\n", args...)
}

func newConfig(id string) shardjob.Config {
	return shardjob.Config{InstanceID: id, Logger: slog.New(slog.DiscardHandler)}
}

// withShortLease is for an instance that the test crashes. Any other keeps the cluster's lease of a minute, which an
// overloaded machine does not let expire.
func withShortLease(config shardjob.Config) shardjob.Config {
	config.LeaseTTL = cluster.ShortTTL
	return config
}

// newConfigWithLogs returns the config of an instance that stores and serves logs.
func newConfigWithLogs(t testing.TB, id string) shardjob.Config {
	store := must(runlog.Open(runlog.Config{Dir: t.TempDir()}))
	mux := http.NewServeMux()
	server := httptest.NewServer(mux)
	mux.Handle("/", must(store.Handler(testToken, server.URL)))
	t.Cleanup(func() {
		store.Close()
		server.Close()
	})
	config := newConfig(id)
	config.LogURL, config.Middleware = server.URL, []shardjob.Middleware{store.Middleware}
	return config
}

// site is a running console.
type site struct {
	*Console
	t   testing.TB
	url string // ends in a slash
}

func serve(t testing.TB, config Config) *site {
	config.Unguarded = true
	return serveWithAuthentication(t, config)
}

func serveWithAuthentication(t testing.TB, config Config) *site {
	config.LogToken = func(string, string) string { return testToken }
	c := must(New(config))
	mux := http.NewServeMux()
	mux.Handle(prefix+"/", http.StripPrefix(prefix, c))
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	var running sync.WaitGroup
	running.Go(func() { c.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return &site{c, t, server.URL + prefix + "/"}
}

func serveCluster(t testing.TB, testCluster *cluster.Cluster) *site {
	return serve(t, Config{Etcd: testCluster.Etcd, Namespaces: []string{testCluster.Namespace}}).waitUntilLoaded()
}

// waitUntilLoaded returns s once its pages have data. A request waits only briefly for that, and then gets status 503.
func (s *site) waitUntilLoaded() *site {
	s.t.Helper()
	for _, namespace := range s.config.Namespaces {
		testbed.WaitUntil(s.t, "the console's first snapshot of "+namespace, func() bool {
			v, err := s.getView(namespace)
			return err == nil && v.snapshot.Load() != nil
		})
	}
	return s
}

func (s *site) get(path string) (status int, body string) {
	response, err := http.Get(s.url + path)
	checkNoError(s.t, err)
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

// waitForBody waits until the response contains all of parts, and returns it.
func (s *site) waitForBody(path string, parts ...string) (body string) {
	s.t.Helper()
	testbed.WaitUntilNoError(s.t, path, func() error {
		_, body = s.get(path)
		return checkContainsAll(body, parts)
	})
	return body
}

func checkContainsAll(text string, parts []string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is not in %.3000s", part, text)
		}
	}
	return nil
}

func decodeData[T any](t testing.TB, body string) T {
	t.Helper()
	var answer struct{ Data T }
	checkNoError(t, json.Unmarshal([]byte(body), &answer))
	return answer.Data
}

// newCountingClient counts its reads, except the cache's periodic health check.
func newCountingClient(t testing.TB, namespace string) (*clientv3.Client, *atomic.Int64) {
	var reads atomic.Int64
	return testbed.GetSharedEtcd(t).NewClient(t, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			if strings.Contains(method, "KV/") && !strings.Contains(fmt.Sprint(request), `"/shardjob/`+namespace+`/"`) {
				reads.Add(1)
			}
			return invoke(ctx, method, request, reply, cc, options...)
		})), &reads
}
