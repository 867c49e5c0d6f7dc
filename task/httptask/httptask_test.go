package httptask_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/internal/tasktest"
)

func startServer(t testing.TB, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func TestTheRequestCarriesTheFacts(t *testing.T) {
	t.Parallel()
	s := tasktest.NewShard()
	s.Parameter, s.ItemParameter = `{"day": 1}`, "ü+1\r\nX-Injected: 1"
	address := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		parameter, _ := url.PathUnescape(r.Header.Get("Shardjob-Item-Parameter"))
		fmt.Fprint(w, r.Method, " ", string(body), " ", parameter)
		for _, name := range []string{"Content-Type", "Idempotency-Key", "Shardjob-Item", "Shardjob-Fire-Time", "X-Team", "X-Injected"} {
			fmt.Fprint(w, "|", r.Header.Get(name))
		}
	})
	log, err := tasktest.Run(t, httptask.Config{URL: address, ParameterAsBody: true, Output: true, Headers: map[string]string{"x-team": "pay"}}, s)
	want := "POST " + s.Parameter + " " + s.ItemParameter + "|application/json|" + s.RunID() + "|2|2027-03-04T05:06:07Z|pay|"
	if err != nil || log != want || string(s.Output()) != want {
		t.Errorf("got %q, %v and the output %q", log, err, s.Output())
	}

	s.Parameter = strings.Repeat("x", 40<<10)
	_, err = tasktest.Run(t, httptask.Config{URL: address}, s)
	tasktest.AssertError(t, err, "see parameter_as_body")
	_, err = tasktest.Run(t, httptask.Config{URL: address, ParameterAsBody: true, Output: true}, s)
	tasktest.AssertError(t, err, "exceeds the output limit")
}

func TestSecretsAndBodiesStayOutOfErrors(t *testing.T) {
	t.Parallel()
	address := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			w.WriteHeader(http.StatusBadRequest)
		}
		fmt.Fprint(w, r.RequestURI, " ", r.Header.Get("Authorization"), " ", r.Header.Get("X-Key"))
	})
	config := httptask.Config{
		SecretURL: tasktest.NewSecret(t, address+"/hook?key=abc"), Username: "app", Password: tasktest.NewSecret(t, "hunter2"),
		SecretHeaders: map[string]task.Secret{"X-Key": tasktest.NewSecret(t, "key-value")},
	}
	log, err := tasktest.Run(t, config, tasktest.NewShard())
	if want := "GET " + strings.TrimPrefix(address, "http://") + ": status 400 Bad Request"; fmt.Sprint(err) != want ||
		strings.ReplaceAll(log, "=", "") != "[secret] Basic [secret] [secret]" {
		t.Errorf("got %q, %v", log, err)
	}

	s := tasktest.NewShard()
	_, err = tasktest.Run(t, httptask.Config{URL: address, Method: "put", Bearer: tasktest.NewSecret(t, "a-token"), Output: true}, s)
	if tasktest.AssertError(t, err, "contains a secret"); s.Output() != nil {
		t.Errorf("the output is %q", s.Output())
	}
	_, err = tasktest.Run(t, httptask.Config{URL: "http://" + testbed.ReserveAddr(t) + "/x?key=abc"}, s)
	if tasktest.AssertError(t, err, "refused"); strings.Contains(err.Error(), "key=") {
		t.Errorf("got %v", err)
	}
}

func TestRedirects(t *testing.T) {
	t.Parallel()
	other := startServer(t, func(http.ResponseWriter, *http.Request) { t.Error("the request went to another server") })
	address := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/kept":
			http.Redirect(w, r, "/", http.StatusTemporaryRedirect)
		case "/dropped":
			http.Redirect(w, r, "/", http.StatusMovedPermanently)
		case "/away":
			http.Redirect(w, r, other, http.StatusTemporaryRedirect)
		case "/loop":
			http.Redirect(w, r, "/loop", http.StatusTemporaryRedirect)
		default:
			_, _ = io.Copy(w, r.Body)
		}
	})
	for path, want := range map[string]string{"/kept": "hello<nil>", "/dropped": "into a GET", "/away": "another server", "/loop": "10 redirects"} {
		log, err := tasktest.Run(t, httptask.Config{URL: address + path, Body: "hello"}, tasktest.NewShard())
		if got := fmt.Sprint(log, err); !strings.Contains(got, want) {
			t.Errorf("%s gave %q", path, got)
		}
	}
}

func TestAnIncompleteResponseFailsTheAttempt(t *testing.T) {
	t.Parallel()
	address := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "working")
		w.(http.Flusher).Flush()
		if r.URL.Path == "/broken" {
			panic(http.ErrAbortHandler)
		}
		<-r.Context().Done()
	})
	attempt := tasktest.Start(t, httptask.Config{URL: address}, tasktest.NewShard())
	attempt.WaitForLog("working")
	attempt.Cancel(shardjob.ErrTimeout)
	if _, err := attempt.Wait(); !errors.Is(err, shardjob.ErrTimeout) {
		t.Errorf("got %v", err)
	}
	_, err := tasktest.Run(t, httptask.Config{URL: address + "/broken"}, tasktest.NewShard())
	tasktest.AssertError(t, err, "ended prematurely after status 200")
}

func TestAPrivateCA(t *testing.T) {
	t.Parallel()
	certs, server := testbed.NewCerts(t), httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	server.TLS = certs.Server.TLS
	server.StartTLS()
	defer server.Close()
	_, err := tasktest.Run(t, httptask.Config{URL: server.URL}, tasktest.NewShard())
	tasktest.AssertError(t, err, "certificate")
	if _, err := tasktest.Run(t, httptask.Config{URL: server.URL, CAFile: certs.CAFile}, tasktest.NewShard()); err != nil {
		t.Error(err)
	}
}

func TestRetryAfterReplacesTheJobsDelay(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	address := startServer(t, func(w http.ResponseWriter, _ *http.Request) {
		switch calls.Add(1) {
		case 1:
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
		case 2: // from a server whose clock is years off
			w.Header().Set("Date", "Fri, 01 Jan 2100 00:00:00 GMT")
			w.Header().Set("Retry-After", "Fri, 01 Jan 2100 00:00:01 GMT")
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	c := cluster.New(t)
	c.Start(shardjob.Config{}, shardjob.Job{Name: "job", Handler: httptask.Config{URL: address}.Handler(), Retry: shardjob.Retry{Max: 2, Delay: time.Hour}})
	startTime := time.Now()
	outcome := c.Trigger("job", admin.TriggerOptions{})
	if elapsed := time.Since(startTime); outcome.State != admin.Succeeded || calls.Load() != 3 || elapsed < 1990*time.Millisecond {
		t.Errorf("the run %s after %d calls and %v", outcome.State, calls.Load(), elapsed)
	}
}

func TestValidate(t *testing.T) {
	t.Parallel()
	tasktest.AssertInvalidFields(t, httptask.Config{URL: "https://app:pw@example.com"}, "url")
	tasktest.AssertInvalidFields(t, httptask.Config{
		URL: "example.com/x", Method: "G T", Headers: map[string]string{"A": "1\n2"}, Body: "x", ParameterAsBody: true, Username: "app",
	}, "url", "method", "headers.A", "parameter_as_body", "password")
}
