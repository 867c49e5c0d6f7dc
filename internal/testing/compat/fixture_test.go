package compat_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"io"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	_ "modernc.org/sqlite"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/compat/workload"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/internal/workflowstore"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/shardjobtest"
)

const (
	fixtureDirectory = "testdata/" + testbed.ReleaseCommit
	fixturePrefix    = "/shardjob/" + workload.Namespace + "/"
)

// must unwraps the results of a call that has to succeed: must(call())(t).
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		requireNoError(t, err)
		return value
	}
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func decodeJSONLines[T any](t *testing.T, text string) (values []T) {
	t.Helper()
	for line := range strings.Lines(text) {
		if strings.HasSuffix(line, "\n") { // a process may still be writing the last line
			var value T
			requireNoError(t, json.Unmarshal([]byte(line), &value))
			values = append(values, value)
		}
	}
	return values
}

func readFixtureFile(t *testing.T, name string) string {
	return string(must(os.ReadFile(filepath.Join(fixtureDirectory, name)))(t))
}

func readFixtureKeys(t *testing.T) []workload.Key {
	return decodeJSONLines[workload.Key](t, readFixtureFile(t, "keyspace.jsonl"))
}

func readFixtureState(t *testing.T) (state workload.State) {
	requireNoError(t, json.Unmarshal([]byte(readFixtureFile(t, "state.json")), &state))
	return state
}

// copyFixture returns a writable copy of the fixture directory.
func copyFixture(t *testing.T) string {
	directory := t.TempDir()
	requireNoError(t, os.CopyFS(directory, os.DirFS(fixtureDirectory)))
	return directory
}

// restoreKeyspace starts an etcd and writes each key at its original create and mod revisions.
func restoreKeyspace(t *testing.T, keys []workload.Key) *cluster.Cluster {
	etcd := shardjobtest.NewCluster(t).Etcd
	puts := map[int64][]clientv3.Op{}
	for _, key := range keys {
		for _, revision := range slices.Compact([]int64{key.CreateRevision, key.ModRevision}) {
			puts[revision] = append(puts[revision], clientv3.OpPut(key.Key, key.Value))
		}
	}
	for revision := int64(2); len(puts) > 0; revision++ {
		response := must(etcd.Txn(t.Context()).Then(append(puts[revision], clientv3.OpPut("padding", ""))...).Commit())(t)
		if response.Header.Revision != revision {
			t.Fatalf("restored revision = %d, want %d", response.Header.Revision, revision)
		}
		delete(puts, revision)
	}
	return cluster.NewOn(t, etcd, workload.Namespace)
}

// startWorkload starts this build with the fixture's jobs. Its clock starts at the due time of the
// timed trigger, an hour after the capture, so that retention does not depend on today's date.
func startWorkload(t *testing.T, c *cluster.Cluster) *shardjobtest.Instance {
	dueTime := readFixtureState(t).Jobs["report"].Job.Requests[0].NotBefore
	c.ClockOffset.Store(int64(time.Until(dueTime)))
	in := c.Prepare(shardjob.Config{InstanceID: "current"})
	requireNoError(t, workload.Register(in.Scheduler, false))
	in.Start(c.NewClockContext(0))
	return in
}

func reencode[R record.Record](value string) (string, error) {
	decoded, err := record.Decode[R]([]byte(value))
	if err != nil {
		return "", err
	}
	return record.Encode(decoded), nil
}

// Digests are computed from stored bytes, so both builds must encode a record identically.
func TestRecordsEncodeAsInTheRelease(t *testing.T) {
	t.Parallel()
	codecs := map[string]func(string) (string, error){
		`^config/.*/spec$`:   reencode[record.Spec],
		`^config/.*/active$`: reencode[record.Active],
		`^servers/sharding/`: reencode[record.Assignment],
		`/items/\d+/\d+$`:    reencode[record.Item],
		`/progress/`:         reencode[record.Progress],
		`^sheets/`:           reencode[record.ProgressBatch],
		`/checkpoints/`:      reencode[record.Checkpoint],
		`^requests/`:         reencode[record.Request],
		`^parts/`:            reencode[record.Part],
		`/outcomes/`:         reencode[record.Outcome],
		`(^|/)followers/`:    reencode[record.Follower],
		`/flows/heads/`:      reencode[workflowstore.Head],
		`/plan$`:             reencode[workflowstore.Plan],
		`/steps/`:            reencode[workflowstore.StepRun],
	}
	// Decoding loses these in the release too: the escape for invalid UTF-8, and an empty map.
	decodingLosses := strings.NewReplacer(`\ufffd`, "\ufffd", `,"placement":{}`, "")
	keys := readFixtureKeys(t)
	for pattern, codec := range codecs {
		matcher, matchCount := regexp.MustCompile(pattern), 0
		for _, key := range keys {
			if !matcher.MatchString(strings.TrimPrefix(key.Key, fixturePrefix)) {
				continue
			}
			matchCount++
			want := decodingLosses.Replace(key.Value)
			if got, err := codec(key.Value); err != nil || got != want {
				t.Errorf("%s: error %v\n got %s\nwant %s", key.Key, err, got, want)
			}
		}
		if matchCount == 0 {
			t.Errorf("no fixture key matches %q", pattern)
		}
	}
}

func TestRegisteredSpecsEqualThoseOfTheRelease(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	startWorkload(t, c)
	for _, key := range readFixtureKeys(t) {
		if !strings.HasSuffix(key.Key, "/spec") || strings.Contains(key.Key, "invalid-utf8") { // Register refuses that job
			continue
		}
		stored := must(c.Etcd.Get(t.Context(), strings.Replace(key.Key, workload.Namespace, c.Namespace, 1)))(t)
		if got := string(stored.Kvs[0].Value); got != key.Value {
			t.Errorf("%s:\n got %s\nwant %s", key.Key, got, key.Value)
		}
	}
}

func TestAdminReadsTheSameStateAsTheRelease(t *testing.T) {
	t.Parallel()
	c := restoreKeyspace(t, readFixtureKeys(t))
	got, want := must(workload.ReadState(t.Context(), c.Admin))(t), readFixtureState(t)
	for name := range want.Jobs {
		requireEqualJSON(t, "job "+name, got.Jobs[name], want.Jobs[name])
	}
	requireEqualJSON(t, "workflow run", got.WorkflowRun, want.WorkflowRun)
}

func requireEqualJSON[T any](t *testing.T, description string, got, want T) {
	t.Helper()
	if got, want := string(must(json.Marshal(got))(t)), string(must(json.Marshal(want))(t)); got != want {
		t.Errorf("%s:\n got %s\nwant %s", description, got, want)
	}
}

func TestWorkContinuesFromTheKeyspaceOfTheRelease(t *testing.T) {
	t.Parallel()
	c := restoreKeyspace(t, readFixtureKeys(t))
	ctx, before := c.Ctx, readFixtureState(t)
	in := startWorkload(t, c)
	client := c.Admin

	must(client.Rerun(ctx, "etl", admin.RerunOptions{Request: "failed-run", ID: "resumed"}))(t)
	for _, want := range []struct {
		job, request string
		runCount     int64
		outputs      map[int][]byte
	}{
		{"import", "interrupted", 2, map[int][]byte{0: []byte("row 41 \u2028"), 1: []byte(workload.BinaryValue)}},
		{"report", "timed", 2, map[int][]byte{0: []byte(workload.EdgeCaseText), 1: []byte(workload.EdgeCaseText)}},
		{"daily", "backfill", 3, nil},
		{"etl", "resumed", 1, map[int][]byte{0: []byte(workload.BinaryValue)}},
	} {
		outcome := must(client.Wait(ctx, want.job, want.request))(t)
		requireEqualJSON(t, "states of "+want.request, outcome.Tally, map[admin.State]int64{admin.Succeeded: want.runCount})
		requireEqualJSON(t, "outputs of "+want.request, outcome.Outputs, want.outputs)
	}
	for job, wantRunCount := range map[string]int{"daily": 3, "etl.extract": 1} {
		if runs := must(client.Runs(ctx, job, admin.Query{}))(t); len(runs) != wantRunCount {
			t.Errorf("job %s has %d runs, want %d: %+v", job, len(runs), wantRunCount, runs)
		}
	}

	for _, job := range []string{"buffered", "wide"} {
		var runs []admin.Run
		testbed.WaitUntil(t, "a scheduled run of "+job, func() bool {
			runs = must(client.Runs(ctx, job, admin.Query{Limit: 10_000, States: []admin.State{admin.Succeeded}}))(t)
			return slices.ContainsFunc(runs, func(run admin.Run) bool { return run.Instance == in.ID })
		})
		for _, old := range before.Jobs[job].Runs {
			requireEqualJSON(t, "results of "+old.ID, slices.DeleteFunc(slices.Clone(runs), func(run admin.Run) bool { return run.ID != old.ID }), []admin.Run{old})
		}
	}
	if job := must(client.Job(ctx, "edited"))(t); !job.Paused || job.Settings.Cron != "@monthly" || job.Settings.Shards != 3 || !slices.Equal(job.Disabled, []int{1}) {
		t.Errorf("operator edits were lost: %+v", job)
	}
}

func TestFollowersContinueFromThePositionsOfTheRelease(t *testing.T) {
	t.Parallel()
	c := restoreKeyspace(t, readFixtureKeys(t))
	client := c.Admin
	db := must(sql.Open("sqlite", filepath.Join(copyFixture(t), "history.sqlite")+"?_pragma=busy_timeout(60000)"))(t)
	defer db.Close()
	countRows := func(request string) (rowCount int) {
		requireNoError(t, db.QueryRow("SELECT count(*) FROM shardjob_runs WHERE job = 'report' AND request = ?", request).Scan(&rowCount))
		return rowCount
	}
	if followed, notFollowed := countRows("followed"), countRows("not-followed"); followed != 2 || notFollowed != 0 {
		t.Fatalf("the fixture has %d and %d rows, want 2 and 0", followed, notFollowed)
	}

	ctx, cancel := context.WithCancel(c.Ctx)
	var followers sync.WaitGroup
	defer followers.Wait()
	defer cancel()
	log := testbed.NewLog(t).Logger
	followers.Go(func() {
		if err := history.Run(ctx, client, history.Config{DB: db, Dialect: history.SQLite, Logger: log}); err != nil {
			t.Error(err)
		}
	})
	testbed.WaitUntil(t, "the history to catch up", func() bool { return countRows("not-followed") == 2 })
	if got := countRows("followed"); got != 2 {
		t.Errorf("rows of the archived request = %d, want 2", got)
	}

	var firstRequest string
	requireNoError(t, client.FollowFires(ctx, admin.FollowOptions{Name: "audit", FromStart: true, Logger: log}, func(_ context.Context, fire admin.Fire) error {
		if fire.Job == "report" && firstRequest == "" {
			firstRequest = fire.Request
			cancel()
		}
		return nil
	}))
	if firstRequest != "not-followed" {
		t.Errorf("the follower resumed at request %q, want not-followed", firstRequest)
	}
}

func TestRunLogsOfTheReleaseAreServed(t *testing.T) {
	t.Parallel()
	store := must(runlog.Open(runlog.Config{Dir: filepath.Join(copyFixture(t), "logs")}))(t)
	defer store.Close()
	const token = "0123456789abcdef0123456789abcdef"
	server := httptest.NewUnstartedServer(nil)
	client := logclient.Client{URL: "http://" + server.Listener.Addr().String(), Token: token}
	server.Config.Handler = must(store.Handler(token, client.URL))(t)
	server.Start()
	defer server.Close()

	request := readFixtureState(t).Jobs["import"].Job.Requests[0]
	for item := range request.Count {
		runID := record.RunID("import", record.At(request.FireTime), item, request.ID)
		attempts := must(client.Attempts(t.Context(), runID))(t)
		if len(attempts) != 1 {
			t.Fatalf("run %s has attempts %+v, want one", runID, attempts)
		}
		body := must(client.Open(t.Context(), runID, attempts[0].ID, logclient.Options{}))(t)
		if text := string(must(io.ReadAll(body))(t)); !strings.Contains(text, "msg=importing recovered=false") {
			t.Errorf("log of %s = %q", runID, text)
		}
		requireNoError(t, body.Close())
	}
}
