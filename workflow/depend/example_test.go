package depend_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/standalone"
	"github.com/shardjob/shardjob/workflow/depend"
)

// Each fire of report waits until all items of import have succeeded for the same time.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	quiet := slog.New(slog.DiscardHandler)
	dir, err := os.MkdirTemp("", "etcd")
	must(err)
	defer os.RemoveAll(dir)
	etcd, err := standalone.Start(ctx, standalone.Config{Dir: dir, Logger: quiet})
	must(err)
	defer etcd.Close()
	sched, err := shardjob.New(shardjob.Config{Etcd: etcd.Client(), Namespace: "billing", Logger: quiet})
	must(err)

	must(sched.Register(shardjob.Job{
		Name: "import", Shards: 3,
		Handler: func(context.Context, *shardjob.Shard) error {
			fmt.Println("imported an item")
			return nil
		},
	}))
	report, err := depend.Apply(sched, shardjob.Job{
		Name: "report",
		Handler: func(context.Context, *shardjob.Shard) error {
			fmt.Println("wrote the report")
			stop()
			return nil
		},
	}, depend.Rule{Condition: depend.On("import"), Timeout: time.Minute})
	must(err)
	must(sched.Register(report))

	// Triggers replace a schedule that both jobs share.
	client, err := admin.New(admin.Config{Etcd: etcd.Client(), Namespace: "billing"})
	must(err)
	go func() {
		for sched.Ready() != nil {
			time.Sleep(10 * time.Millisecond)
		}
		fire := time.Now()
		for _, job := range []string{"report", "import"} {
			if _, err := client.Trigger(ctx, job, admin.TriggerOptions{FireTime: fire}); ctx.Err() == nil {
				must(err)
			}
		}
	}()
	must(sched.Run(ctx))
	// Output:
	// imported an item
	// imported an item
	// imported an item
	// wrote the report
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Each success of import starts export. A downstream backfill runs both for a past day, once and in order.
func ExampleStartOn() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	quiet := slog.New(slog.DiscardHandler)
	dir, err := os.MkdirTemp("", "etcd")
	must(err)
	defer os.RemoveAll(dir)
	etcd, err := standalone.Start(ctx, standalone.Config{Dir: dir, Logger: quiet})
	must(err)
	defer etcd.Close()
	sched, err := shardjob.New(shardjob.Config{Etcd: etcd.Client(), Namespace: "billing", Logger: quiet})
	must(err)

	calls := make(chan string, 10)
	recordCall := func(_ context.Context, s *shardjob.Shard) error {
		calls <- s.Job + " " + s.LocalFireTime().Format(time.DateTime)
		return nil
	}
	day := time.Date(2025, 3, 1, 0, 0, 0, 0, time.UTC)
	must(sched.Register(shardjob.Job{Name: "import", Cron: "0 6 * * *", TimeZone: "Europe/Berlin", End: day.AddDate(0, 1, 0), Handler: recordCall}))
	export, err := depend.StartOn(sched, shardjob.Job{Name: "export", Handler: recordCall}, "import")
	must(err)
	must(sched.Register(export))

	client, err := admin.New(admin.Config{Etcd: etcd.Client(), Namespace: "billing"})
	must(err)
	go func() {
		defer stop()
		for sched.Ready() != nil {
			time.Sleep(10 * time.Millisecond)
		}
		_, err := client.Trigger(ctx, "import", admin.TriggerOptions{FireTime: day.AddDate(0, 0, 7)})
		must(err)
		fmt.Println(<-calls)
		fmt.Println(<-calls)

		backfill, err := client.BackfillDownstream(ctx, "import", admin.BackfillOptions{From: day, Through: day.AddDate(0, 0, 1)})
		must(err)
		backfill, err = client.WaitDownstream(ctx, backfill.ID)
		must(err)
		for len(calls) > 0 {
			fmt.Println(<-calls)
		}
		fmt.Println(backfill.State)
	}()
	must(sched.Run(ctx))
	// Output:
	// import 2025-03-08 01:00:00
	// export 2025-03-08 01:00:00
	// import 2025-03-01 06:00:00
	// export 2025-03-01 06:00:00
	// succeeded
}
