package console

import (
	"html"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

// fakeClockSite is a console of a cluster on an in-memory etcd, under testing/synctest.
type fakeClockSite struct {
	*cluster.Cluster
	console *Console
}

func runWithFakeClock(t *testing.T, test func(t *testing.T, s *fakeClockSite)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := &fakeClockSite{Cluster: cluster.NewOn(t, memetcd.NewClient(t), "test")}
		s.Ctx, s.Defaults.LeaseTTL = t.Context(), 10*time.Second
		test(t, s)
	})
}

// get starts the console at its first call, so that a test can act before there is one. It waits until the caches
// are current, and requires the status.
func (s *fakeClockSite) get(path string, expectedStatus int) string {
	s.T.Helper()
	if s.console == nil {
		s.console = must(New(Config{Etcd: s.Etcd, Namespaces: []string{s.Namespace}, Unguarded: true, Endpoints: []string{}}))
		var running sync.WaitGroup
		running.Go(func() { s.console.Run(s.Ctx) })
		s.T.Cleanup(running.Wait)
	}
	synctest.Sleep(time.Second)
	response := httptest.NewRecorder()
	s.console.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/"+path, nil))
	if response.Code != expectedStatus {
		s.T.Fatalf("%s: status %d, expected %d: %s", path, response.Code, expectedStatus, response.Body)
	}
	return response.Body.String()
}

var tagPattern = regexp.MustCompile(`<[^>]*>`)

// requirePage requires that the page's text, or its markup, has each of parts. It returns the text.
func (s *fakeClockSite) requirePage(path string, parts ...string) (text string) {
	s.T.Helper()
	body := s.get(path, http.StatusOK)
	text = strings.Join(strings.Fields(html.UnescapeString(tagPattern.ReplaceAllString(body, " "))), " ")
	for _, part := range parts {
		if !strings.Contains(text, part) && !strings.Contains(body, part) {
			s.T.Fatalf("%s lacks %q: %s", path, part, text)
		}
	}
	return text
}

func (s *fakeClockSite) getData[T any](path string) T {
	s.T.Helper()
	return decodeData[T](s.T, s.get("api/"+path, http.StatusOK))
}
