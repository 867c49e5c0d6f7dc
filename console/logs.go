package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/runlog/logstore"
)

const (
	// logListTimeout is how long a run's page waits for the instances' lists of logs.
	logListTimeout = 2 * time.Second
	// maxStreams bounds the followed logs and, separately, the concurrent downloads.
	maxStreams = 64
	// logWriteTimeout closes the stream of a client that reads nothing.
	logWriteTimeout = 30 * time.Second
	// logReadTimeout ends a download whose source sends nothing, since it occupies one of a browser's six connections.
	logReadTimeout = 30 * time.Second
)

// attemptLog is the output of one attempt.
type attemptLog struct {
	logclient.Attempt
	// Instance is empty for a log in the shared store.
	Instance string `json:"instance"`
	// URL is relative to the console's root.
	URL string `json:"url"`
}

// selectLog returns the log with id, or else the newest, or nil if logs is empty.
func selectLog(logs []attemptLog, id string) (selected *attemptLog) {
	for i := range logs {
		if selected = &logs[i]; selected.ID == id {
			break
		}
	}
	return selected
}

// newLogClient is the only source of a log's address, which thus always comes from the registry.
func (p *page) newLogClient(i instance) logclient.Client {
	source := logclient.Client{URL: i.LogURL, Transport: p.console.config.LogTransport}
	if token := p.console.config.LogToken; token != nil {
		source.Token = token(p.Namespace, i.LogURL)
	}
	return source
}

// openLogStore returns nil unless the console has a shared store for the page's namespace.
func (p *page) openLogStore() *logstore.Store {
	config := &p.console.config
	if config.LogStore == nil || !slices.Contains(config.Namespaces, p.Namespace) {
		return nil
	}
	store, _ := logstore.New(config.LogStore, p.Namespace) // no instance can upload under an invalid namespace
	return store
}

// addStoredLogs adds the shared store's logs that no instance has listed. problems are dropped if it has the log of
// the last attempt.
func (p *page) addStoredLogs(run admin.Run, logs []attemptLog, problems []string) ([]attemptLog, []string) {
	store := p.openLogStore()
	if store == nil || len(logs) > 0 && run.Attempts <= 1 && !run.Recovered {
		return logs, problems
	}
	ctx, cancel := context.WithTimeout(p.request.Context(), logListTimeout)
	defer cancel()
	attempts, err := store.Attempts(ctx, run.ID)
	if err != nil {
		return logs, append(problems, fmt.Sprintf("The shared log store cannot be read: %v.", err))
	}
	for _, attempt := range attempts {
		if !slices.ContainsFunc(logs, func(log attemptLog) bool { return log.ID == attempt.ID }) {
			logs = append(logs, attemptLog{attempt, "", p.Link("api/log", "run", run.ID, "id", attempt.ID, "zone", "")})
		}
		if attempt.Number >= run.Attempts && !attempt.Partial {
			problems = nil
		}
	}
	return logs, problems
}

func (s *snapshot) findInstance(id string) (instance, bool) {
	if i := slices.IndexFunc(s.instances, func(i instance) bool { return i.ID == id }); i >= 0 {
		return s.instances[i], true
	}
	return instance{}, false
}

// listLogs lists a run's logs, oldest first. An earlier attempt, or one from before a restart, can be on any
// instance.
func (p *page) listLogs(run admin.Run) (logs []attemptLog, problems []string) {
	logs, sources := []attemptLog{}, p.snapshot.instances
	switch own, live := p.snapshot.findInstance(run.Instance); {
	case live && own.LogURL == "":
		problems = append(problems, fmt.Sprintf("%s serves no logs; set its Config.LogURL.", own.ID))
	case live && run.Attempts <= 1 && !run.Recovered && run.State != admin.Interrupted:
		sources = []instance{own}
	}
	ctx, cancel := context.WithTimeout(p.request.Context(), logListTimeout)
	defer cancel()
	var mu sync.Mutex
	var requests errgroup.Group
	requests.SetLimit(16)
	for _, source := range sources {
		if source.LogURL == "" {
			continue
		}
		requests.Go(func() error {
			attempts, err := p.newLogClient(source).Attempts(ctx, run.ID)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				problems = append(problems, fmt.Sprintf("The logs on %s cannot be read: %v.", source.ID, err))
			}
			for _, attempt := range attempts {
				logs = append(logs, attemptLog{attempt, source.ID, p.Link("api/log", "run", run.ID, "instance", source.ID, "id", attempt.ID, "zone", "")})
			}
			return nil
		})
	}
	_ = requests.Wait() // each error is among the problems
	logs, problems = p.addStoredLogs(run, logs, problems)
	if _, live := p.snapshot.findInstance(run.Instance); !live && run.Instance != "" && len(logs) == 0 {
		problems = append(problems, fmt.Sprintf("%s is not live; its logs remain in its log directory.", run.Instance))
	}
	slices.SortFunc(logs, func(a, b attemptLog) int {
		return cmp.Or(a.Started.Compare(b.Started), strings.Compare(a.ID, b.ID), cmp.Compare(b.Size, a.Size), strings.Compare(a.Instance, b.Instance))
	})
	slices.Sort(problems)
	// Instances that share a log directory list the same logs.
	return slices.CompactFunc(logs, func(a, b attemptLog) bool { return a.ID == b.ID }), problems
}

// serveLog relays a log. It returns an error only before it has written anything.
func (p *page) serveLog(w http.ResponseWriter) error {
	if err := p.loadSnapshot(); err != nil {
		return err
	}
	offset, badOffset := strconv.ParseInt(cmp.Or(p.param("offset"), "0"), 10, 64)
	follow, badFollow := strconv.ParseBool(cmp.Or(p.param("follow"), "false"))
	download, badDownload := strconv.ParseBool(cmp.Or(p.param("download"), "false"))
	if errors.Join(badOffset, badFollow, badDownload) != nil {
		return newHTTPError(http.StatusBadRequest, "offset must be a number of bytes, and follow and download true or false.")
	}
	var source logclient.Source
	if store := p.openLogStore(); store != nil && p.param("instance") == "" {
		source = store
	} else if owner, live := p.snapshot.findInstance(p.param("instance")); live && owner.LogURL != "" {
		source = p.newLogClient(owner)
	} else {
		return newHTTPError(http.StatusNotFound, "No live instance %.200q serves logs.", p.param("instance"))
	}
	slots := p.console.downloadSlots
	if follow {
		slots = p.console.followSlots
	}
	select {
	case slots <- struct{}{}:
		defer func() { <-slots }()
	default:
		w.Header().Set("Retry-After", "5")
		return newHTTPError(http.StatusTooManyRequests, "The console has %d such logs open, which is its limit; close one, or use \"shardjob logs\".", maxStreams)
	}
	return p.relayLog(w, source, logclient.Options{Offset: offset, Follow: follow}, download)
}

func (p *page) relayLog(w http.ResponseWriter, source logclient.Source, options logclient.Options, download bool) error {
	ctx, cancel := context.WithCancel(p.request.Context())
	defer cancel()
	defer context.AfterFunc(p.view.ctx, cancel)()
	body, err := source.Open(ctx, p.param("run"), p.param("id"), options)
	if errors.Is(err, logclient.ErrNotFound) {
		return newHTTPError(http.StatusNotFound, "%v", err)
	} else if err != nil {
		return err
	}
	defer body.Close()
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	if download {
		name := strings.ReplaceAll(p.param("run"), ":", "_") + "_" + p.param("id") + ".log"
		w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": name}))
	}
	var reader io.Reader = body
	if !options.Follow {
		reader = timeoutReader{body, cancel}
	}
	if _, err := io.Copy(flushWriter{w}, reader); err != nil {
		panic(http.ErrAbortHandler) // a clean EOF would imply that the log is complete
	}
	return nil
}

// timeoutReader calls cancel if one Read takes logReadTimeout.
type timeoutReader struct {
	r      io.Reader
	cancel func()
}

func (t timeoutReader) Read(data []byte) (int, error) {
	defer time.AfterFunc(logReadTimeout, t.cancel).Stop()
	return t.r.Read(data)
}

type flushWriter struct{ w http.ResponseWriter }

func (f flushWriter) Write(data []byte) (int, error) {
	// A wrapped ResponseWriter may support neither deadlines nor flushing. A log can be idle for long, so the
	// deadline applies to this write only.
	control := http.NewResponseController(f.w)
	_ = control.SetWriteDeadline(time.Now().Add(logWriteTimeout))
	n, err := f.w.Write(data)
	if flushErr := control.Flush(); err == nil && !errors.Is(flushErr, http.ErrNotSupported) {
		err = flushErr
	}
	if err == nil {
		_ = control.SetWriteDeadline(time.Time{})
	}
	return n, err
}
