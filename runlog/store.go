// Package runlog keeps one log file for each attempt that has output, and serves the files.
//
// Put [Store.Middleware] in [shardjob.Config.Middleware]. The file then gets what the handler
// writes to [shardjob.Shard.Logger] and to [Output]. To read logs from another machine, serve
// [Store.Handler] and publish its address in [shardjob.Config.LogURL]. To read them after
// the instance has stopped, set [Config.Shared].
package runlog

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/runlog/internal/logname"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/runlog/logstore"
)

// Config configures a [Store]. Only Dir is required.
type Config struct {
	// Dir is the log directory, which is created if it is missing. Give each process its own.
	Dir string `yaml:"dir,omitempty"`
	// MaxSize is the maximum size of one file in bytes. A longer log keeps its start and its end. Zero: 10 MiB, or
	// MaxTotal if that is less.
	MaxSize int64 `yaml:"max_size,omitempty"`
	// MaxTotal limits the total size in bytes, and MaxFiles the number of files. The oldest are deleted first. Zero:
	// 1 GiB and 50,000.
	MaxTotal int64 `yaml:"max_total,omitempty"`
	MaxFiles int   `yaml:"max_files,omitempty"`
	// MaxAge is how long a file is kept after its attempt. Zero: 14 days.
	MaxAge time.Duration `yaml:"max_age,omitempty"`
	// Echo also sends each line of [Output] to the instance's logger.
	Echo bool `yaml:"echo,omitempty"`
	// Level is the lowest level of the Shard's logger that reaches the file. Nil: info.
	Level slog.Leveler `yaml:"-"`
	// Shared gets a copy of each log, in the background. MaxTotal, MaxFiles and MaxAge also apply to it, for all
	// instances together. Nil: the logs are only in Dir.
	Shared *logstore.Store `yaml:"-"`
	// Logger logs failed uploads and deletions. Nil: [slog.Default].
	Logger *slog.Logger `yaml:"-"`
}

const minSize = 1 << 10

// Validate returns all errors in the config, joined.
func (c Config) Validate() error {
	c = c.withDefaults()
	var errs []error
	if c.Dir == "" {
		errs = append(errs, errors.New("the log directory is missing; set Dir"))
	}
	if c.MaxSize < minSize {
		errs = append(errs, fmt.Errorf("the size limit of a log is %d bytes, and the minimum is %d", c.MaxSize, minSize))
	}
	if c.MaxTotal < c.MaxSize {
		errs = append(errs, fmt.Errorf("the total size limit, %d bytes, is below the size limit of one log, %d", c.MaxTotal, c.MaxSize))
	}
	if c.MaxFiles < 0 || c.MaxAge < 0 {
		errs = append(errs, errors.New("the limits on the number and the age of logs cannot be negative"))
	}
	return errors.Join(errs...)
}

func (c Config) withDefaults() Config {
	c.MaxTotal = cmp.Or(c.MaxTotal, 1<<30)
	c.MaxSize = cmp.Or(c.MaxSize, min(10<<20, c.MaxTotal))
	c.MaxFiles = cmp.Or(c.MaxFiles, 50_000)
	c.MaxAge = cmp.Or(c.MaxAge, 14*24*time.Hour)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c
}

// Store is a directory of logs. Its methods are safe for concurrent use.
type Store struct {
	config      Config
	closed      chan struct{} // closed when the sweeper has stopped
	stopSweeper func()
	uploader    *uploader // nil without Config.Shared
	closeOnce   sync.Once

	mu         sync.Mutex
	runs       map[string][]*entry // by run key, oldest first
	finished   list.List           // of *entry, by end time
	fileCount  int
	totalBytes int64
}

// entry is one file. Store.mu guards the fields after Name.
type entry struct {
	logname.Name

	size     int64
	reserved int64         // its part of Store.totalBytes: size and, while it runs, a reserve for the tail
	ended    time.Time     // zero while it runs
	changed  chan struct{} // created by watch, and closed by the next change
	element  *list.Element // in Store.finished, or nil
	upload   uploadState
}

func (e *entry) fileName() string { return e.RunKey + "." + e.ID() + ".log" }

// describe returns e as the shared store would list it.
func (e *entry) describe() logstore.Log {
	return logstore.Log{RunKey: e.RunKey, Modified: e.ended, Attempt: logclient.Attempt{
		ID: e.ID(), Number: e.Attempt, Started: e.Started.UTC(), Size: e.size, Partial: e.ended.IsZero(),
	}}
}

// Open indexes the logs in config.Dir and applies the limits to them. Close the store when done.
func Open(config Config) (*Store, error) {
	if err := config.Validate(); err != nil {
		return nil, fmt.Errorf("runlog: %w", err)
	}
	s := &Store{config: config.withDefaults(), closed: make(chan struct{}), runs: map[string][]*entry{}}
	if err := s.loadIndex(); err != nil {
		return nil, fmt.Errorf("runlog: %w", err)
	}
	s.enforceLimits()
	if config.Shared != nil {
		s.startUploader()
	}
	s.stopSweeper = background.Start(context.Background(), func(ctx context.Context) {
		defer close(s.closed)
		for backoff.Sleep(ctx, min(time.Minute, s.config.MaxAge)) {
			s.enforceLimits()
		}
	})
	return s, nil
}

// Close stops removing old logs and disconnects the clients that follow one. It deletes no file. It waits up to
// 5 s for pending uploads to Config.Shared.
func (s *Store) Close() {
	if s.stopSweeper(); s.uploader != nil {
		s.closeOnce.Do(s.uploader.close)
	}
}

func (s *Store) loadIndex() error {
	if err := os.MkdirAll(s.config.Dir, 0o700); err != nil {
		return err
	}
	files, err := os.ReadDir(s.config.Dir)
	if err != nil {
		return err
	}
	var entries []*entry
	for _, file := range files {
		text, isLog := strings.CutSuffix(file.Name(), ".log")
		name, ok := logname.Parse(text)
		if info, err := file.Info(); isLog && ok && err == nil && info.Mode().IsRegular() {
			entries = append(entries, &entry{Name: name, size: info.Size(), reserved: info.Size(), ended: info.ModTime()})
		}
	}
	slices.SortFunc(entries, func(a, b *entry) int { return cmp.Or(a.ended.Compare(b.ended), a.Started.Compare(b.Started)) })
	for _, e := range entries {
		s.addToIndex(e)
		e.element = s.finished.PushBack(e)
	}
	return nil
}

func (s *Store) path(e *entry) string { return filepath.Join(s.config.Dir, e.fileName()) }

func (s *Store) addToIndex(e *entry) {
	s.runs[e.RunKey] = append(s.runs[e.RunKey], e)
	s.fileCount++
	s.totalBytes += e.reserved
}

func (s *Store) enforceLimits() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.evictUntilFits(0, 0)
	for s.finished.Len() > 0 && time.Since(s.finished.Front().Value.(*entry).ended) >= s.config.MaxAge {
		s.removeOldest()
	}
}

// evictUntilFits removes finished logs until files more files and bytes more bytes fit, and reports success.
func (s *Store) evictUntilFits(files int, bytes int64) bool {
	for s.fileCount+files > s.config.MaxFiles || s.totalBytes+bytes > s.config.MaxTotal {
		if s.finished.Len() == 0 {
			return false
		}
		s.removeOldest()
	}
	return true
}

func (s *Store) removeOldest() { s.removeFinished(s.finished.Front().Value.(*entry)) }

// remove removes a finished log and its copy in the shared store. It is a no-op if e is nil or has been removed.
func (s *Store) remove(e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e != nil && e.element != nil {
		e.upload.isDiscarded = true
		s.removeFinished(e)
	}
}

func (s *Store) removeFinished(e *entry) {
	s.finished.Remove(e.element)
	e.element = nil
	if err := os.Remove(s.path(e)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.config.Logger.Warn("an old log cannot be removed", "error", err)
	}
	s.runs[e.RunKey] = slices.DeleteFunc(s.runs[e.RunKey], func(other *entry) bool { return other == e })
	if len(s.runs[e.RunKey]) == 0 {
		delete(s.runs, e.RunKey)
	}
	s.fileCount--
	s.totalBytes -= e.reserved
	if s.uploader != nil {
		s.uploader.handleRemoval(e)
	}
}

// createFile creates the file of a running attempt.
func (s *Store) createFile(e *entry) (*os.File, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.evictUntilFits(1, e.reserved) {
		return nil, errors.New("the logs of running attempts have reached MaxTotal or MaxFiles")
	}
	// A cleaner of temporary files may have deleted the directory.
	if err := os.MkdirAll(s.config.Dir, 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(s.path(e), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		if s.addToIndex(e); s.uploader != nil {
			s.uploader.running[e] = true
		}
	}
	return file, err
}

// reserve reports whether a running attempt may write n more bytes.
func (s *Store) reserve(e *entry, n int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.evictUntilFits(0, n) {
		return false
	}
	e.reserved += n
	s.totalBytes += n
	return true
}

// recordWrite adds n bytes to e's size and notifies followers. last marks the log as finished.
func (s *Store) recordWrite(e *entry, n int, last bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e.size += int64(n)
	if last {
		s.totalBytes += e.size - e.reserved
		e.reserved, e.ended = e.size, time.Now()
		if e.element = s.finished.PushBack(e); s.uploader != nil {
			delete(s.uploader.running, e)
			s.uploader.enqueue(e, true) // an alert may be waiting for it
		}
	}
	if e.changed != nil {
		close(e.changed)
		e.changed = nil
	}
}

// Attempts implements [logclient.Source] for the logs in Dir. It never fails.
func (s *Store) Attempts(_ context.Context, runID string) ([]logclient.Attempt, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	attempts := []logclient.Attempt{}
	for _, e := range s.runs[logname.FormatRunKey(runID)] {
		attempts = append(attempts, logclient.Attempt{
			ID: e.ID(), Number: e.Attempt, Started: e.Started.UTC(), Size: e.size, Running: e.ended.IsZero(),
		})
	}
	return attempts, nil
}

// Open implements [logclient.Source] for the logs in Dir. It ignores options.Follow.
func (s *Store) Open(ctx context.Context, runID, attemptID string, options logclient.Options) (io.ReadCloser, error) {
	e := s.findEntry(runID, attemptID)
	if e == nil {
		return nil, logclient.ErrNotFound
	}
	s.mu.Lock()
	log := e.describe()
	s.mu.Unlock()
	log.Partial = false // a local file has the same name while its attempt runs
	return logstore.NewLocal(s.config.Dir).OpenLog(ctx, log, options.Offset)
}

func (s *Store) findEntry(runID, id string) *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.runs[logname.FormatRunKey(runID)] {
		if e.ID() == id {
			return e
		}
	}
	return nil
}

// watch returns a log's size, and a channel for its next change, which is nil if it has ended.
func (s *Store) watch(e *entry) (int64, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if e.changed == nil && e.ended.IsZero() {
		e.changed = make(chan struct{})
	}
	return e.size, e.changed
}
