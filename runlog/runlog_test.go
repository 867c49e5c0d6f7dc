package runlog_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/internal/signature"
	"github.com/shardjob/shardjob/runlog/logclient"
)

const token = "0123456789abcdef"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func openStore(t testing.TB, config runlog.Config) (*runlog.Store, string) {
	if config.Dir == "" {
		config.Dir = t.TempDir()
	}
	store := must(runlog.Open(config))
	t.Cleanup(store.Close)
	return store, config.Dir
}

func newShard(item int, log io.Writer) *shardjob.Shard {
	s := &shardjob.Shard{Job: "job", Item: item, Attempt: 1, FireTime: time.Unix(1e9, 0)}
	s.SetLogger(slog.New(slog.NewTextHandler(log, nil)))
	return s
}

func runAttempt(store *runlog.Store, s *shardjob.Shard, work func(out io.Writer)) {
	_ = store.Middleware(func(ctx context.Context, s *shardjob.Shard) error {
		out := runlog.Output(ctx, s)
		defer out.Close()
		work(out)
		return nil
	})(context.Background(), s)
}

func writeLog(store *runlog.Store, item int, text string) string {
	s := newShard(item, io.Discard)
	runAttempt(store, s, func(out io.Writer) { fmt.Fprint(out, text) })
	return s.RunID()
}

func readLogFiles(dir string) (contents []string) {
	for _, path := range must(filepath.Glob(filepath.Join(dir, "*.log"))) {
		contents = append(contents, string(must(os.ReadFile(path))))
	}
	return contents
}

func serveLogs(t testing.TB, store *runlog.Store) logclient.Client {
	mux := http.NewServeMux()
	server := httptest.NewServer(mux)
	mux.Handle("/logs/", http.StripPrefix("/logs", must(store.Handler(token, server.URL+"/logs"))))
	t.Cleanup(server.Close)
	return logclient.Client{URL: server.URL + "/logs/", Token: token}
}

func listLogs(t *testing.T, store *runlog.Store, run string) []logclient.Attempt {
	return must(serveLogs(t, store).Attempts(t.Context(), run))
}

func TestAFileIsCreatedOnlyForOutput(t *testing.T) {
	t.Parallel()
	store, dir := openStore(t, runlog.Config{})
	var instance strings.Builder
	quiet := newShard(0, &instance)
	runAttempt(store, quiet, func(out io.Writer) {
		quiet.Logger().Debug("below the level")
		fmt.Fprint(out, "")
	})
	quiet.Logger().Info("after the attempt")
	if got := readLogFiles(dir); len(got) != 0 {
		t.Fatalf("got %q", got)
	}
	s := newShard(1, &instance)
	runAttempt(store, s, func(out io.Writer) {
		s.Logger().With("rows", 3).Info("loaded")
		fmt.Fprint(out, "raw \xff")
	})
	if got := readLogFiles(dir); len(got) != 1 || !strings.HasSuffix(got[0], "msg=loaded rows=3\nraw \xff") {
		t.Errorf("got %q", got)
	}
	if got := instance.String(); !strings.Contains(got, "msg=loaded") || strings.Contains(got, "raw") {
		t.Errorf("the instance's log has %q", got)
	}
}

func TestOutputThatGoesToTheLoggerIsBounded(t *testing.T) {
	t.Parallel()
	writeLargeOutput := func(out io.Writer) {
		fmt.Fprint(out, "one\r\n", strings.Repeat("x", 1<<20), "\n", strings.Repeat("\n", 20_000))
	}
	var plain, echoed strings.Builder
	writeLargeOutput(runlog.Output(t.Context(), newShard(0, &plain)))
	store, dir := openStore(t, runlog.Config{Echo: true})
	runAttempt(store, newShard(0, &echoed), writeLargeOutput)
	for _, got := range []string{plain.String(), echoed.String()} {
		if !strings.Contains(got, "line=one\n") || !strings.Contains(got, "x [line cut]") || strings.Count(got, "\n") != 10_001 || len(got) > 1<<20 {
			t.Errorf("got %d bytes in %d lines", len(got), strings.Count(got, "\n"))
		}
	}
	if strings.Contains(readLogFiles(dir)[0], "msg=output") {
		t.Error("the echo went to the file")
	}
}

func TestALongLogKeepsItsStartAndEndAndCountsTheRest(t *testing.T) {
	t.Parallel()
	cut := regexp.MustCompile(`^([a-z]+)\n\[the log is full.*\]\n\[(\d+) bytes cut\]\n([a-z]+)$`)
	random := rand.New(rand.NewPCG(3, 4))
	for range 100 {
		store, dir := openStore(t, runlog.Config{MaxSize: 1024})
		text := make([]byte, 1+random.IntN(3000))
		for i := range text {
			text[i] = byte('a' + random.IntN(26))
		}
		runAttempt(store, newShard(0, io.Discard), func(out io.Writer) {
			for rest := text; len(rest) > 0; {
				rest = rest[must(out.Write(rest[:1+random.IntN(len(rest))])):]
			}
		})
		got := readLogFiles(dir)[0]
		if got == string(text) && len(got) <= 1024 {
			continue
		}
		parts := cut.FindStringSubmatch(got)
		if parts == nil || len(got) > 1024 || !strings.HasPrefix(string(text), parts[1]) || !strings.HasSuffix(string(text), parts[3]) ||
			len(parts[1])+must(strconv.Atoi(parts[2]))+len(parts[3]) != len(text) {
			t.Fatalf("%d bytes became %q", len(text), got)
		}
	}
}

func TestTheTotalHoldsWhileAttemptsRun(t *testing.T) {
	t.Parallel()
	store, dir := openStore(t, runlog.Config{MaxSize: 4096, MaxTotal: 10_000})
	oldest := writeLog(store, 100, "oldest")
	var written, ended sync.WaitGroup
	release := make(chan struct{})
	for item := range 12 {
		written.Add(1)
		ended.Go(func() {
			runAttempt(store, newShard(item, io.Discard), func(out io.Writer) {
				fmt.Fprint(out, strings.Repeat("x", 5000))
				written.Done()
				<-release
			})
		})
	}
	written.Wait()
	close(release)
	ended.Wait()
	if size := len(strings.Join(readLogFiles(dir), "")); size > 10_000 || size < 4000 || len(listLogs(t, store, oldest)) != 0 {
		t.Errorf("the files have %d bytes, and the oldest run has %v", size, listLogs(t, store, oldest))
	}
}

func TestOldLogsAreEvictedAlsoAfterARestart(t *testing.T) {
	t.Parallel()
	store, dir := openStore(t, runlog.Config{MaxFiles: 3})
	foreign := filepath.Join(dir, "notes.log")
	must(0, os.WriteFile(foreign, []byte("mine"), 0o600))
	for item := range 5 {
		writeLog(store, item, fmt.Sprint(item))
	}
	if got := strings.Join(readLogFiles(dir), " "); got != "2 3 4 mine" {
		t.Fatalf("got %q", got)
	}
	old := time.Now().Add(-2 * time.Hour)
	must(0, os.Chtimes(must(filepath.Glob(filepath.Join(dir, "job*_3.*")))[0], old, old))
	store, _ = openStore(t, runlog.Config{Dir: dir, MaxAge: time.Hour})
	if got := strings.Join(readLogFiles(dir), " "); got != "2 4 mine" || len(listLogs(t, store, newShard(4, nil).RunID())) != 1 {
		t.Errorf("got %q", got)
	}
}

func TestAnIdleStoreRemovesOldLogs(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		store, dir := openStore(t, runlog.Config{MaxAge: time.Hour})
		writeLog(store, 0, "old")
		time.Sleep(30 * time.Minute)
		writeLog(store, 1, "new")
		time.Sleep(32 * time.Minute)
		if got := strings.Join(readLogFiles(dir), " "); got != "new" {
			t.Errorf("got %q", got)
		}
	})
}

func TestALogThatCannotBeWrittenIsReportedOnce(t *testing.T) {
	t.Parallel()
	store, dir := openStore(t, runlog.Config{})
	must(0, errors.Join(os.Remove(dir), os.WriteFile(dir, nil, 0o600)))
	var instance strings.Builder
	runAttempt(store, newShard(0, &instance), func(out io.Writer) { must(fmt.Fprint(out, "a")); must(fmt.Fprint(out, "b")) })
	if strings.Count(instance.String(), "log is lost") != 1 {
		t.Errorf("got %q", instance.String())
	}
}

func TestReadingARunsAttempts(t *testing.T) {
	t.Parallel()
	store, _ := openStore(t, runlog.Config{})
	client := serveLogs(t, store)
	s := newShard(0, io.Discard)
	s.Job, s.Request = strings.Repeat(".", 200), strings.Repeat("r", 200)
	for _, text := range []string{"first", "recovered"} {
		runAttempt(store, s, func(out io.Writer) { fmt.Fprint(out, text) })
	}
	attempts := must(client.Attempts(t.Context(), s.RunID()))
	if len(attempts) != 2 || attempts[0].Size != 5 || attempts[1].Number != 1 || attempts[1].Running {
		t.Fatalf("got %+v", attempts)
	}
	for offset, expected := range map[int64]string{0: "recovered", 2: "covered", -3: "red", -99: "recovered", 99: ""} {
		body := must(client.Open(t.Context(), s.RunID(), attempts[1].ID, logclient.Options{Offset: offset, Follow: true}))
		if got := string(must(io.ReadAll(body))); got != expected {
			t.Errorf("from %d: got %q", offset, got)
		}
		body.Close()
	}
	if got := must(client.Attempts(t.Context(), s.RunID()+"x")); len(got) != 0 {
		t.Errorf("another run has %v", got)
	}
}

func TestFollowing(t *testing.T) {
	t.Parallel()
	for _, closing := range []bool{false, true} {
		store, _ := openStore(t, runlog.Config{})
		client, s := serveLogs(t, store), newShard(0, io.Discard)
		var lines *bufio.Reader
		runAttempt(store, s, func(out io.Writer) {
			fmt.Fprintln(out, "one")
			running := must(client.Attempts(t.Context(), s.RunID()))[0]
			lines = bufio.NewReader(must(client.Open(t.Context(), s.RunID(), running.ID, logclient.Options{Follow: true})))
			first := must(lines.ReadString('\n'))
			fmt.Fprintln(out, "two")
			if got := first + must(lines.ReadString('\n')); got != "one\ntwo\n" || !running.Running {
				t.Errorf("got %q of %+v", got, running)
			}
			if closing {
				store.Close()
				if _, err := lines.ReadByte(); !errors.Is(err, io.ErrUnexpectedEOF) {
					t.Errorf("a log that was cut off ended with %v", err)
				}
			}
			fmt.Fprint(out, "end")
		})
		if !closing && string(must(io.ReadAll(lines))) != "end" {
			t.Error("the end is missing")
		}
	}
}

func TestOnlyLogsAreServedAndOnlyForTheToken(t *testing.T) {
	t.Parallel()
	parent := t.TempDir()
	must(0, os.WriteFile(filepath.Join(parent, "private.log"), []byte("private"), 0o600))
	store, _ := openStore(t, runlog.Config{Dir: filepath.Join(parent, "logs")})
	client, run := serveLogs(t, store), writeLog(store, 0, "text")
	id := listLogs(t, store, run)[0].ID
	for _, pair := range [][2]string{{run, "../private"}, {"../private", id}, {"..", "private.log"}, {"", ""}} {
		if _, err := client.Open(t.Context(), pair[0], pair[1], logclient.Options{}); !errors.Is(err, logclient.ErrNotFound) {
			t.Errorf("%q gave %v", pair, err)
		}
	}
	for _, client.Token = range []string{"", token[1:], token + "0"} {
		_, listErr := client.Attempts(t.Context(), run)
		if _, err := client.Open(t.Context(), run, id, logclient.Options{}); !errors.Is(err, logclient.ErrUnauthorized) || !errors.Is(listErr, logclient.ErrUnauthorized) {
			t.Errorf("the token %q gave %v and %v", client.Token, listErr, err)
		}
	}
	if _, err := store.Handler(" ", client.URL); err == nil {
		t.Error("an empty token was accepted")
	}
}

func TestASignatureIsBoundToAddressQueryAndTime(t *testing.T) {
	t.Parallel()
	store, _ := openStore(t, runlog.Config{})
	address, sent := serveLogs(t, store).URL, make(chan string, 1)
	other := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { sent <- r.Header.Get("Authorization") }))
	defer other.Close()
	_, _ = logclient.Client{URL: other.URL + "/logs/", Token: token}.Attempts(t.Context(), "a")
	captured := <-sent
	if strings.Contains(captured, token) {
		t.Errorf("the reader sent %q", captured)
	}
	signed := func(run string, age time.Duration) string {
		return signature.Scheme + " " + signature.Sign(token, address, "attempts", url.Values{"run": {run}}, time.Now().Add(-age))
	}
	for header, expected := range map[string]int{
		captured: 401, signed("b", 0): 401, signed("a", time.Hour): 412, signed("a", -time.Hour): 412, signed("a", 0): 200,
		"Bearer " + token: 200, "Bearer x" + token: 401, "Basic " + token: 401, "": 401,
	} {
		request := must(http.NewRequestWithContext(t.Context(), http.MethodGet, address+"attempts?run=a", nil))
		request.Header.Set("Authorization", header)
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		if response.Body.Close(); response.StatusCode != expected {
			t.Errorf("%q gave %d, want %d", header, response.StatusCode, expected)
		}
	}
}

func TestTheClientFollowsNoRedirect(t *testing.T) {
	t.Parallel()
	store, _ := openStore(t, runlog.Config{})
	server := httptest.NewServer(http.RedirectHandler(serveLogs(t, store).URL+"attempts", http.StatusFound))
	defer server.Close()
	if _, err := (logclient.Client{URL: server.URL, Token: token}).Attempts(t.Context(), "run"); err == nil || !strings.Contains(err.Error(), "302") {
		t.Errorf("got %v", err)
	}
}
