package runlog

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/runlog/internal/logname"
)

const (
	maxTailBytes     = 64 << 10
	logFullMarker    = "\n[the log is full; its end follows when the attempt ends]\n"
	truncationMarker = "[%d bytes cut]\n"
	markerBytes      = int64(len(logFullMarker) + len(truncationMarker) + 20)
)

type logKey struct{}

// Middleware gives each attempt a log. It is a [shardjob.Middleware]. The Shard's logger also still writes to the
// instance's logger. A write error of the log never fails the attempt.
func (s *Store) Middleware(next shardjob.Handler) shardjob.Handler {
	return func(ctx context.Context, shard *shardjob.Shard) error {
		log := &attemptLog{store: s, shard: shard, logger: shard.Logger(), started: time.Now()}
		defer log.finish()
		fileHandler := slog.NewTextHandler(log, &slog.HandlerOptions{Level: s.config.Level})
		shard.SetLogger(slog.New(slog.NewMultiHandler(log.logger.Handler(), fileHandler)))
		return next(context.WithValue(ctx, logKey{}, log), shard)
	}
}

// attemptLog writes one attempt's file. The file is append-only, so that a reader can follow it: once it is full,
// the newest output is buffered until the attempt ends. A continuous attempt may never end, so it rotates its file.
type attemptLog struct {
	store   *Store
	shard   *shardjob.Shard
	logger  *slog.Logger // the instance's, which does not write to this log
	started time.Time

	mu        sync.Mutex
	entry     *entry
	previous  *entry   // of the last rotation
	file      *os.File // nil before the first output
	remaining int64    // bytes that may still be written directly to the file
	overflow  int64    // bytes received after the file was full
	tail      []byte   // at least the last tailSize bytes of the overflow
	stopped   bool     // by the attempt's end or an error
	failing   bool     // the last write of a continuous attempt failed
}

func (l *attemptLog) tailSize() int { return int(min(maxTailBytes, l.store.config.MaxSize/4)) }

// Write never fails.
func (l *attemptLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case len(p) == 0 || l.stopped:
	case l.shard.Continuous: // an error may have ended by the next write
		err := l.writeWithRotation(p)
		if err != nil && !l.failing {
			l.logger.Warn("a part of the attempt's log is lost", "error", err)
		}
		l.failing = err != nil
	default:
		if err := l.write(p); err != nil {
			l.stopped = true
			l.logger.Warn("the rest of the attempt's log is lost", "error", err)
		}
	}
	return len(p), nil
}

// writeWithRotation starts a new file if p does not fit in the current one. Only the last two files are kept, so that
// the attempt does not evict the logs of other jobs.
func (l *attemptLog) writeWithRotation(p []byte) (err error) {
	p = getSuffix(p, int(l.store.config.MaxSize))
	size := int64(len(p))
	if l.file != nil && (size > l.remaining || !l.store.reserve(l.entry, size)) {
		err = l.file.Close()
		l.store.recordWrite(l.entry, 0, true)
		l.store.remove(l.previous)
		l.file, l.previous, l.started = nil, l.entry, l.started.Add(max(time.Since(l.started), 1)) // started is part of the file's name
	}
	if l.file == nil {
		if err := l.createFile(size, l.store.config.MaxSize); err != nil {
			return err
		}
	}
	written, writeErr := l.file.Write(p)
	l.remaining -= size
	l.store.recordWrite(l.entry, written, false)
	return cmp.Or(err, writeErr)
}

// createFile reserves that many bytes of the store for a new file, to which remaining bytes may be written directly.
func (l *attemptLog) createFile(reserved, remaining int64) (err error) {
	l.entry = &entry{Name: logname.Name{RunKey: logname.FormatRunKey(l.shard.RunID()), Attempt: l.shard.Attempt, Started: l.started}, reserved: reserved}
	l.remaining = remaining
	l.file, err = l.store.createFile(l.entry)
	return err
}

func (l *attemptLog) write(p []byte) error {
	if l.file == nil {
		tailReserve := int64(l.tailSize()) + markerBytes
		if err := l.createFile(tailReserve, l.store.config.MaxSize-tailReserve); err != nil {
			return err
		}
	}
	if l.overflow == 0 {
		n := min(int64(len(p)), l.remaining)
		if !l.store.reserve(l.entry, n) {
			n = 0
		}
		head := p[:n]
		if p, l.remaining = p[n:], l.remaining-n; len(p) > 0 {
			head = slices.Concat(head, []byte(logFullMarker))
		}
		written, err := l.file.Write(head)
		l.store.recordWrite(l.entry, written, false)
		if err != nil {
			return err
		}
	}
	l.overflow += int64(len(p))
	l.tail = append(l.tail, getSuffix(p, l.tailSize())...)
	if len(l.tail) > 2*l.tailSize() {
		l.tail = append(l.tail[:0], getSuffix(l.tail, l.tailSize())...)
	}
	return nil
}

func getSuffix(data []byte, n int) []byte { return data[max(0, len(data)-n):] }

func (l *attemptLog) finish() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopped = true
	if l.file == nil {
		return
	}
	var written int
	var err error
	if tail := getSuffix(l.tail, l.tailSize()); l.overflow > 0 {
		written, err = fmt.Fprintf(l.file, truncationMarker+"%s", l.overflow-int64(len(tail)), tail)
	}
	if err := cmp.Or(err, l.file.Close()); err != nil {
		l.logger.Warn("the end of the attempt's log is lost", "error", err)
	}
	l.tail = nil
	l.store.recordWrite(l.entry, written, true)
}
