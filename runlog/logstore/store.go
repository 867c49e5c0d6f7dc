// Package logstore reads and writes logs that outlive their instance: those in a store that a namespace's instances
// share, and those in a stopped instance's log directory. Set a [Store] as runlog's Config.Shared to upload to it.
package logstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/runlog/internal/logname"
	"github.com/shardjob/shardjob/runlog/logclient"
)

// Backend stores objects under slash-separated keys. [Directory] and package s3store implement it. Its methods are
// called concurrently, and its errors are logged, so they must contain no secret.
type Backend interface {
	// Put atomically creates or replaces an object with the size bytes of body.
	Put(ctx context.Context, key string, body io.Reader, size int64) error
	// Open reads an object from offset, which is below its size. For a missing one it returns [fs.ErrNotExist].
	Open(ctx context.Context, key string, offset int64) (io.ReadCloser, error)
	// List yields the objects whose keys start with prefix, in any order. An error ends the sequence.
	List(ctx context.Context, prefix string) iter.Seq2[Object, error]
	// Delete removes an object. A missing one is no error.
	Delete(ctx context.Context, key string) error
}

// Object describes one object of a [Backend].
type Object struct {
	Key      string
	Size     int64
	Modified time.Time
}

const (
	completeSuffix = ".log"
	partialSuffix  = ".partial"
)

// Log describes one stored log. Partial is set for a copy that was uploaded while its attempt ran.
type Log struct {
	logclient.Attempt
	// RunKey is derived from the run's id, and is the same for all its logs.
	RunKey   string
	Modified time.Time
}

// Store is one namespace's logs. It is a [logclient.Source], and safe for concurrent use.
type Store struct {
	backend Backend
	// A log's key is prefix, its RunKey, separator, its ID and a suffix.
	prefix, separator string
}

// New returns the logs of namespace in backend. Namespaces can share a backend.
func New(backend Backend, namespace string) (*Store, error) {
	if backend == nil {
		return nil, errors.New("logstore: the backend is nil")
	}
	if err := record.CheckName(namespace); err != nil {
		return nil, fmt.Errorf("logstore: the namespace %w", err)
	}
	if strings.Trim(namespace, ".") == "" {
		return nil, fmt.Errorf("logstore: the namespace %q is not a valid directory name", namespace)
	}
	return &Store{backend: backend, prefix: namespace + "/", separator: "/"}, nil
}

// NewLocal returns the logs in an instance's own log directory, which is runlog's Config.Dir.
func NewLocal(directory string) *Store { return &Store{backend: Directory(directory), separator: "."} }

func (s *Store) formatKey(log Log) string {
	suffix := completeSuffix
	if log.Partial {
		suffix = partialSuffix
	}
	return s.prefix + log.RunKey + s.separator + log.ID + suffix
}

// parseObject returns false for an object that is no log.
func (s *Store) parseObject(object Object) (Log, bool) {
	text, isPartial := strings.CutSuffix(strings.TrimPrefix(object.Key, s.prefix), partialSuffix)
	name, ok := logname.Parse(strings.TrimSuffix(text, completeSuffix))
	log := Log{RunKey: name.RunKey, Modified: object.Modified, Attempt: logclient.Attempt{
		ID: name.ID(), Number: name.Attempt, Started: name.Started.UTC(), Size: object.Size, Partial: isPartial,
	}}
	return log, ok && s.formatKey(log) == object.Key
}

// List returns all logs, oldest first. A log can have both a partial and a complete copy.
func (s *Store) List(ctx context.Context) ([]Log, error) { return s.listCopies(ctx, "") }

func (s *Store) listCopies(ctx context.Context, runKeyPrefix string) (logs []Log, err error) {
	for object, err := range s.backend.List(ctx, s.prefix+runKeyPrefix) {
		if err != nil {
			return nil, err
		}
		if log, ok := s.parseObject(object); ok {
			logs = append(logs, log)
		}
	}
	slices.SortFunc(logs, func(a, b Log) int { // completeSuffix sorts before partialSuffix
		if order := a.Started.Compare(b.Started); order != 0 {
			return order
		}
		return cmp.Compare(s.formatKey(a), s.formatKey(b))
	})
	return logs, nil
}

// listDistinct omits the partial copy of a log that has a complete one.
func (s *Store) listDistinct(ctx context.Context, runKeyPrefix string) ([]Log, error) {
	logs, err := s.listCopies(ctx, runKeyPrefix)
	return slices.CompactFunc(logs, func(a, b Log) bool { return a.RunKey == b.RunKey && a.ID == b.ID }), err
}

// Attempts implements [logclient.Source].
func (s *Store) Attempts(ctx context.Context, runID string) (attempts []logclient.Attempt, err error) {
	logs, err := s.listDistinct(ctx, logname.FormatRunKey(runID)+s.separator)
	for _, log := range logs {
		attempts = append(attempts, log.Attempt)
	}
	return attempts, err
}

// Open implements [logclient.Source]. It ignores options.Follow.
func (s *Store) Open(ctx context.Context, runID, attemptID string, options logclient.Options) (io.ReadCloser, error) {
	logs, err := s.listDistinct(ctx, logname.FormatRunKey(runID)+s.separator)
	i := slices.IndexFunc(logs, func(log Log) bool { return log.ID == attemptID })
	if i < 0 {
		return nil, cmp.Or(err, logclient.ErrNotFound)
	}
	return s.OpenLog(ctx, logs[i], options.Offset)
}

// OpenLog reads a listed log from offset. A negative offset counts from the end.
func (s *Store) OpenLog(ctx context.Context, log Log, offset int64) (io.ReadCloser, error) {
	if offset < 0 {
		offset = max(0, log.Size+offset)
	}
	if offset >= log.Size {
		return io.NopCloser(strings.NewReader("")), nil
	}
	body, err := s.backend.Open(ctx, s.formatKey(log), offset)
	if errors.Is(err, fs.ErrNotExist) && log.Partial { // the complete copy may have replaced it
		log.Partial = false
		body, err = s.backend.Open(ctx, s.formatKey(log), offset)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, logclient.ErrNotFound
	}
	return body, err
}

// Put stores the log.Size bytes of body as log.
func (s *Store) Put(ctx context.Context, log Log, body io.Reader) error {
	return s.backend.Put(ctx, s.formatKey(log), body, log.Size)
}

// Delete removes one copy of a log.
func (s *Store) Delete(ctx context.Context, log Log) error {
	return s.backend.Delete(ctx, s.formatKey(log))
}
