package workflow_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/standalone"
	"github.com/shardjob/shardjob/workflow"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// runExample runs workflows on an embedded etcd, and passes an admin client to use.
func runExample(use func(context.Context, *admin.Client), workflows ...workflow.Workflow) {
	ctx, cancel := context.WithCancel(context.Background())
	dir, discardLogger := must(os.MkdirTemp("", "workflow")), slog.New(slog.DiscardHandler)
	defer os.RemoveAll(dir)
	etcd := must(standalone.Start(ctx, standalone.Config{Dir: dir, Logger: discardLogger, UnsafeNoFsync: true}))
	defer etcd.Close()

	sched := must(shardjob.New(shardjob.Config{Etcd: etcd.Client(), Namespace: "demo", Logger: discardLogger}))
	for _, w := range workflows {
		must(w, workflow.Register(sched, w))
	}
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	running.Go(func() { must(sched, sched.Run(ctx)) })
	for sched.Ready() != nil {
		time.Sleep(time.Millisecond)
	}
	use(ctx, must(admin.New(admin.Config{Etcd: etcd.Client(), Namespace: "demo"})))
}

// printRun waits for a request, and prints its run.
func printRun(ctx context.Context, client *admin.Client, request admin.Request) {
	must(client.Wait(ctx, request.Job, request.ID))
	run := must(client.WorkflowRun(ctx, request.Job, admin.WorkflowQuery{Request: request.ID}))
	fmt.Print(run.Job, " ", run.State, ":")
	for _, step := range run.Steps {
		fmt.Print(" ", step.Name, "=", step.State)
	}
	fmt.Println()
}

// Each item of a step can leave an output for the steps after it.
func Example() {
	count := func(_ context.Context, s *shardjob.Shard) error {
		return s.SetOutput(fmt.Append(nil, 10*(s.Item+1)))
	}
	report := func(ctx context.Context, s *shardjob.Shard) error {
		counts := workflow.InputOf(ctx).Parents["count"].Outputs
		fmt.Printf("rows in %s: %s and %s\n", s.Parameter, counts[0], counts[1])
		return nil
	}
	nightly := workflow.Workflow{
		Name: "nightly",
		Steps: []workflow.Step{
			{Name: "count", Shards: 2, Handler: count},
			{Name: "report", Handler: report, After: []string{"count"}},
		},
	}
	runExample(func(ctx context.Context, client *admin.Client) {
		printRun(ctx, client, must(client.Trigger(ctx, "nightly", admin.TriggerOptions{Parameter: "eu"})))
	}, nightly)
	// Output:
	// rows in eu: 10 and 20
	// nightly succeeded: count=succeeded report=succeeded
}

// An OnFailure step receives the failure, and Rerun resumes the run, keeping the steps that succeeded.
func Example_resume() {
	bankIsUp := false
	reserve := func(context.Context, *shardjob.Shard) error {
		fmt.Println("reserving")
		return nil
	}
	pay := func(context.Context, *shardjob.Shard) error {
		if !bankIsUp {
			return errors.New("the bank is down")
		}
		return nil
	}
	page := func(ctx context.Context, _ *shardjob.Shard) error {
		in := workflow.InputOf(ctx)
		fmt.Printf("paging: %s: %s\n", in.Failed, in.Error)
		return nil
	}
	payout := workflow.Workflow{
		Name: "payout",
		Steps: []workflow.Step{
			{Name: "reserve", Handler: reserve},
			{Name: "pay", Handler: pay, After: []string{"reserve"}},
			{Name: "page", Handler: page, When: workflow.OnFailure},
		},
	}
	runExample(func(ctx context.Context, client *admin.Client) {
		printRun(ctx, client, must(client.Trigger(ctx, "payout", admin.TriggerOptions{})))
		bankIsUp = true
		printRun(ctx, client, must(client.Rerun(ctx, "payout", admin.RerunOptions{})))
	}, payout)
	// Output:
	// reserving
	// paging: pay: item 0: the bank is down
	// payout failed: reserve=succeeded pay=failed page=succeeded
	// payout succeeded: reserve=succeeded pay=succeeded page=skipped
}

// A step can call another workflow, and gets that workflow's output.
func Example_subWorkflow() {
	fetch := func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte("1.08")) }
	convert := func(ctx context.Context, _ *shardjob.Shard) error {
		rate, err := workflow.InputOf(ctx).Output("rate")
		fmt.Printf("converting at %s\n", rate)
		return err
	}
	rates := workflow.Workflow{
		Name:   "rates",
		Steps:  []workflow.Step{{Name: "fetch", Handler: fetch}},
		Output: "fetch",
	}
	books := workflow.Workflow{
		Name: "books",
		Steps: []workflow.Step{
			{Name: "rate", Workflow: "rates"},
			{Name: "convert", Handler: convert, After: []string{"rate"}},
		},
	}
	runExample(func(ctx context.Context, client *admin.Client) {
		printRun(ctx, client, must(client.Trigger(ctx, "books", admin.TriggerOptions{})))
	}, rates, books)
	// Output:
	// converting at 1.08
	// books succeeded: rate=succeeded convert=succeeded
}

func ExampleWorkflow_Validate() {
	fmt.Println(workflow.Workflow{
		Name: "loop",
		Steps: []workflow.Step{
			{Name: "hen", Remote: true, After: []string{"egg"}},
			{Name: "egg", Remote: true, After: []string{"hen"}},
		},
	}.Validate())
	// Output:
	// workflow "loop": Steps: they form a cycle: hen -> egg -> hen
}

// A step's output selects one of two branches, and the join runs after either.
func ExampleCondition() {
	decide := func(_ context.Context, s *shardjob.Shard) error { return s.SetOutput([]byte(s.Parameter)) }
	succeed := func(context.Context, *shardjob.Shard) error { return nil }
	load := workflow.Workflow{
		Name: "load",
		Steps: []workflow.Step{
			{Name: "decide", Handler: decide},
			{Name: "reload", Handler: succeed, After: []string{"decide"}, If: workflow.Condition{Step: "decide", Output: "full"}},
			{Name: "merge", Handler: succeed, After: []string{"decide"}, If: workflow.Condition{Step: "decide", Output: "delta"}},
			{Name: "publish", Handler: succeed, After: []string{"reload", "merge"}},
		},
	}
	runExample(func(ctx context.Context, client *admin.Client) {
		printRun(ctx, client, must(client.Trigger(ctx, "load", admin.TriggerOptions{Parameter: "delta"})))
	}, load)
	// Output:
	// load succeeded: decide=succeeded reload=skipped merge=succeeded publish=succeeded
}

// Two workers process the elements of an earlier step's output.
func ExampleTask() {
	list := func(_ context.Context, s *shardjob.Shard) error {
		return s.SetOutput([]byte(`["acme", "globex", "initech"]`))
	}
	export := func(ctx context.Context, s *shardjob.Shard) error {
		return s.SetOutput([]byte(workflow.InputOf(ctx).Task.Text() + ".csv"))
	}
	report := func(ctx context.Context, _ *shardjob.Shard) error {
		fmt.Printf("%s\n", workflow.InputOf(ctx).Parents["export"].Outputs[0])
		return nil
	}
	tenants := workflow.Workflow{
		Name: "tenants",
		Steps: []workflow.Step{
			{Name: "list", Handler: list},
			{Name: "export", Handler: export, After: []string{"list"}, ForEach: "list", Shards: 2},
			{Name: "report", Handler: report, After: []string{"export"}},
		},
	}
	runExample(func(ctx context.Context, client *admin.Client) {
		printRun(ctx, client, must(client.Trigger(ctx, "tenants", admin.TriggerOptions{})))
	}, tenants)
	// Output:
	// ["acme.csv","globex.csv","initech.csv"]
	// tenants succeeded: list=succeeded export=succeeded report=succeeded
}
