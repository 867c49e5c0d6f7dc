package console

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/runlog/logclient"
)

func TestFollowedLogsAreLimitedAndBlockNoDownload(t *testing.T) {
	t.Parallel()
	testCluster, config := cluster.New(t), newConfigWithLogs(t, "a")
	testCluster.Start(config, shardjob.Job{Name: "job", Handler: func(ctx context.Context, s *shardjob.Shard) error {
		writeLog(ctx, s, "hello")
		<-t.Context().Done()
		return nil
	}})
	request := must(testCluster.Admin.Trigger(t.Context(), "job", admin.TriggerOptions{}))
	s := serveCluster(t, testCluster)
	id := record.RunID("job", record.At(request.FireTime), 0, request.ID)
	path := decodeData[struct{ Logs []struct{ URL string } }](t, s.waitForBody("api/run?id="+id, `"url"`)).Logs[0].URL
	s.waitForBody(path, "hello")
	follow := func() (status int, closeStream func() error) {
		response, err := http.Get(s.url + path + "&follow=true")
		checkNoError(t, err)
		t.Cleanup(func() { _ = response.Body.Close() })
		return response.StatusCode, response.Body.Close
	}
	var closeStream func() error
	for i := range maxStreams {
		var status int
		if status, closeStream = follow(); status != http.StatusOK {
			t.Fatalf("viewer %d got %d", i, status)
		}
	}
	if status, _ := follow(); status != http.StatusTooManyRequests {
		t.Errorf("a viewer too many got %d", status)
	}
	if status, body := s.get(path); status != http.StatusOK || !strings.Contains(body, "hello") {
		t.Errorf("a download got %d %s", status, body)
	}
	checkNoError(t, closeStream())
	testbed.WaitUntil(t, "the freed slot", func() bool { status, _ := follow(); return status == http.StatusOK })
}

// stalledSource sends one line of a log, and then nothing until the request is cancelled.
type stalledSource struct{ logclient.Source }

func (stalledSource) Open(ctx context.Context, _, _ string, _ logclient.Options) (io.ReadCloser, error) {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
	return io.NopCloser(io.MultiReader(strings.NewReader("hello\n"), reader)), nil
}

func TestStalledDownloadIsAbortedAndIdleFollowerIsNot(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		for follow, want := range map[bool]time.Duration{false: logReadTimeout, true: time.Hour} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			p := &page{request: httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil), view: &view{ctx: t.Context()}}
			start := time.Now()
			func() {
				defer cancel()
				defer func() {
					if got := recover(); got != any(http.ErrAbortHandler) || time.Since(start) != want {
						t.Errorf("follow=%v: got the panic %v after %v, want an aborted response after %v", follow, got, time.Since(start), want)
					}
				}()
				checkNoError(t, p.relayLog(httptest.NewRecorder(), stalledSource{}, logclient.Options{Follow: follow}, false))
			}()
		}
	})
}
