// Command capture writes the fixtures to the directory in its first argument. It is built in a
// checkout of the release; see ../README.md.
package main

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	_ "modernc.org/sqlite"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/testing/compat/workload"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/standalone"
)

func exitOnError(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	exitOnError(err)
	return value
}

func waitUntil(condition func() bool) {
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			exitOnError(errors.New("condition timed out"))
		}
	}
}

func main() {
	ctx, outputDirectory := context.Background(), os.Args[1]
	dataDirectory := must(os.MkdirTemp("", "capture"))
	defer os.RemoveAll(dataDirectory)
	server := must(standalone.Start(ctx, standalone.Config{Dir: dataDirectory}))
	defer server.Close()
	etcd := server.Client()
	client := must(admin.New(admin.Config{Etcd: etcd, Namespace: workload.Namespace}))
	waitForKey := func(keyPrefix, valuePattern string) {
		waitUntil(func() bool {
			for _, kv := range must(etcd.Get(ctx, "/shardjob/fixture/"+keyPrefix, clientv3.WithPrefix())).Kvs {
				if regexp.MustCompile(valuePattern).Match(kv.Value) {
					return true
				}
			}
			return false
		})
	}

	logs := must(runlog.Open(runlog.Config{Dir: filepath.Join(outputDirectory, "logs")}))
	schedulerEtcd := must(clientv3.New(clientv3.Config{Endpoints: []string{server.Endpoint()}}))
	sched := must(shardjob.New(shardjob.Config{
		Etcd: schedulerEtcd, Namespace: workload.Namespace, InstanceID: "released", Middleware: []shardjob.Middleware{logs.Middleware},
	}))
	exitOnError(workload.Register(sched, true))
	exitOnError(sched.Register(shardjob.Job{
		Name: "invalid-utf8", Description: workload.BinaryValue, Handler: func(context.Context, *shardjob.Shard) error { return nil },
	}))
	go sched.Run(ctx)
	waitUntil(func() bool { return sched.Ready() == nil })

	db := must(sql.Open("sqlite", filepath.Join(outputDirectory, "history.sqlite")))
	followerCtx, stopFollowers := context.WithCancel(ctx)
	var followers sync.WaitGroup
	followers.Go(func() { exitOnError(history.Run(followerCtx, client, history.Config{DB: db, Dialect: history.SQLite})) })
	followers.Go(func() {
		exitOnError(client.FollowFires(followerCtx, admin.FollowOptions{Name: "audit", FromStart: true}, func(context.Context, admin.Fire) error { return nil }))
	})
	runToCompletion := func(job, id string) {
		must(client.Trigger(ctx, job, admin.TriggerOptions{ID: id, Parameter: workload.EdgeCaseText}))
		must(client.Wait(ctx, job, id))
	}
	runToCompletion("report", "followed")
	time.Sleep(3 * time.Second) // followers store their positions once a second
	stopFollowers()
	followers.Wait()
	exitOnError(db.Close())

	runToCompletion("report", "not-followed")
	runToCompletion("etl", "failed-run")
	exitOnError(client.SetShards(ctx, "edited", 3))
	exitOnError(client.SetCron(ctx, "edited", "@monthly"))
	exitOnError(client.DisableItems(ctx, "edited", 1))
	exitOnError(client.Pause(ctx, "edited"))
	must(etcd.Put(ctx, "/shardjob/fixture/config/edited/typo", "1"))
	must(client.Trigger(ctx, "report", admin.TriggerOptions{ID: "timed", Parameter: workload.EdgeCaseText, At: time.Now().Add(time.Hour)}))
	must(client.Trigger(ctx, "import", admin.TriggerOptions{ID: "interrupted"}))
	firstDay := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	must(client.Backfill(ctx, "daily", admin.BackfillOptions{ID: "backfill", From: firstDay, Through: firstDay.AddDate(0, 0, 2)}))
	waitForKey("config/edited/active", "typo")
	waitForKey("parts/daily/", "cursor")
	waitForKey("execution/import/checkpoints/", "row 41")
	waitForKey("execution/import/checkpoints/", "base64")
	waitForKey("sheets/", `"recent":"\S+ \S+ [^" ]+"`)

	// Simulate a crash: the scheduler can write nothing more, and its lease expires.
	_ = schedulerEtcd.Close()
	for _, lease := range must(etcd.Leases(ctx)).Leases {
		must(etcd.Revoke(ctx, lease.ID))
	}

	var keyspace bytes.Buffer
	encoder := json.NewEncoder(&keyspace)
	encoder.SetEscapeHTML(false)
	for _, kv := range must(etcd.Get(ctx, "/shardjob/", clientv3.WithPrefix())).Kvs {
		exitOnError(encoder.Encode(workload.Key{Key: string(kv.Key), CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Value: string(kv.Value)}))
	}
	exitOnError(os.WriteFile(filepath.Join(outputDirectory, "keyspace.jsonl"), keyspace.Bytes(), 0o644))
	state := must(json.MarshalIndent(must(workload.ReadState(ctx, client)), "", "\t"))
	exitOnError(os.WriteFile(filepath.Join(outputDirectory, "state.json"), append(state, '\n'), 0o644))
}
