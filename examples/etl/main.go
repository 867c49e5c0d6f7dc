// Command etl is the nightly pipeline of a retail warehouse in SQLite. Each job starts on the success of the one before:
//
//	sales   a workflow that loads each store's export (ForEach), and opens new accounts if there are any (If)
//	settle  computes every account's payout (dataflow.PerFire)
//	report  sums each store's week in parallel, and writes one file (package fanout), with a deadline
//
// With no flags it runs two replicas on an embedded etcd, and shows a failure, its rerun and a downstream backfill:
//
//	go run ./examples/etl
//
// With flags it is one replica, which loads DIR/exports/DAY/STORE.csv every night:
//
//	go run ./examples/etl -etcd localhost:2379 -dir DIR
//	shardjob backfill sales --from "3d ago" --downstream --endpoints localhost:2379 --namespace etl
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/workflow/depend"
)

const (
	namespace = "etl"
	timeZone  = "Europe/Berlin"
)

// businessDates are computed from the fire time, so a rerun or a backfill processes the correct day.
var businessDates = map[string]shardjob.Date{"day": {Offset: "yesterday"}, "week_start": {Offset: "7 days ago"}}

func main() {
	endpoints := flag.String("etcd", "", "etcd's endpoints, separated by commas; without them, run a demonstration")
	directory := flag.String("dir", "", "the warehouse's directory, which all replicas share")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	var err error
	switch {
	case flag.NFlag() == 0:
		err = runDemo(ctx, os.Stdout, slog.New(slog.DiscardHandler)) // it prints the failures itself
	case *endpoints == "" || *directory == "":
		err = errors.New("set both -etcd and -dir, or neither")
	default:
		var etcd *clientv3.Client
		if etcd, err = clientv3.New(clientv3.Config{Endpoints: strings.Split(*endpoints, ",")}); err == nil {
			defer etcd.Close()
			err = runReplica(ctx, shardjob.Config{Etcd: etcd, Namespace: namespace}, *directory)
		}
	}
	if err != nil {
		log.Fatal(err)
	}
}

// runReplica runs the pipeline's jobs, and logs missed deadlines, until ctx is cancelled.
func runReplica(ctx context.Context, config shardjob.Config, directory string) error {
	w, err := openWarehouse(ctx, directory)
	if err != nil {
		return err
	}
	defer w.db.Close()
	sched, schedErr := shardjob.New(config)
	client, clientErr := admin.New(admin.Config{Etcd: config.Etcd, Namespace: config.Namespace})
	if err := errors.Join(schedErr, clientErr); err != nil {
		return err
	}
	if err := errors.Join(
		w.registerSales(sched),
		registerAfter(sched, "sales", shardjob.Job{Name: "settle"}, w.newSettleHandler),
		// The deadline is also missed if an earlier job has failed or is still running.
		registerAfter(sched, "settle", shardjob.Job{Name: "report", Deadline: "06:00"}, w.newReportHandler),
	); err != nil {
		return err
	}

	// A real pipeline would use a receiver of package alert/mail or alert/webhook.
	route := alert.Route{Name: "deadlines", On: []alert.Kind{alert.Deadline}, To: alert.ReceiverFunc(logAlerts)}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return sched.Run(ctx) })
	group.Go(func() error {
		return alert.Run(ctx, client, alert.Config{Routes: []alert.Route{route}, Logger: config.Logger})
	})
	return group.Wait()
}

// registerAfter registers a job that starts on each success of upstream, with that fire's time.
func registerAfter(sched *shardjob.Scheduler, upstream string, job shardjob.Job, newHandler func() (shardjob.Handler, error)) (err error) {
	job.Shards, job.TimeZone, job.Dates, job.Retry = 2, timeZone, businessDates, shardjob.Retry{Max: 3}
	if job.Handler, err = newHandler(); err != nil {
		return fmt.Errorf("job %q: %w", job.Name, err)
	}
	if job, err = depend.StartOn(sched, job, upstream); err != nil {
		return err
	}
	return sched.Register(job)
}

func logAlerts(_ context.Context, alerts []alert.Alert) error {
	for _, a := range alerts {
		slog.Error("a deadline was missed", "job", a.Job, "fire", a.FireTime, "deadline", a.Deadline, "reason", a.Message)
	}
	return nil
}
