package standalone

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"

	etcdmembership "go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.uber.org/zap/zapcore"
)

// errorLogCore is a zap core that forwards etcd's errors to slog and drops lower levels.
type errorLogCore struct{ logger *slog.Logger }

func (errorLogCore) Enabled(level zapcore.Level) bool { return level >= zapcore.ErrorLevel }

func (errorLogCore) Sync() error { return nil }

func (l errorLogCore) With(fields []zapcore.Field) zapcore.Core {
	return errorLogCore{logger: l.logger.With(convertFields(fields)...)}
}

func (l errorLogCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !l.Enabled(entry.Level) {
		return checked
	}
	return checked.AddCore(entry, l)
}

func (l errorLogCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	if !slices.ContainsFunc(fields, isBenignError) {
		l.logger.Error("standalone etcd: "+entry.Message, convertFields(fields)...)
	}
	return nil
}

// isBenignError matches the errors of two races that a retry resolves. In a new data directory, etcd may try to record
// its storage version before its first commit. And of two members that join at once, one has to wait.
func isBenignError(field zapcore.Field) bool {
	err, ok := field.Interface.(error)
	return ok && (err.Error() == "cannot detect storage schema version: missing term information" || errors.Is(err, etcdmembership.ErrTooManyLearners))
}

func convertFields(fields []zapcore.Field) []any {
	encoder := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(encoder)
	}
	var list []any
	for _, key := range slices.Sorted(maps.Keys(encoder.Fields)) {
		list = append(list, slog.Any(key, encoder.Fields[key]))
	}
	return list
}

// fatalHook handles etcd's Panic and Fatal log entries, after which the logging goroutine must not
// continue. A full disk is reported as such. Any other cause panics.
type fatalHook struct {
	dataDirectory string
	// startErrors receives the error while Start is in progress. started is closed once etcd has started.
	startErrors chan error
	started     chan struct{}
}

func newFatalHook(dataDirectory string) *fatalHook {
	return &fatalHook{dataDirectory: dataDirectory, startErrors: make(chan error), started: make(chan struct{})}
}

// OnWrite implements [zapcore.CheckWriteHook].
func (h *fatalHook) OnWrite(entry *zapcore.CheckedEntry, fields []zapcore.Field) {
	err := newDiskFullError(h.dataDirectory, fmt.Sprint(entry.Message, convertFields(fields)))
	if err == nil {
		panic(entry.Message)
	}
	select {
	case h.startErrors <- err:
		select {} // unwinding would run etcd's deferred writes on a half-written state
	case <-h.started:
		// etcd cannot resume or close after a failed write. The next start replays its write-ahead log.
		fmt.Fprintln(os.Stderr, "standalone etcd: exiting:", err)
		os.Exit(1)
	}
}

// newDiskFullError returns nil unless etcd's message reports a full disk or disk quota. It matches
// text, because etcd and bbolt do not wrap every system error.
func newDiskFullError(dataDirectory, message string) error {
	for _, errno := range []syscall.Errno{syscall.ENOSPC, syscall.EDQUOT} {
		if strings.Contains(message, errno.Error()) {
			return fmt.Errorf("data directory %q: %w; free space on its disk and start again (etcd needs at least 150 MB)", dataDirectory, errno)
		}
	}
	return nil
}
