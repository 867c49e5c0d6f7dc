package logstore_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/runlog/internal/logname"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/runlog/logstore"
	"github.com/shardjob/shardjob/runlog/logstore/s3store"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func putLog(t *testing.T, store *logstore.Store, runID string, startSeconds int64, isPartial bool, text string) logstore.Log {
	t.Helper()
	name := logname.Name{RunKey: logname.FormatRunKey(runID), Attempt: 1, Started: time.Unix(startSeconds, 0)}
	log := logstore.Log{RunKey: name.RunKey, Attempt: logclient.Attempt{ID: name.ID(), Size: int64(len(text)), Partial: isPartial}}
	if err := store.Put(t.Context(), log, strings.NewReader(text)); err != nil {
		t.Fatal(err)
	}
	return log
}

func checkBackend(t *testing.T, backend logstore.Backend) {
	ctx, store, other := t.Context(), must(logstore.New(backend, "billing")), must(logstore.New(backend, "billing-2"))
	const runID = "job:20270101T000000Z:1"
	putLog(t, other, runID, 1, false, "another namespace")
	putLog(t, store, runID+"0", 1, false, "another item")
	partial := putLog(t, store, runID, 1, true, "one")
	if got := must(store.Attempts(ctx, runID)); len(got) != 1 || !got[0].Partial || got[0].Size != 3 {
		t.Fatalf("attempts = %+v, want the partial copy", got)
	}
	complete := putLog(t, store, runID, 1, false, "one two")
	if got := must(store.Attempts(ctx, runID)); len(got) != 1 || got[0].Partial {
		t.Fatalf("attempts = %+v, want the complete copy", got)
	}
	for offset, want := range map[int64]string{0: "one two", 4: "two", -2: "wo", -99: "one two", 7: ""} {
		body := must(store.Open(ctx, runID, complete.ID, logclient.Options{Offset: offset}))
		if got := string(must(io.ReadAll(body))); body.Close() != nil || got != want {
			t.Errorf("offset %d: got %q, want %q", offset, got, want)
		}
	}
	if err := errors.Join(store.Delete(ctx, partial), store.Delete(ctx, complete), store.Delete(ctx, complete)); err != nil {
		t.Fatal(err)
	}
	if _, err := store.OpenLog(ctx, complete, 0); !errors.Is(err, logclient.ErrNotFound) {
		t.Errorf("opening a deleted log: %v", err)
	}
	if got := must(store.List(ctx)); len(got) != 1 || time.Since(got[0].Modified) > time.Hour {
		t.Errorf("logs = %+v, want that of the other item", got)
	}
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	if _, err := store.List(cancelled); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled listing returned %v", err)
	}
}

func TestDirectoryBackend(t *testing.T) {
	t.Parallel()
	directory := t.TempDir()
	checkBackend(t, logstore.Directory(directory))
	paths := must(filepath.Glob(filepath.Join(directory, "billing", "*")))
	if len(paths) != 1 || must(os.Stat(paths[0])).Mode().Perm() != 0o700 {
		t.Fatalf("run directories = %q, want one with mode 0700", paths)
	}
	abandoned, unrelated := filepath.Join(paths[0], "1-5.log.123.new"), filepath.Join(paths[0], "notes.new")
	for _, path := range []string{abandoned, unrelated} {
		must(0, errors.Join(os.WriteFile(path, nil, 0o600), os.Chtimes(path, time.Time{}, time.Unix(1, 0))))
	}
	must(must(logstore.New(logstore.Directory(directory), "billing")).List(t.Context()))
	if got := must(filepath.Glob(filepath.Join(paths[0], "*.new"))); !slices.Equal(got, []string{unrelated}) {
		t.Errorf("files = %q, want %q", got, unrelated)
	}
	if _, err := logstore.NewLocal(filepath.Join(directory, "missing")).List(t.Context()); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("listing a missing directory: %v", err)
	}
	for _, namespace := range []string{"", "..", "a/b"} {
		if _, err := logstore.New(logstore.Directory(directory), namespace); err == nil {
			t.Errorf("namespace %q was accepted", namespace)
		}
	}
}

func TestS3Backend(t *testing.T) {
	t.Parallel()
	server := testbed.StartMinio(t)
	config := s3store.Config{Endpoint: server.URL, Bucket: server.Bucket, Prefix: "team/a", AccessKey: server.AccessKey, SecretKey: server.SecretKey}
	checkBackend(t, must(s3store.New(config)))

	wrongSecret, wrongBucket, noSecret, endpointPath := config, config, config, config
	wrongSecret.SecretKey, wrongBucket.Bucket, noSecret.SecretKey, endpointPath.Endpoint = "incorrect-secret", "missing", "", server.URL+"/logs"
	for want, config := range map[string]s3store.Config{"signature": wrongSecret, "does not exist": wrongBucket, "secret key": noSecret, "a path": endpointPath} {
		backend, err := s3store.New(config)
		if err == nil {
			_, err = must(logstore.New(backend, "billing")).List(t.Context())
		}
		if text := fmt.Sprint(err); !strings.Contains(text, want) || strings.Contains(text, wrongSecret.SecretKey) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestFindFireSelectsByName(t *testing.T) {
	t.Parallel()
	store, fireTime, longRequest := must(logstore.New(logstore.Directory(t.TempDir()), "billing")), time.UnixMilli(1e12+250), strings.Repeat("r", 200)
	for i, run := range []struct {
		job, request string
		fireTime     time.Time
	}{{"job", "", fireTime}, {"job", longRequest, fireTime}, {"job", "a_1", fireTime.Add(time.Hour)}, {"job_2", "", fireTime}} {
		for _, item := range []int{0, 10} {
			putLog(t, store, record.RunID(run.job, record.At(run.fireTime), item, run.request), int64(i), false, "text")
		}
	}
	for query, wantStart := range map[logstore.FireQuery]int64{
		{Job: "job"}: 2, {Job: "job", Request: "a_1"}: 2, {Job: "job", FireTime: fireTime}: 1, {Job: "job", Request: longRequest}: 1, {Job: "job_2"}: 3,
	} {
		got := must(store.FindFire(t.Context(), query))
		if len(got) != 2 || got[0].Item+got[1].Item != 10 || got[0].Started.Unix() != wantStart || got[1].Started.Unix() != wantStart {
			t.Errorf("%+v: got %+v, want both items of fire %d", query, got, wantStart)
		}
	}
	if got := must(store.FindFire(t.Context(), logstore.FireQuery{Job: "job", Request: "a"})); len(got) != 0 {
		t.Errorf("got %+v for an unknown request", got)
	}
}
