//go:build linux || darwin

package shell_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/engine"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/task/shell"
)

// The wall clock passes the deadline with no timer firing, as it does in a starved process.
func TestNoScriptStartsAfterTheLeaseDeadline(t *testing.T) {
	t.Parallel()
	const leaseTTL = 10 * time.Second
	c, dir := cluster.New(t), t.TempDir()
	runScript := shell.Config{Script: "echo >started", Dir: dir}.Handler()
	var clockOffset atomic.Int64
	results := make(chan error, 1)
	job := shardjob.Job{Name: "job", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		if clockOffset.CompareAndSwap(0, int64(leaseTTL)) {
			results <- runScript(ctx, s)
		}
		return nil
	}}
	c.Prepare(shardjob.Config{LeaseTTL: leaseTTL}, job).Start(engine.WithClock(context.Background(), func() time.Time {
		return time.Now().Add(time.Duration(clockOffset.Load()))
	}))
	c.Trigger("job", admin.TriggerOptions{})
	if err := <-results; !errors.Is(err, shardjob.ErrLeaseLost) {
		t.Errorf("got the error %v, want %v", err, shardjob.ErrLeaseLost)
	}
	if _, err := os.Stat(filepath.Join(dir, "started")); err == nil {
		t.Error("the script started after the lease deadline")
	}
}
