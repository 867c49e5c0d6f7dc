package jobfile

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/timer"
)

// startFile runs an instance with the jobs of text.
func startFile(c *cluster.Cluster, text string) (*shardjob.Scheduler, *File) {
	c.T.Helper()
	file, instance := c.Must(parseText(text)), c.Prepare(shardjob.Config{})
	c.RequireNoError(file.Apply(instance.Scheduler))
	instance.Start(c.NewClockContext(0))
	return instance.Scheduler, file
}

func setTimer(c *cluster.Cluster, queue, id, payload string, at time.Time) *timer.Client[json.RawMessage] {
	c.T.Helper()
	client := c.Must(timer.NewClient[json.RawMessage](c.Etcd, c.Namespace, queue))
	c.RequireNoError(client.Set(c.Ctx, timer.Timer[json.RawMessage]{ID: id, At: at, Payload: json.RawMessage(payload)}))
	return client
}

func waitForFileContent(t *testing.T, path, want string) {
	t.Helper()
	testbed.WaitUntilNoError(t, "the content of "+filepath.Base(path), func() error {
		if got, err := os.ReadFile(path); string(got) != want {
			return fmt.Errorf("got %q (error: %v), want %q", got, err, want) //nolint:errorlint // err may be nil
		}
		return nil
	})
}

type recordedRequest struct {
	method, body string
	header       http.Header
}

// startRecordingServer responds with 503 to a first attempt at the path /flaky, and otherwise with 200.
func startRecordingServer(t *testing.T) (address string, receive func() recordedRequest) {
	requests := make(chan recordedRequest, 100)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if requests <- (recordedRequest{r.Method, string(body), r.Header}); r.URL.Path == "/flaky" && r.Header.Get("Shardjob-Attempt") == "1" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL, func() (request recordedRequest) {
		t.Helper()
		select {
		case request = <-requests:
		case <-time.After(testbed.WaitTimeout):
			t.Fatalf("no request within %v", testbed.WaitTimeout)
		}
		return request
	}
}

func TestQueuePostsThePayloadAndRetriesWithTheSameRunID(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	address, receive := startRecordingServer(t)
	startFile(c, fmt.Sprintf(`queues:
  - {name: orders, shards: 1, retry: {max: 1, delay: 1ms}, http: "%[1]s/flaky"}
  - {name: post, shards: 1, http: "%[1]s"}
  - {name: get, shards: 1, http: {url: "%[1]s", method: get}}`, address))

	const id = "заказ/42"
	payload, at := `{"note":"`+strings.Repeat("x", 60<<10)+`"}`, time.Now().Add(-time.Hour).Truncate(time.Second).UTC()
	setTimer(c, "orders", id, payload, at)
	first, second := receive(), receive()
	for name, want := range map[string]string{
		"Content-Type": "application/json", "Shardjob-Timer-Id": url.PathEscape(id), "Shardjob-Timer-Payload": "",
		"Shardjob-Fire-Time": at.Format(time.RFC3339), "Shardjob-Recovered": "false", "Shardjob-Attempt": "2",
		"Shardjob-Run-Id": first.header.Get("Shardjob-Run-Id"), "Idempotency-Key": first.header.Get("Idempotency-Key"),
	} {
		if got := second.header.Get(name); got != want {
			t.Errorf("header %s = %.80q, want %q", name, got, want)
		}
	}
	if second.method != http.MethodPost || second.body != payload {
		t.Errorf("got %s with the body %.80q", second.method, second.body)
	}

	keys := map[string]bool{first.header.Get("Idempotency-Key"): true}
	for _, test := range []struct{ queue, payload, want string }{
		{"post", `"42"`, `POST "42" `}, {"post", `null`, `POST  `}, {"get", `"a b"`, `GET  a%20b`},
	} {
		setTimer(c, test.queue, test.payload, test.payload, at)
		request := receive()
		if got := request.method + " " + request.body + " " + request.header.Get("Shardjob-Timer-Payload"); got != test.want {
			t.Errorf("%s of %s: got %q, want %q", test.queue, test.payload, got, test.want)
		}
		keys[request.header.Get("Idempotency-Key")] = true
	}
	if len(keys) != 4 {
		t.Errorf("4 timers have the idempotency keys %v", keys)
	}
}

func TestQueuePassesTheTimerToScriptsAndSQLAsText(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	db := c.Must(sql.Open("sqlite", "file:"+filepath.Join(dir, "shop.db")+"?_pragma=busy_timeout(10000)"))
	defer db.Close()
	c.Must(db.ExecContext(c.Ctx, "CREATE TABLE fired (id, payload)"))
	startFile(c, fmt.Sprintf(`queues:
  - name: script
    shards: 1
    shell: {dir: %[1]s, script: 'echo "$SHARDJOB_TIMER_ID|$SHARDJOB_TIMER_PAYLOAD|$SHARDJOB_RECOVERED" >fired'}
  - name: statement
    shards: 1
    sql: {driver: sqlite, file: %[1]s/shop.db, query: "INSERT INTO fired VALUES (?, ?)", args: [timer_id, timer_payload]}`, dir))

	const id = `it's $(id)`
	setTimer(c, "script", id, `"a \"b\" $HOME"`, time.Now())
	setTimer(c, "statement", id, `{"number":12345678901234567890}`, time.Now())
	waitForFileContent(t, filepath.Join(dir, "fired"), id+`|a "b" $HOME|false`+"\n")
	var got string
	testbed.WaitUntilNoError(t, "the row", func() error { return db.QueryRowContext(c.Ctx, "SELECT id || payload FROM fired").Scan(&got) })
	if want := id + `{"number":12345678901234567890}`; got != want {
		t.Errorf("the row is %q, want %q", got, want)
	}
}

func TestQueueKeepsATimerWhoseTaskTimesOut(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	startFile(c, `queues: [{name: slow, shards: 1, timeout: 20ms, exec: [sleep, "600"]}]`)
	client := setTimer(c, "slow", "a", "1", time.Now())
	c.WaitForRuns("slow", admin.Query{States: []admin.State{admin.TimedOut}}, 1)
	if info := c.Must(client.Get(c.Ctx, "a")); info.State != timer.Failed {
		t.Errorf("state = %v, want %v", info.State, timer.Failed)
	}
}

func TestReloadEditsRemovesAndAddsAQueueWithoutLosingTimers(t *testing.T) {
	t.Parallel()
	c, path := cluster.New(t), filepath.Join(t.TempDir(), "fired")
	formatFile := func(version string) string {
		return fmt.Sprintf(`queues: [{name: q, shards: 2, shell: 'echo %s "$SHARDJOB_TIMER_ID" >>%s'}]`, version, path)
	}
	waitForHeldItems := func(count int) {
		testbed.WaitUntil(t, fmt.Sprint(count, " held items"), func() bool {
			return len(slices.DeleteFunc(c.Must(c.Admin.Items(c.Ctx, "q")), func(item admin.Item) bool { return item.Holder == "" })) == count
		})
	}
	sched, first := startFile(c, formatFile("v1"))
	client := setTimer(c, "q", "later", "null", time.Now().Add(time.Hour))
	setTimer(c, "q", "a", "null", time.Now())
	waitForFileContent(t, path, "v1 a\n")

	if same := c.Must(parseText(formatFile("v1"))); !same.Entries[0].isEqual(first.Entries[0]) {
		t.Error("a reload would restart a queue that has not changed")
	}
	second := c.Must(parseText(strings.Replace(formatFile("v2"), "shards: 2", "shards: 3", 1)))
	c.RequireNoError(second.Reapply(sched, first))
	waitForHeldItems(3)
	setTimer(c, "q", "b", "null", time.Now())
	waitForFileContent(t, path, "v1 a\nv2 b\n")

	c.RequireNoError(sched.Unregister("q"))
	waitForHeldItems(0)
	setTimer(c, "q", "c", "null", time.Now())
	c.RequireNoError(c.Must(parseText(formatFile("v3"))).Reapply(sched, &File{}))
	waitForFileContent(t, path, "v1 a\nv2 b\nv3 c\n")
	if info := c.Must(client.Get(c.Ctx, "later")); info.State != timer.Pending {
		t.Errorf("state = %v, want %v", info.State, timer.Pending)
	}
}
