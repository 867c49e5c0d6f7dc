package admin_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
	"github.com/shardjob/shardjob/timer"
	"github.com/shardjob/shardjob/workflow"
)

// readOnlyMethods are the methods of admin.Client that change nothing for an operator. A follower stores only its own
// position.
var readOnlyMethods = strings.Fields(`Audit Backup Callers CountTimers Departures Disabled Dump Edits FanOuts FireFanOut Fires FollowFires FollowRuns Instances
	Items Job JobNames Jobs ListDownstream Namespace Namespaces NewRouter PlanDownstream Pools Progress ReadDownstream Runs Silences Status StepFanOuts
	Timer Timers Wait WaitDownstream Workflow WorkflowRun`)

// auditedElsewhere has the test of each writing method that needs more than one namespace of memetcd.
var auditedElsewhere = map[string]string{
	"Restore":          "TestARestoreKeepsTheLogAndRecordsPendingEditsOnce",
	"RemoveEtcdMember": "TestOneMachineGrowsToThree",
}

func discardResult[T any](_ T, err error) error { return err }

// newInterceptedClient returns a client of the actor ana, and passes each of its transactions to observe once etcd has
// responded. An error of observe replaces the response.
func newInterceptedClient(c *cluster.Cluster, observe func(txn *pb.TxnRequest) error) *admin.Client {
	server, _ := memetcd.LookupServer(c.Etcd)
	etcd := server.NewClient(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := invoke(ctx, method, request, reply, conn, options...)
			if txn, isTxn := request.(*pb.TxnRequest); isTxn && err == nil {
				return observe(txn)
			}
			return err
		}))
	return c.Must(admin.New(admin.Config{Etcd: etcd, Namespace: c.Namespace, Actor: "ana"}))
}

// countWrites returns the numbers of audit entries and of other keys that txn writes if its guards hold.
func countWrites(txn *pb.TxnRequest) (entryCount, otherCount int) {
	for _, op := range txn.GetSuccess() {
		nestedEntries, nestedOthers := countWrites(op.GetRequestTxn())
		entryCount, otherCount = entryCount+nestedEntries, otherCount+nestedOthers
		switch key := string(op.GetRequestPut().GetKey()) + string(op.GetRequestDeleteRange().GetKey()); {
		case op.GetRequestPut() != nil && strings.Contains(key, "/audit/log/"):
			entryCount++
		case key != "" && !strings.Contains(key, "/audit/"):
			otherCount++
		}
	}
	return entryCount, otherCount
}

func formatEntries(entries []admin.AuditEntry) (lines []string) {
	for _, e := range entries {
		lines = append(lines, strings.Join(strings.Fields(fmt.Sprint(e.Action, " ", e.Job, " ", e.Target, " ", e.Detail)), " "))
	}
	return lines
}

// A new method of admin.Client fails this test until it has a command below, or is in readOnlyMethods.
func TestEveryWritingMethodStoresOneEntryWithItsChange(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		blockWithParameter := func(ctx context.Context, s *shardjob.Shard) error {
			if s.Parameter != "" {
				<-ctx.Done()
			}
			return errInjected
		}
		in := c.Prepare(shardjob.Config{InstanceID: "a", Pools: map[string]int{"warehouse": 1}}, shardjob.Job{Name: "j", Shards: 2, Cron: "@yearly", Handler: blockWithParameter})
		c.RequireNoError(workflow.Register(in.Scheduler, workflow.Workflow{Name: "flow", Steps: []workflow.Step{{Name: "step", Handler: blockWithParameter}}}))
		in.Start(c.Ctx)
		c.StartInstance("b")
		c.PutKey("followers/retired", `{"v":1}`)
		client := newInterceptedClient(c, func(txn *pb.TxnRequest) error {
			if entryCount, otherCount := countWrites(txn); entryCount > 0 && otherCount == 0 {
				t.Errorf("a transaction has an entry without its change: %v", txn)
			}
			return nil
		})
		ctx, start := admin.WithReason(c.Ctx, "ticket 7"), fakeClockStart
		lastFire := admin.BackfillOptions{From: start, Through: start, Parameter: "secret"}
		backfill := func(id string) admin.BackfillOptions { lastFire.ID = id; return lastFire }
		const fire = "2000-01-01T00:00:00Z"
		commands := []struct {
			method, want string
			run          func() error
		}{
			{"Pause", "pause j paused", func() error { return client.Pause(ctx, "j") }},
			{"Resume", "resume j paused", func() error { return client.Resume(ctx, "j") }},
			{"PauseJobs", "pause j", func() error { return discardResult(client.PauseJobs(ctx, []string{"j*"}, admin.PauseOptions{})) }},
			{"ResumeJobs", "resume j", func() error { return discardResult(client.ResumeJobs(ctx, []string{"*"})) }},
			{"Silence", "silence j* until", func() error { return discardResult(client.Silence(ctx, "j*", time.Hour)) }},
			{"Unsilence", "unsilence j*", func() error { return client.Unsilence(ctx, "j*") }},
			{"Set", "set j shards 4", func() error { return client.Set(ctx, "j", "shards", "4") }},
			{"SetShards", "set j shards 3", func() error { return client.SetShards(ctx, "j", 3) }},
			{"SetCron", "set j cron @monthly", func() error { return client.SetCron(ctx, "j", "@monthly") }},
			{"Unset", "unset j cron", func() error { return client.Unset(ctx, "j", "cron") }},
			{"DisableItems", "pause j disabled items 1", func() error { return client.DisableItems(ctx, "j", 1) }},
			{"EnableItems", "resume j disabled items 1", func() error { return client.EnableItems(ctx, "j", 1) }},
			{"Trigger", "trigger j t1 fire " + fire + ", items 1", func() error {
				return discardResult(client.Trigger(ctx, "j", admin.TriggerOptions{ID: "t1", FireTime: start, Items: []int{1}}))
			}},
			{"Rerun", "rerun j r1 fire " + fire + ", of request t1, items 1", func() error {
				return discardResult(client.Rerun(ctx, "j", admin.RerunOptions{ID: "r1", Request: "t1"}))
			}},
			{"Backfill", "backfill j b1 fires " + fire + " to " + fire + ", with a parameter", func() error { return discardResult(client.Backfill(ctx, "j", backfill("b1"))) }},
			{"Stop", "stop j b1", func() error { return discardResult(client.Stop(ctx, "j", admin.StopOptions{Request: "b1"})) }},
			{"BackfillDownstream", "backfill j d1 downstream, fires " + fire + " to " + fire, func() error {
				return discardResult(client.BackfillDownstream(ctx, "j", backfill("d1")))
			}},
			{"StopDownstream", "stop j d1 downstream", func() error { return discardResult(client.StopDownstream(ctx, "d1")) }},
			{"ResumeDownstream", "backfill j d1 downstream, resumed", func() error { return discardResult(client.ResumeDownstream(ctx, "d1")) }},
			{"StartWorkflow", "trigger flow w1 fire " + fire + ", with a parameter", func() error {
				return discardResult(client.StartWorkflow(ctx, "flow", admin.StartOptions{ID: "w1", FireTime: start, Parameter: "secret"}))
			}},
			{"Stop", "stop flow", func() error { return discardResult(client.Stop(ctx, "flow", admin.StopOptions{})) }},
			{"SetPoolSize", "pool warehouse size 2", func() error { return client.SetPoolSize(ctx, "warehouse", 2) }},
			{"ResetPoolSize", "pool warehouse reset", func() error { return client.ResetPoolSize(ctx, "warehouse") }},
			{"Disable", "disable b", func() error { return client.Disable(ctx, "b") }},
			{"Enable", "enable b", func() error { return client.Enable(ctx, "b") }},
			{"Shutdown", "shutdown b", func() error { return client.Shutdown(ctx, "b") }},
			{"Unfollow", "unfollow retired", func() error { return client.Unfollow(ctx, "", "retired") }},
			{"Delete", "delete j", func() error { return client.Delete(ctx, "j") }},
			{"PauseAll", "pause flow paused --all", func() error { return discardResult(client.PauseAll(ctx, admin.PauseOptions{})) }},
			{"ResumeAll", "resume flow paused --all", func() error { return discardResult(client.ResumeAll(ctx)) }},
		}
		isTested := map[string]bool{}
		for i, command := range commands {
			isTested[command.method] = true
			c.RequireNoError(command.run())
			synctest.Sleep(3 * time.Second)
			entries := c.Must(client.Audit(ctx, admin.AuditQuery{}))
			if got := formatEntries(entries[:max(0, len(entries)-i)]); len(got) != 1 || !strings.HasPrefix(got[0], command.want) {
				t.Fatalf("%s recorded %q, want one entry that starts with %q", command.method, got, command.want)
			}
			if e := entries[0]; e.Source != "command" || e.Actor != "ana" || e.Reason != "ticket 7" || e.Time.Before(start) || e.Time.After(time.Now()) {
				t.Errorf("%s recorded %+v, want the actor, the reason and the time", command.method, e)
			}
		}
		for method := range reflect.TypeFor[*admin.Client]().Methods() {
			if name := method.Name; !isTested[name] && !slices.Contains(readOnlyMethods, name) && auditedElsewhere[name] == "" {
				t.Errorf("Client.%s has no command in this test; if it writes, use Registry.Commit and add one, and otherwise add it to readOnlyMethods", name)
			}
		}
		for _, kv := range c.GetKeys("audit/", clientv3.WithPrefix()).Kvs {
			if bytes.Contains(kv.Value, []byte("secret")) {
				t.Errorf("%s has a parameter: %s", kv.Key, kv.Value)
			}
		}
		if entries := c.Must(client.Audit(ctx, admin.AuditQuery{Job: "j", Target: "t1"})); len(entries) != 1 || entries[0].Action != "trigger" {
			t.Errorf("the deleted job's entries of request t1 are %+v, want its trigger", entries)
		}
	})
}

func TestAFailedOrRepeatedCommandRecordsNothing(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.Start(shardjob.Config{Pools: map[string]int{"warehouse": 1}}, shardjob.Job{Name: "j", Shards: 2, Handler: cluster.Succeed})
		var losesResponse atomic.Bool
		client := newInterceptedClient(c, func(txn *pb.TxnRequest) error {
			if entryCount, _ := countWrites(txn); entryCount > 0 && losesResponse.Load() {
				return errInjected
			}
			return nil
		})
		ctx := c.Ctx
		commands := []func() error{
			func() error { return client.Pause(ctx, "j") },
			func() error { return client.Resume(ctx, "j") },
			func() error { return client.SetCron(ctx, "j", "@daily") },
			func() error { return client.DisableItems(ctx, "j", 0) },
			func() error { return discardResult(client.Trigger(ctx, "j", admin.TriggerOptions{ID: "once"})) },
			func() error { return client.SetPoolSize(ctx, "warehouse", 2) },
			func() error { return client.ResetPoolSize(ctx, "warehouse") },
			func() error { return client.Disable(ctx, "host") },
			func() error { return client.Enable(ctx, "host") },
		}
		for i, run := range commands {
			losesResponse.Store(true)
			if err := run(); !errors.Is(err, errInjected) {
				t.Fatalf("command %d returned %v, want the lost response", i, err)
			}
			losesResponse.Store(false)
			c.RequireNoError(run())
		}
		for i, err := range []error{
			client.Pause(ctx, "missing"),
			client.SetCron(ctx, "j", "never"),
			discardResult(client.Trigger(ctx, "j", admin.TriggerOptions{Items: []int{2}})),
			client.Shutdown(ctx, "missing"),
			client.SetShards(admin.WithReason(ctx, strings.Repeat("x", 1001)), "j", 3),
		} {
			if err == nil {
				t.Errorf("the invalid command %d succeeded", i)
			}
		}
		synctest.Sleep(time.Second)
		if got := formatEntries(c.Must(client.Audit(ctx, admin.AuditQuery{}))); len(got) != len(commands) || c.CountKeys("config/j/shards") != 0 {
			t.Errorf("the log is %q, want one entry for each of %d commands, and no edit of shards", got, len(commands))
		}
	})
}

func TestAnApplicationsTimersAreNotAudited(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		timers := c.Must(timer.NewClient[int](c.Etcd, c.Namespace, "orders"))
		c.RequireNoError(timers.Set(c.Ctx, timer.Timer[int]{ID: "a", At: time.Now().Add(time.Hour)}))
		c.Must(timers.Cancel(c.Ctx, "a"))
		if count := c.CountKeys("audit/"); count != 0 {
			t.Errorf("the audit log has %d keys, want none", count)
		}
	})
}

func TestFrequentTriggersAreTrimmedAndEvictNothingElse(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		in := c.StartInstance("a", shardjob.Job{Name: "busy", Handler: cluster.Succeed}, shardjob.Job{Name: "rare", Handler: cluster.Succeed})
		c.RequireNoError(in.Stop()) // the writer trims, so the bound needs no leader
		c.RequireNoError(c.Admin.Pause(c.Ctx, "busy"))
		c.SendTrigger("rare", admin.TriggerOptions{})
		for i := range 1200 {
			c.SendTrigger("busy", admin.TriggerOptions{ID: fmt.Sprint(i)})
			c.Must(c.Etcd.Delete(c.Ctx, c.Key(fmt.Sprint("requests/busy/", i))))
		}
		entries := c.Must(c.Admin.Audit(c.Ctx, admin.AuditQuery{Limit: 2000}))
		if count := len(entries); count < 1002 || count > 1102 || entries[0].Target != "1199" || entries[count-2].Job != "rare" || entries[count-1].Action != "pause" {
			t.Errorf("the log has %d entries from %+v to %+v, want 1,000 to 1,100 of the newest triggers, the other job's and the pause", count, entries[0], entries[count-2:])
		}
	})
}

func TestAuditSelectsAndPagesEntries(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, c *cluster.Cluster) {
		c.StartInstance("a", shardjob.Job{Name: "j", Handler: cluster.Succeed}, shardjob.Job{Name: "j2", Handler: cluster.Succeed})
		c.RequireNoError(c.Admin.Pause(c.Ctx, "j"))
		synctest.Sleep(time.Second)
		since := time.Now()
		c.RequireNoError(c.Admin.Pause(c.Ctx, "j2"))
		c.RequireNoError(c.Admin.SetShards(c.Ctx, "j", 2))
		c.RequireNoError(c.Admin.Disable(c.Ctx, "host"))
		newest := c.Must(c.Admin.Audit(c.Ctx, admin.AuditQuery{Limit: 1}))[0]
		for query, want := range map[admin.AuditQuery][]string{
			{Job: "j"}:                    {"set j shards 2", "pause j paused"},
			{Job: "j", Since: since}:      {"set j shards 2"},
			{Before: newest.ID, Limit: 2}: {"set j shards 2", "pause j2 paused"},
		} {
			if got := formatEntries(c.Must(c.Admin.Audit(c.Ctx, query))); !slices.Equal(got, want) {
				t.Errorf("%+v selects %q, want %q", query, got, want)
			}
		}
		if !strings.Contains(newest.Actor, "@") {
			t.Errorf("the default actor is %q, want user@host", newest.Actor)
		}
		c.PutKey("audit/log/edits/j/0", "damaged")
		if entries, err := c.Admin.Audit(c.Ctx, admin.AuditQuery{Job: "j"}); len(entries) != 2 || !errors.Is(err, admin.ErrUnreadable) {
			t.Errorf("with a damaged entry, got %d entries and %v, want 2 and ErrUnreadable", len(entries), err)
		}
	})
}
