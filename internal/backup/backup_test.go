package backup_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/fanout"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/timer"
	"github.com/shardjob/shardjob/workflow"
	"github.com/shardjob/shardjob/workflow/depend"
)

var midnight = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

func sleepUntil(minutes float64) {
	time.Sleep(time.Until(midnight.Add(time.Duration(minutes * float64(time.Minute)))))
}

// site is one etcd on the fake clock, and the calls of its handlers.
type site struct {
	*cluster.Cluster
	mu sync.Mutex
	// calls has each job's calls as their fire's minute, with "r" if it is recovered.
	calls map[string][]string
	// runIDs has the RunID of each job's call, by the job and the minute.
	runIDs             map[string]string
	minToken, maxToken int64
	followed           []string
}

// newSite returns an etcd whose revision is about revisionCount.
func newSite(t *testing.T, namespace string, revisionCount int) *site {
	s := &site{Cluster: cluster.NewOn(t, memetcd.NewClient(t), namespace), calls: map[string][]string{}, runIDs: map[string]string{}}
	s.Ctx = t.Context()
	for range revisionCount {
		s.Must(s.Etcd.Put(s.Ctx, "/unrelated", ""))
	}
	return s
}

func (s *site) recordCall(name string, shard *shardjob.Shard) {
	s.mu.Lock()
	defer s.mu.Unlock()
	call := fmt.Sprint(int(shard.FireTime.Sub(midnight).Minutes()), map[bool]string{true: "r"}[shard.Recovered])
	s.calls[name], s.runIDs[name+" "+strings.TrimSuffix(call, "r")] = append(s.calls[name], call), shard.RunID()
	if s.maxToken = max(s.maxToken, shard.Token); s.minToken == 0 || shard.Token < s.minToken {
		s.minToken = shard.Token
	}
}

// newHandler returns a handler that takes duration.
func (s *site) newHandler(duration time.Duration) shardjob.Handler {
	return func(ctx context.Context, shard *shardjob.Shard) error {
		if shard.Item == 0 {
			s.recordCall(shard.Job, shard)
		}
		select {
		case <-time.After(duration):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *site) startInstance() (*shardjobtest.Instance, *timer.Queue[string]) {
	tasks := s.Must(fanout.Config[int, int]{
		Plan: func(context.Context, *shardjob.Shard) ([]int, error) { return []int{0, 1, 2}, nil },
		Process: func(_ context.Context, shard *shardjob.Shard, task int) (int, error) {
			s.recordCall(fmt.Sprint("task-", task), shard)
			time.Sleep(time.Minute)
			return task, nil
		},
	}.Handler())
	instance := s.Prepare(shardjob.Config{},
		shardjob.Job{Name: "payment", Cron: "* * * * *", AtMostOnce: true, Misfire: shardjob.MisfireRunAll, Handler: s.newHandler(0)},
		shardjob.Job{Name: "report", Cron: "* * * * *", Shards: 8, Misfire: shardjob.MisfireRunAll, Handler: s.newHandler(0)},
		shardjob.Job{Name: "frequent", Cron: "* * * * * *", Shards: 3, End: midnight.Add(160 * time.Second), Misfire: shardjob.MisfireRunAll, Handler: func(context.Context, *shardjob.Shard) error { return nil }},
		shardjob.Job{Name: "paused", Cron: "* * * * *", Handler: s.newHandler(0)},
		shardjob.Job{Name: "manual", Handler: s.newHandler(0)},
		shardjob.Job{Name: "tasks", Handler: tasks},
		shardjob.Job{Name: "counter", Cron: "* * * * *", Handler: func(ctx context.Context, shard *shardjob.Shard) error {
			return shard.SaveCheckpoint(ctx, append(shard.Checkpoint(), 'x'))
		}})
	s.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{
		{Name: "first", Handler: s.newHandler(0)},
		{Name: "second", After: []string{"first"}, Handler: s.newHandler(2 * time.Minute)},
		{Name: "third", After: []string{"second"}, Handler: s.newHandler(0)},
	}}))
	s.RequireNoError(instance.Register(s.Must(depend.StartOn(instance.Scheduler, shardjob.Job{Name: "started", Handler: s.newHandler(0)}, "report"))))
	startedFlow := s.Must(depend.StartOn(instance.Scheduler, shardjob.Job{Name: "started-flow"}, "report"))
	for _, job := range []shardjob.Job{startedFlow, {Name: "manual-flow"}} {
		s.RequireNoError(workflow.Register(instance.Scheduler, workflow.Workflow{Job: job, Steps: []workflow.Step{{Name: "step", Handler: s.newHandler(0)}}}))
	}
	queue := s.Must(timer.NewQueue(instance.Scheduler, timer.Config[string]{Name: "timers", Shards: 2, Misfire: shardjob.MisfireRunAll,
		Handler: func(_ context.Context, event timer.Event[string]) error {
			s.recordCall("timer-"+event.ID, event.Shard)
			return nil
		}}))
	instance.Start(context.Background())
	s.RunInBackground(func(ctx context.Context) error {
		return s.Admin.FollowFires(ctx, admin.FollowOptions{Name: "audit", Job: "report"}, func(_ context.Context, fire admin.Fire) error {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.followed = append(s.followed, fmt.Sprint(fire.FireTime.Minute()))
			return nil
		})
	})
	return instance, queue
}

func (s *site) takeBackup() []byte {
	var file bytes.Buffer
	s.Must(s.Admin.Backup(s.Ctx, &file))
	return file.Bytes()
}

// The backup is at minute 2.5, the source is lost at minute 4.5, and the restore is at minute 5.5.
func TestRestoredNamespaceTreatsLaterRunsOfItsSourceAsPossiblyStarted(t *testing.T) {
	for _, revisions := range [][2]int{{3000, 0}, {0, 3000}} {
		t.Run(fmt.Sprintf("from revision %d to %d", revisions[0], revisions[1]), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { testRestore(t, newSite(t, "old", revisions[0]), newSite(t, "new", revisions[1])) })
		})
	}
}

func testRestore(t *testing.T, source, target *site) {
	sleepUntil(0.5)
	instance, queue := source.startInstance()
	source.WaitForJob("paused", func(admin.Job) bool { return true })
	source.RequireNoError(source.Admin.Pause(source.Ctx, "paused"))
	source.RequireNoError(queue.SetBatch(source.Ctx, []timer.Timer[string]{
		{ID: "recurring", Cron: "* * * * *"}, {ID: "between", At: midnight.Add(3 * time.Minute)}, {ID: "after", At: midnight.Add(7 * time.Minute)},
	}))
	for _, minute := range []int{3, 7} {
		at := midnight.Add(time.Duration(minute) * time.Minute)
		source.SendTrigger("manual", admin.TriggerOptions{At: at, FireTime: at})
		source.SendTrigger("manual-flow", admin.TriggerOptions{At: at, FireTime: at})
	}
	sleepUntil(1.2)
	flow, tasks := source.SendTrigger("flow", admin.TriggerOptions{}), source.SendTrigger("tasks", admin.TriggerOptions{})
	sleepUntil(2.5)
	source.PutConfig("unregistered", "trigger", "1")
	file := source.takeBackup()
	sleepUntil(4.5)
	instance.Crash()

	sleepUntil(5.5)
	target.Must(target.Admin.Restore(target.Ctx, bytes.NewReader(file)))
	instance, _ = target.startInstance()
	target.RequireNoError(instance.Register(shardjob.Job{Name: "unregistered", Handler: target.newHandler(0)}))
	sleepUntil(7.7)
	target.RequireOutcome(flow, admin.Succeeded)
	target.RequireOutcome(tasks, admin.Succeeded)
	target.RequireOutcome(target.SendTrigger("payment", admin.TriggerOptions{FireTime: midnight.Add(3 * time.Minute)}), admin.Succeeded)

	target.mu.Lock()
	defer target.mu.Unlock()
	for name, expected := range map[string]string{
		"payment": "6 7 3", "report": "3r 4r 5r 6 7", "started": "3r 4r 5r 6 7", "unregistered": "5r", "paused": "", "manual": "3r 7",
		"flow.first": "", "flow.second": "1r", "flow.third": "1r", "task-0": "", "task-1": "1r", "task-2": "1r",
		"started-flow.step": "3r 4r 5r 6 7", "manual-flow.step": "3r 7",
		"timer-recurring": "3r 4r 5r 6 7", "timer-between": "3r", "timer-after": "7",
	} {
		if got := strings.Join(target.calls[name], " "); got != expected {
			t.Errorf("after the restore %s had the calls %q, expected %q", name, got, expected)
		}
	}
	for call, expected := range source.runIDs {
		if got, isRepeated := target.runIDs[call]; isRepeated && got != expected && !strings.HasPrefix(call, "payment") {
			t.Errorf("the call %q had the RunID %q, and %q after the restore", call, expected, got)
		}
	}
	if got := strings.Join(target.followed, " "); got != "3 4 5 6 7" {
		t.Errorf("the follower continued with the fires %q", got)
	}
	if target.minToken <= source.maxToken {
		t.Errorf("the token %d is not above the source's %d", target.minToken, source.maxToken)
	}
	var states []admin.State
	for _, run := range target.ReadLedger("payment") {
		states = append(states, run.State)
	}
	if slices.Sort(states); fmt.Sprint(states) != "[interrupted interrupted interrupted succeeded succeeded succeeded succeeded succeeded]" {
		t.Errorf("the payments ended as %v", states)
	}
	if count := len(target.ReadLedger("frequent")); count != 3*130 {
		t.Errorf("the ledger has %d results of 130 fires of 3 items", count)
	}
	if checkpoints := target.GetKeys("execution/counter/checkpoints/", clientv3.WithPrefix()).Kvs; !bytes.Contains(checkpoints[0].Value, []byte(`"xxxxx"`)) {
		t.Errorf("after the minutes 1, 2, 5, 6 and 7 the checkpoint is %s", checkpoints[0].Value)
	}
}

// failingFile returns an error in its second pass, after limit bytes.
type failingFile struct {
	*bytes.Reader
	limit        int
	isSecondPass bool
}

func (f *failingFile) Seek(offset int64, whence int) (int64, error) {
	f.isSecondPass = true
	return f.Reader.Seek(offset, whence)
}

func (f *failingFile) Read(data []byte) (int, error) {
	if f.isSecondPass && int(f.Size())-f.Len() >= f.limit {
		return 0, io.ErrClosedPipe
	}
	return f.Reader.Read(data[:min(len(data), 100)])
}

func (f *failingFile) ReadByte() (byte, error) {
	var data [1]byte
	_, err := f.Read(data[:])
	return data[0], err
}

func TestRestoreRefusesBadInputAndCanBeRepeatedOnRealEtcd(t *testing.T) {
	t.Parallel()
	source, target := cluster.New(t), cluster.New(t)
	expected := map[string]string{"timers/queue/00/id/damaged": "{", "config/job/empty": "", "config/job/\xff": "\x00\xfe", "execution/job/fanout/page": `{"tasks":[{"rev":5}]}`}
	for i := range 300 {
		expected[fmt.Sprint("execution/job/checkpoints/1/", i)] = strings.Repeat(fmt.Sprint(i), 4000)
	}
	for key, value := range expected {
		source.PutKey(key, value)
	}
	var buffer bytes.Buffer
	source.Must(source.Admin.Backup(source.Ctx, &buffer))
	file := buffer.Bytes()

	damaged := slices.Clone(file)
	damaged[len(file)-6]++ // in the checksum
	for _, invalid := range [][]byte{nil, []byte("jobs: []"), file[:len(file)/2], file[:len(file)-1], damaged} {
		if _, err := target.Admin.Restore(target.Ctx, bytes.NewReader(invalid)); err == nil || target.CountKeys("") != 0 {
			t.Fatalf("a file of %d bytes gave the error %v and %d keys", len(invalid), err, target.CountKeys(""))
		}
	}
	if _, err := source.Admin.Restore(source.Ctx, bytes.NewReader(file)); !errors.Is(err, admin.ErrNotEmpty) || source.CountKeys("") != int64(len(expected)) {
		t.Fatalf("a restore into the source returned %v", err)
	}

	if _, err := target.Admin.Restore(target.Ctx, &failingFile{Reader: bytes.NewReader(file), limit: len(file) * 3 / 4}); !errors.Is(err, io.ErrClosedPipe) || target.CountKeys("") < 2 {
		t.Fatalf("the interrupted restore returned %v, and left %d keys", err, target.CountKeys(""))
	}
	early := target.Must(shardjob.New(shardjob.Config{Etcd: target.Etcd, Namespace: target.Namespace, Logger: slog.New(slog.DiscardHandler)}))
	stop := target.RunInBackground(early.Run)
	target.WaitForError(early.Health, "has not finished")
	stop()

	target.Must(target.Admin.Restore(target.Ctx, bytes.NewReader(file)))
	for key, value := range expected {
		if kvs := target.GetKeys(key).Kvs; len(kvs) != 1 || string(kvs[0].Value) != value {
			t.Errorf("key %q has changed", key)
		}
	}
	if _, err := target.Admin.Restore(target.Ctx, bytes.NewReader(file)); !errors.Is(err, admin.ErrNotEmpty) || target.CountKeys("") != int64(len(expected))+2 { // with last-restore and the audit entry
		t.Errorf("a restore after a complete one returned %v", err)
	}
}
