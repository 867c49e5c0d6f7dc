package alert_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/alert/mail"
	"github.com/shardjob/shardjob/alert/webhook"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func newMailReceiver(t *testing.T, host string, port int, addresses ...string) *mail.Receiver {
	t.Helper()
	receiver, err := mail.New(mail.Config{SMTP: mail.SMTP{Host: host, Port: port, TLS: "none", From: "jobs@example.com"}, To: addresses})
	if err != nil {
		t.Fatal(err)
	}
	return receiver
}

func newWebhookReceiver(t *testing.T, format webhook.Format, handler http.HandlerFunc) *webhook.Receiver {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	receiver, err := webhook.New(webhook.Config{URL: server.URL, Format: format})
	if err != nil {
		t.Fatal(err)
	}
	return receiver
}

func TestARejectedRecipientDoesNotBlockTheOthers(t *testing.T) {
	c := newTestCluster(t)
	server := testbed.StartMailpit(t, "--smtp-allowed-recipients=^ops@")
	c.StartInstance("", newParameterizedJob("first", 1), newParameterizedJob("second", 1))
	c.startRoutes(c.Admin, alert.Route{Name: "mail", To: newMailReceiver(t, server.Host, server.Port, "former@example.com", "Ops <ops@example.com>")})
	c.triggerJob("first", "boom")
	testbed.WaitUntil(t, "the first mail", func() bool { return len(server.Messages()) == 1 })
	c.triggerJob("second", "boom")
	testbed.WaitUntil(t, "the second mail", func() bool { return len(server.Messages()) == 2 })
	if got, want := server.Messages()[1].Subject, "[shardjob] "+c.Namespace+"/second failed"; got != want {
		t.Errorf("got the subject %q, want %q", got, want)
	}
	if !c.Log.Contains("ERROR", "former@example.com", "550") {
		t.Error("the rejected recipient was not logged")
	}
}

func TestADeferredRecipientIsRetriedAlone(t *testing.T) {
	c := newTestCluster(t)
	var deferred atomic.Bool
	server := testbed.StartSMTPMock(t, func(fireTimeline string) string {
		if strings.Contains(fireTimeline, "greylisted@") && !deferred.Swap(true) {
			return "451 try again later"
		}
		return ""
	})
	c.StartInstance("", newParameterizedJob("job", 1))
	c.startRoutes(c.Admin, alert.Route{Name: "mail", To: newMailReceiver(t, server.Host, server.Port, "greylisted@example.com", "ops@example.com")})
	c.triggerJob("job", "boom")
	testbed.WaitUntil(t, "the retry", func() bool { return len(server.Messages("greylisted@example.com")) == 1 })
	if got := server.Messages("ops@example.com"); len(got) != 1 {
		t.Errorf("the accepted recipient got %d messages, want 1", len(got))
	}
}

func TestRejectedContentDoesNotBlockTheRoute(t *testing.T) {
	c := newTestCluster(t)
	var mu sync.Mutex
	var accepted []string
	receiver := newWebhookReceiver(t, webhook.DingTalk, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if strings.Contains(string(body), "banned") {
			fmt.Fprint(w, `{"errcode":430102,"errmsg":"inappropriate text"}`)
			return
		}
		mu.Lock()
		defer mu.Unlock()
		accepted = append(accepted, string(body))
		fmt.Fprint(w, `{"errcode":0}`)
	})
	waitForText := func(text string) {
		t.Helper()
		testbed.WaitUntil(t, "a message with "+text, func() bool {
			mu.Lock()
			defer mu.Unlock()
			return slices.ContainsFunc(accepted, func(body string) bool { return strings.Contains(body, text) })
		})
	}
	c.StartInstance("", newParameterizedJob("pay", 1), newParameterizedJob("banned-name", 1), newParameterizedJob("other", 1))
	c.startRoutes(c.Admin, alert.Route{Name: "chat", To: receiver})
	c.triggerJob("pay", "a banned word")
	c.triggerJob("banned-name", "boom")
	waitForText("/pay failed")
	c.triggerJob("other", "harmless text")
	waitForText("harmless text")
	testbed.WaitUntil(t, "the undeliverable alert in the log", func() bool { return c.Log.Contains("ERROR", "/banned-name failed", "430102") })
	if state := c.readKey("following/alert-chat/notes/banned-name"); !strings.Contains(state, `"held"`) {
		t.Errorf("the undeliverable alert is not pending: %s", state)
	}
}

func TestRetryAfterDelaysTheNextAttempt(t *testing.T) {
	c := newTestCluster(t)
	const retryAfter = 5 * time.Second // above the route's own first delay
	requestTimes := make(chan time.Time, 10)
	var throttled atomic.Bool
	receiver := newWebhookReceiver(t, webhook.JSON, func(w http.ResponseWriter, r *http.Request) {
		requestTimes <- time.Now()
		var body struct{ Alerts []alert.Alert }
		if !throttled.Swap(true) {
			w.Header().Set("Retry-After", fmt.Sprint(retryAfter.Seconds()))
			w.WriteHeader(http.StatusTooManyRequests)
		} else if json.NewDecoder(r.Body).Decode(&body) == nil {
			_ = c.Send(r.Context(), body.Alerts)
		}
	})
	c.StartInstance("", newParameterizedJob("job", 1))
	c.startRoutes(c.Admin, alert.Route{Name: "hook", To: receiver})
	c.triggerJob("job", "boom")
	c.waitForAlerts("job failure 1")
	if first := <-requestTimes; (<-requestTimes).Sub(first) < retryAfter {
		t.Errorf("the retry came before Retry-After, %v", retryAfter)
	}
}

func TestAnOldAlertIsKeptAfterARejection(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("", newParameterizedJob("job", 1))
	raisedAt := time.Now().Add(-72 * time.Hour).UTC().Format(time.RFC3339)
	pendingAlert := fmt.Sprintf(`{"id":"old","kind":"failure","job":"job","state":"failed","count":1,"time":%q,"first":%[1]q}`, raisedAt)
	state := record.Note[json.RawMessage]{Value: json.RawMessage(`{"groups":[{"kind":"failure","held":` + pendingAlert + `}]}`)}
	if _, err := c.Etcd.Put(t.Context(), c.Key("following/alert-chat/notes/job"), record.Encode(&state)); err != nil {
		t.Fatal(err)
	}
	stop := c.startRoutes(c.Admin, alert.Route{Name: "chat", To: alert.ReceiverFunc(func(context.Context, []alert.Alert) error { return alert.ErrRejected })})
	testbed.WaitUntil(t, "the rejection in the log", func() bool { return c.Log.Contains("ERROR", "rejected an alert") })
	stop()
	c.startRoutes(c.Admin, alert.Route{Name: "chat", To: c})
	c.waitForAlerts("job failure 1")
}
