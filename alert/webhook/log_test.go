package webhook_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/alert/webhook"
)

func TestChatMessageKeepsTheEndOfEachLog(t *testing.T) {
	t.Parallel()
	bodies := make(chan []byte, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a truncated body fails the checks below
		bodies <- body
	}))
	defer server.Close()
	receiver, err := webhook.New(webhook.Config{URL: server.URL, Format: webhook.Slack})
	if err != nil {
		t.Fatal(err)
	}
	log := &alert.Log{RunID: "run", Text: strings.Repeat(strings.Repeat("x", 100)+"\n", 19) + "<!channel> last line"}
	if err := receiver.Send(t.Context(), slices.Repeat([]alert.Alert{{Kind: alert.Failure, Job: "job", Log: log}}, 4)); err != nil {
		t.Fatal(err)
	}
	if body := string(<-bodies); strings.Count(body, "!channel\\u0026gt; last line") != 4 || strings.Count(body, "x") > 3000 {
		t.Errorf("got %s", body)
	}
}
