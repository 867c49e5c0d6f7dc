package shardjobtest_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestFireCallsEachItemWithItsParameterAndTimeout(t *testing.T) {
	var parameters []string
	err := shardjobtest.Fire(t, shardjob.Job{
		Name: "j", Shards: 3, ItemParameters: map[int]string{0: "a", 1: "b", 2: "c"}, Timeout: time.Millisecond,
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			if parameters = append(parameters, s.ItemParameter); s.Item == 1 {
				<-ctx.Done()
				return context.Cause(ctx)
			}
			return nil
		},
	}, time.Now())
	if strings.Join(parameters, "") != "abc" || !errors.Is(err, shardjob.ErrTimeout) || !strings.HasPrefix(err.Error(), "item 1") {
		t.Errorf("item parameters = %q, error = %v; want a, b, c and a timeout of item 1", parameters, err)
	}
}

func TestNewShardKeepsItsCheckpoint(t *testing.T) {
	s := shardjobtest.NewShard(t, shardjob.Job{Name: "j"}, 0, time.Now())
	if err := s.SaveCheckpoint(t.Context(), []byte("17")); err != nil || string(s.Checkpoint()) != "17" || s.CheckpointRunID() != s.RunID() {
		t.Errorf("the checkpoint is %q, of %q: %v", s.Checkpoint(), s.CheckpointRunID(), err)
	}
}

func TestFireKeepsNoCheckpoint(t *testing.T) {
	job := shardjob.Job{Name: "j", Shards: 2, Handler: func(ctx context.Context, s *shardjob.Shard) error {
		if checkpoint := s.Checkpoint(); checkpoint != nil {
			return fmt.Errorf("checkpoint = %q, want none", checkpoint)
		}
		return s.SaveCheckpoint(ctx, []byte("17"))
	}}
	for range 2 {
		if err := shardjobtest.Fire(t, job, time.Now()); err != nil {
			t.Error(err)
		}
	}
}

func TestACrashedInstancesRunIsRecoveredByAnother(t *testing.T) {
	t.Run("embedded etcd", func(t *testing.T) { checkCrashRecovery(t, shardjobtest.NewCluster(t)) })
	t.Run("memetcd", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { checkCrashRecovery(t, shardjobtest.NewClusterOn(t, memetcd.NewClient(t), "test")) })
	})
}

func checkCrashRecovery(t *testing.T, cluster *shardjobtest.Cluster) {
	saved := make(chan error, 1)
	job := shardjob.Job{Name: "j", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		if s.Recovered {
			return s.SetOutput(append(s.Checkpoint(), " on "+s.Instance...))
		}
		saved <- s.SaveCheckpoint(ctx, []byte("halfway"))
		<-ctx.Done()
		return ctx.Err()
	}}
	a := cluster.Start(shardjob.Config{InstanceID: "a"}, job)
	if _, err := cluster.Admin.Trigger(t.Context(), "j", admin.TriggerOptions{ID: "once"}); errors.Join(err, <-saved) != nil {
		t.Fatal(err)
	}
	cluster.Start(shardjob.Config{InstanceID: "b"}, job)
	a.Crash()
	if outcome := cluster.Trigger("j", admin.TriggerOptions{ID: "once"}); string(outcome.Outputs[0]) != "halfway on b" {
		t.Errorf("the outcome is %+v", outcome)
	}
}

// fatalRecorder sends the message of its first Fatalf to messages instead of failing the test.
type fatalRecorder struct {
	testing.TB
	messages chan string
}

func (f fatalRecorder) Fatalf(format string, args ...any) {
	f.messages <- fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestStartFailsTheTestIfRunReturns(t *testing.T) {
	recorder := fatalRecorder{t, make(chan string, 1)}
	in := shardjobtest.NewCluster(recorder).Prepare(shardjob.Config{})
	if err := in.Stop(); err != nil {
		t.Errorf("Stop before Start = %v, want nil", err)
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	go func() {
		defer close(recorder.messages)
		in.Start(cancelled)
	}()
	if message := <-recorder.messages; !strings.HasPrefix(message, "Run returned") {
		t.Errorf("Fatalf message = %q, want the prefix \"Run returned\"", message)
	}
}

func TestAContinuousJobNeedsNewShard(t *testing.T) {
	job := shardjob.Job{Name: "j", Continuous: true, Handler: func(ctx context.Context, _ *shardjob.Shard) error {
		<-ctx.Done()
		return nil
	}}
	if !shardjobtest.NewShard(t, job, 0, time.Now()).Continuous {
		t.Error("Shard.Continuous is false")
	}
	recorder := fatalRecorder{t, make(chan string)}
	go func() {
		recorder.messages <- fmt.Sprint("Fire returned ", shardjobtest.Fire(recorder, job, time.Now()))
	}()
	if got := <-recorder.messages; !strings.Contains(got, "NewShard") {
		t.Errorf("got %q, want a failure that recommends NewShard", got)
	}
}
