package monitoring_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestServicesCompileNoServerDriverSDKOrBrowser(t *testing.T) {
	t.Parallel()
	heavy := []string{
		"go.etcd.io/etcd/server/", "go.etcd.io/bbolt", "go.etcd.io/raft",
		"database/sql", "github.com/jackc/", "github.com/go-sql-driver/", "modernc.org/",
		"go.opentelemetry.io/otel/sdk", "go.opentelemetry.io/otel/exporters/", "github.com/chromedp/", "github.com/minio/",
	}
	for _, pkg := range []string{"github.com/shardjob/shardjob", "github.com/shardjob/shardjob/otel", "github.com/shardjob/shardjob/runlog"} {
		deps := strings.Fields(testbed.RunProcess(t, exec.Command("go", "list", "-deps", pkg)))
		if !slices.Contains(deps, "go.etcd.io/etcd/client/v3") {
			t.Fatalf("go list names no etcd client among the dependencies of %s: %v", pkg, deps)
		}
		for _, dep := range deps {
			if slices.ContainsFunc(heavy, func(prefix string) bool { return strings.HasPrefix(dep, prefix) }) {
				t.Errorf("importing %s compiles %s", pkg, dep)
			}
		}
	}
}
