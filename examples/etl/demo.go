package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/standalone"
)

// jobCount is the number of the pipeline's jobs, including the workflow's five steps.
const jobCount = 8

// demo acts as the stores, which write exports, and as the operator.
type demo struct {
	client    *admin.Client
	warehouse *warehouse
	out       io.Writer
}

// runDemo runs an embedded etcd and two replicas in a temporary directory, for the duration of the demonstration.
func runDemo(ctx context.Context, out io.Writer, logger *slog.Logger) error {
	directory, err := os.MkdirTemp("", "etl")
	if err != nil {
		return err
	}
	defer os.RemoveAll(directory)
	etcd, err := standalone.Start(ctx, standalone.Config{Dir: filepath.Join(directory, "etcd"), Logger: logger})
	if err != nil {
		return err
	}
	defer etcd.Close()
	config := shardjob.Config{Etcd: etcd.Client(), Namespace: namespace, Logger: logger}
	client, err := admin.New(admin.Config{Etcd: config.Etcd, Namespace: config.Namespace})
	if err != nil {
		return err
	}
	zone, err := time.LoadLocation(timeZone)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	group, ctx := errgroup.WithContext(ctx)
	for range 2 {
		group.Go(func() error { return runReplica(ctx, config, directory) })
	}
	// Clocks in Berlin change on 30 March 2025, so the third fire is 23 hours after the second.
	d, firstFire := &demo{client, &warehouse{directory: directory}, out}, time.Date(2025, time.March, 29, 1, 0, 0, 0, zone)
	err = d.showRerun(ctx, firstFire)
	if err == nil {
		err = d.showBackfill(ctx, firstFire.AddDate(0, 0, 1), firstFire.AddDate(0, 0, 2))
	}
	stop()
	return errors.Join(group.Wait(), err)
}

// showRerun runs a night with one malformed export, and resumes it after the store has sent a new one.
func (d *demo) showRerun(ctx context.Context, fireTime time.Time) error {
	const day = "2025-03-28"
	err := d.writeExports(day, map[string]string{"berlin": "1,1250\n2,800\n", "hamburg": "3,4300\n", "munich": "1,990\n4"})
	if err == nil {
		err = waitUntil(ctx, func() (bool, error) {
			jobs, err := d.client.Jobs(ctx)
			return len(jobs) == jobCount, err
		})
	}
	if err != nil {
		return err
	}
	fmt.Fprintln(d.out, "1. The export of munich is truncated.")
	request, err := d.client.Trigger(ctx, "sales", admin.TriggerOptions{FireTime: fireTime})
	if err == nil {
		err = d.waitAndPrintSteps(ctx, request)
	}
	if err == nil { // without the other exports, a rerun that loaded them again would fail
		err = os.RemoveAll(filepath.Dir(d.warehouse.getExportPath(day, "munich")))
	}
	if err == nil {
		err = d.writeExports(day, map[string]string{"munich": "1,990\n4,2100\n"})
	}
	if err != nil {
		return err
	}

	fmt.Fprintln(d.out, "\n2. With a new export, a rerun loads only munich. Its success starts settle, and then report.")
	if request, err = d.client.Rerun(ctx, "sales", admin.RerunOptions{Request: request.ID}); err == nil {
		err = d.waitAndPrintSteps(ctx, request)
	}
	if err == nil {
		err = waitUntil(ctx, func() (bool, error) {
			fires, err := d.client.Fires(ctx, "report", admin.Query{States: []admin.State{admin.Succeeded}})
			return len(fires) > 0, err
		})
	}
	if err != nil {
		return err
	}
	return d.printReport(day)
}

// showBackfill runs two missed nights through all three jobs, as one operation.
func (d *demo) showBackfill(ctx context.Context, from, through time.Time) error {
	if err := errors.Join(
		d.writeExports("2025-03-29", map[string]string{"berlin": "2,3100\n", "hamburg": "3,450\n4,15000\n"}),
		d.writeExports("2025-03-30", map[string]string{"berlin": "1,700\n", "munich": "2,5000\n"}),
	); err != nil {
		return err
	}
	fmt.Fprintln(d.out, "\n3. A downstream backfill runs two missed nights, across a clock change.")
	options := admin.BackfillOptions{From: from, Through: through}
	plan, err := d.client.PlanDownstream(ctx, "sales", options)
	if err != nil {
		return err
	}
	for _, job := range plan.Jobs {
		fmt.Fprintf(d.out, "%-14s %d fires, after %v\n", job.Job, len(job.Fires), job.After)
	}
	backfill, err := d.client.BackfillDownstream(ctx, "sales", options)
	if err == nil {
		backfill, err = d.client.WaitDownstream(ctx, backfill.ID)
	}
	if err != nil {
		return err
	}
	if backfill.State != admin.Succeeded {
		return fmt.Errorf("the backfill ended as %s: %s", backfill.State, backfill.Message)
	}
	fmt.Fprintln(d.out, "\nThe last night has no new account, so its branch is not taken.")
	return errors.Join(d.printSteps(ctx, admin.WorkflowQuery{FireTime: through}), d.printReport("2025-03-29"), d.printReport("2025-03-30"))
}

func (d *demo) writeExports(day string, contentByStore map[string]string) error {
	for store, content := range contentByStore {
		path := d.warehouse.getExportPath(day, store)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)); err != nil {
			return err
		}
	}
	return nil
}

func (d *demo) waitAndPrintSteps(ctx context.Context, request admin.Request) error {
	if _, err := d.client.Wait(ctx, request.Job, request.ID); err != nil {
		return err
	}
	return d.printSteps(ctx, admin.WorkflowQuery{Request: request.ID})
}

// printSteps prints how each step of a run of the workflow ended.
func (d *demo) printSteps(ctx context.Context, query admin.WorkflowQuery) error {
	run, err := d.client.WorkflowRun(ctx, "sales", query)
	for _, step := range run.Steps {
		if fmt.Fprintf(d.out, "%-14s %s", step.Name, step.State); step.State == admin.Failed {
			fmt.Fprint(d.out, ": ", step.Message)
		}
		fmt.Fprintln(d.out)
	}
	return err
}

func (d *demo) printReport(day string) error {
	report, err := os.ReadFile(d.warehouse.getReportPath(day))
	fmt.Fprintf(d.out, "\nReport for %s:\n%s", day, report)
	return err
}

// waitUntil polls condition until it is true or fails.
func waitUntil(ctx context.Context, condition func() (bool, error)) error {
	for {
		if isMet, err := condition(); isMet || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(50 * time.Millisecond):
		}
	}
}
