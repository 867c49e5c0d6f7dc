package shardjob_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/standalone"
)

// startScheduler runs jobs on an embedded etcd until stop is called.
func startScheduler(config shardjob.Config, jobs ...shardjob.Job) (operator *admin.Client, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	dir := must(os.MkdirTemp("", "shardjob-example"))
	etcd := must(standalone.Start(ctx, standalone.Config{Dir: dir}))
	config.Etcd, config.Namespace, config.Logger = etcd.Client(), "billing", slog.New(slog.DiscardHandler)
	sched := must(shardjob.New(config))
	for _, job := range jobs {
		panicOnError(sched.Register(job))
	}
	done := make(chan error)
	go func() { done <- sched.Run(ctx) }()
	for sched.Ready() != nil {
		time.Sleep(time.Millisecond)
	}
	return must(admin.New(admin.Config{Etcd: etcd.Client(), Namespace: "billing"})), func() {
		cancel()
		panicOnError(<-done)
		etcd.Close()
		panicOnError(os.RemoveAll(dir))
	}
}

// waitForOutcome returns a function that waits for the outcome of a new request.
func waitForOutcome(operator *admin.Client) func(admin.Request, error) admin.Outcome {
	return func(request admin.Request, err error) admin.Outcome {
		panicOnError(err)
		return must(operator.Wait(context.Background(), request.Job, request.ID))
	}
}

func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	panicOnError(err)
	return v
}

func ExampleParseCron() {
	lastFriday := must(shardjob.ParseCron("0 0 17 ? * FRIL", "Europe/Berlin"))
	fmt.Println(lastFriday.Next(time.Date(2027, time.March, 1, 0, 0, 0, 0, time.UTC)))
	// Output: 2027-03-26 16:00:00 +0000 UTC
}

func ExampleShard_Owns() {
	for item := range 3 {
		if s := (&shardjob.Shard{Item: item, Count: 3}); s.Owns("customer-17") {
			fmt.Println("one item owns it")
		}
	}
	// Output: one item owns it
}

// A trigger with an ID is idempotent: it requests one fire, however often it is sent.
func Example_trigger() {
	ctx := context.Background()
	operator, stop := startScheduler(shardjob.Config{}, shardjob.Job{Name: "refund", Shards: 4, Handler: func(_ context.Context, s *shardjob.Shard) error {
		fmt.Println("item", s.Item, "refunds", s.Parameter)
		return nil
	}})
	defer stop()

	for range 2 {
		options := admin.TriggerOptions{ID: "order-17", Parameter: "order 17", Items: []int{2}, At: time.Now().Add(50 * time.Millisecond)}
		fmt.Println(waitForOutcome(operator)(operator.Trigger(ctx, "refund", options)).State)
	}
	// Output:
	// item 2 refunds order 17
	// succeeded
	// succeeded
}

func ExampleRetry() {
	operator, stop := startScheduler(shardjob.Config{}, shardjob.Job{
		Name: "settle", Timeout: 10 * time.Millisecond,
		Retry: shardjob.Retry{Max: 5, Delay: time.Millisecond, Factor: 2, Jitter: 0.2},
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			switch fmt.Println("attempt", s.Attempt); s.Attempt {
			case 1:
				<-ctx.Done() // the bank does not respond
				return ctx.Err()
			case 2:
				return shardjob.RetryAfter(errors.New("too many requests"), 20*time.Millisecond)
			}
			return shardjob.NoRetry(errors.New("the account is closed"))
		},
	})
	defer stop()

	outcome := waitForOutcome(operator)(operator.Trigger(context.Background(), "settle", admin.TriggerOptions{}))
	fmt.Println(outcome.State)
	// Output:
	// attempt 1
	// attempt 2
	// attempt 3
	// failed
}

func Example_stop() {
	ctx, started := context.Background(), make(chan struct{})
	operator, stop := startScheduler(shardjob.Config{}, shardjob.Job{Name: "export", Handler: func(ctx context.Context, _ *shardjob.Shard) error {
		close(started)
		<-ctx.Done()
		fmt.Println(errors.Is(context.Cause(ctx), shardjob.ErrStopped))
		return ctx.Err()
	}})
	defer stop()

	request := must(operator.Trigger(ctx, "export", admin.TriggerOptions{}))
	<-started
	must(operator.Stop(ctx, "export", admin.StopOptions{Request: request.ID}))
	fmt.Println(waitForOutcome(operator)(request, nil).State)
	// Output:
	// true
	// stopped
}

func Example_shutdown() {
	ctx := context.Background()
	dir := must(os.MkdirTemp("", "shardjob-example"))
	defer os.RemoveAll(dir)
	etcd := must(standalone.Start(ctx, standalone.Config{Dir: dir}))
	defer etcd.Close()
	sched := must(shardjob.New(shardjob.Config{Etcd: etcd.Client(), Namespace: "billing", InstanceID: "pod-7", Logger: slog.New(slog.DiscardHandler)}))
	go func() {
		operator := must(admin.New(admin.Config{Etcd: etcd.Client(), Namespace: "billing"}))
		for errors.Is(operator.Shutdown(ctx, "pod-7"), admin.ErrNoInstance) { // until it has joined
			time.Sleep(time.Millisecond)
		}
	}()
	fmt.Println(sched.Run(ctx))
	// Output: an operator shut the instance down
}

// A rerun repeats only the items that failed.
func Example_rerun() {
	ctx, fixed := context.Background(), make(chan struct{})
	operator, stop := startScheduler(shardjob.Config{}, shardjob.Job{Name: "payout", Shards: 3, Handler: func(_ context.Context, s *shardjob.Shard) error {
		select {
		case <-fixed:
			fmt.Println("item", s.Item, "runs again")
		default:
			if s.Item == 1 {
				return errors.New("the bank is down")
			}
		}
		return nil
	}})
	defer stop()

	fmt.Println(waitForOutcome(operator)(operator.Trigger(ctx, "payout", admin.TriggerOptions{})).Message)
	close(fixed)
	fmt.Println(waitForOutcome(operator)(operator.Rerun(ctx, "payout", admin.RerunOptions{})).State)
	// Output:
	// item 1: the bank is down
	// item 1 runs again
	// succeeded
}

func Example_backfill() {
	operator, stop := startScheduler(shardjob.Config{}, shardjob.Job{Name: "report", Cron: "0 2 29 2 *", Handler: func(_ context.Context, s *shardjob.Shard) error {
		fmt.Println(s.FireTime.Format(time.DateOnly))
		return nil
	}})
	defer stop()

	waitForOutcome(operator)(operator.Backfill(context.Background(), "report", admin.BackfillOptions{
		From: time.Date(2016, time.January, 1, 0, 0, 0, 0, time.UTC), Through: time.Date(2025, time.January, 1, 0, 0, 0, 0, time.UTC),
	}))
	// Output:
	// 2016-02-29
	// 2020-02-29
	// 2024-02-29
}

// With one slot, a job with a higher priority starts before one that was queued earlier.
func ExamplePriority() {
	ctx, busy, free := context.Background(), make(chan struct{}), make(chan struct{})
	printJobName := func(_ context.Context, s *shardjob.Shard) error { fmt.Println(s.Job); return nil }
	operator, stop := startScheduler(shardjob.Config{MaxConcurrent: 1},
		shardjob.Job{Name: "busy", Handler: func(context.Context, *shardjob.Shard) error { close(busy); <-free; return nil }},
		shardjob.Job{Name: "newsletter", Priority: shardjob.PriorityLow, Handler: printJobName},
		shardjob.Job{Name: "cleanup", Priority: shardjob.PriorityLowest, Handler: printJobName},
		shardjob.Job{Name: "payout", Priority: shardjob.PriorityHigh, Handler: printJobName})
	defer stop()

	must(operator.Trigger(ctx, "busy", admin.TriggerOptions{}))
	<-busy
	var last admin.Request
	for _, job := range []string{"newsletter", "payout", "cleanup"} {
		last = must(operator.Trigger(ctx, job, admin.TriggerOptions{}))
		for len(must(operator.Runs(ctx, job, admin.Query{}))) == 0 { // until it is pending
			time.Sleep(time.Millisecond)
		}
	}
	close(free)
	waitForOutcome(operator)(last, nil)
	// Output:
	// payout
	// newsletter
	// cleanup
}

func ExampleMiddleware() {
	report := func(next shardjob.Handler) shardjob.Handler {
		return func(ctx context.Context, s *shardjob.Shard) error {
			fmt.Println("before", s.Job)
			err := next(ctx, s)
			fmt.Println("after", s.Job, err)
			return err
		}
	}
	operator, stop := startScheduler(shardjob.Config{Middleware: []shardjob.Middleware{report}},
		shardjob.Job{Name: "payroll", Handler: func(context.Context, *shardjob.Shard) error { return shardjob.Skip("a bank holiday") }})
	defer stop()

	fmt.Println(waitForOutcome(operator)(operator.Trigger(context.Background(), "payroll", admin.TriggerOptions{})).State)
	// Output:
	// before payroll
	// after payroll a bank holiday
	// skipped
}

// The second attempt resumes from the checkpoint of the first.
func ExampleShard_SaveCheckpoint() {
	operator, stop := startScheduler(shardjob.Config{}, shardjob.Job{
		Name: "import", Retry: shardjob.Retry{Max: 1, Delay: time.Millisecond},
		Handler: func(ctx context.Context, s *shardjob.Shard) error {
			for _, file := range []string{"a.csv", "b.csv", "c.csv"} {
				if file <= string(s.Checkpoint()) {
					continue
				}
				if file == "c.csv" && s.Attempt == 1 {
					return errors.New("the disk is full")
				}
				fmt.Println("attempt", s.Attempt, "imports", file)
				if err := s.SaveCheckpoint(ctx, []byte(file)); err != nil {
					return err
				}
			}
			return s.SaveCheckpoint(ctx, nil) // the next fire starts without a checkpoint
		},
	})
	defer stop()

	waitForOutcome(operator)(operator.Trigger(context.Background(), "import", admin.TriggerOptions{}))
	// Output:
	// attempt 1 imports a.csv
	// attempt 1 imports b.csv
	// attempt 2 imports c.csv
}
