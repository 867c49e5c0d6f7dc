// Quickstart shows the 12 items of a job moving as instances join and leave. It needs nothing but
// Go: etcd is embedded, and the instances share this process.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/standalone"
)

const itemCount = 12

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Stdout)
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer) error {
	dir, err := os.MkdirTemp("", "shardjob-quickstart")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	etcd, err := standalone.Start(ctx, standalone.Config{Dir: dir})
	if err != nil {
		return err
	}
	defer etcd.Close()

	d := demo{etcd: etcd, out: out, completed: make(chan *shardjob.Shard, 1000), stops: map[string]func(){}, fires: map[time.Time][]string{}}
	defer func() {
		for _, stop := range d.stops {
			stop()
		}
	}()
	fmt.Fprintf(out, "A job with %d items fires every second. Each letter is the instance that ran an item.\n\n", itemCount)
	fmt.Fprintln(out, "fire      0  1  2  3  4  5  6  7  8  9  10 11")
	for _, step := range []string{"A joins", "B joins", "C joins", "D joins", "A leaves", "C leaves"} {
		fmt.Fprintf(out, "-- %s\n", step)
		if name, joins := strings.CutSuffix(step, " joins"); !joins {
			d.stops[step[:1]]()
		} else if err := d.startInstance(ctx, name); err != nil {
			return err
		}
		if err := d.printFires(ctx, 2); err != nil {
			return err
		}
	}
	return nil
}

type demo struct {
	etcd      *standalone.Server
	out       io.Writer
	completed chan *shardjob.Shard
	stops     map[string]func()
	fires     map[time.Time][]string // the instance that ran each item
}

// startInstance does what each process of a real service does.
func (d *demo) startInstance(ctx context.Context, name string) error {
	sched, err := shardjob.New(shardjob.Config{
		Etcd: d.etcd.Client(), Namespace: "quickstart", InstanceID: name,
		Logger: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
	})
	if err != nil {
		return err
	}
	err = sched.Register(shardjob.Job{
		Name: "invoices", Cron: "* * * * * *", Shards: itemCount, Misfire: shardjob.MisfireRunAll,
		Handler: func(_ context.Context, s *shardjob.Shard) error {
			d.completed <- s
			return nil
		},
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := sched.Run(ctx); err != nil {
			log.Print(err)
		}
	}()
	d.stops[name] = func() { cancel(); <-done }
	return nil
}

// printFires prints the next n fires, each once all its items have run.
func (d *demo) printFires(ctx context.Context, n int) error {
	for n > 0 {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case s := <-d.completed:
			if d.fires[s.FireTime] == nil {
				d.fires[s.FireTime] = make([]string, itemCount)
			}
			row := d.fires[s.FireTime]
			if row[s.Item] = s.Instance; len(strings.Join(row, "")) == itemCount {
				fmt.Fprintf(d.out, "%s  %s\n", s.FireTime.Local().Format(time.TimeOnly), strings.Join(row, "  "))
				n--
			}
		}
	}
	return nil
}
