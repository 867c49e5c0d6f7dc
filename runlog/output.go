package runlog

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"sync"
	"time"

	"github.com/shardjob/shardjob"
)

// Limits on what one Output sends to the instance's logger.
const (
	maxLineBytes  = 8 << 10
	maxLineCount  = 10_000
	maxTotalBytes = 1 << 20
	// maxLogTimeAfterCancel keeps a slow logger from delaying the end of a cancelled attempt.
	maxLogTimeAfterCancel = time.Second
	// continuousLimitInterval is the time to which maxLineCount and maxTotalBytes apply in a continuous attempt.
	continuousLimitInterval = time.Minute
)

// Output returns the writer for an attempt's raw output, such as a command's. It writes to the attempt's file or,
// with no [Store], line by line to the Shard's logger. It is safe for concurrent use and never fails. Close it
// before the handler returns.
func Output(ctx context.Context, s *shardjob.Shard) io.WriteCloser {
	o := &output{ctx: ctx, file: io.Discard, logger: s.Logger(), continuous: s.Continuous, countedSince: time.Now()}
	if log, stored := ctx.Value(logKey{}).(*attemptLog); stored {
		if o.file, o.logger = log, nil; log.store.config.Echo {
			o.logger = log.logger
		}
	}
	return o
}

type output struct {
	ctx        context.Context // the attempt's
	file       io.Writer
	continuous bool

	mu                    sync.Mutex
	logger                *slog.Logger // nil if it gets no lines
	line                  []byte
	truncated             bool // line exceeded maxLineBytes
	lineCount, totalBytes int
	countedSince          time.Time
	omitting              bool // a limit has been exceeded
	logTimeAfterCancel    time.Duration
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.continuous && time.Since(o.countedSince) >= continuousLimitInterval {
		o.lineCount, o.totalBytes, o.countedSince, o.omitting = 0, 0, time.Now(), false
	}
	for rest := p; len(rest) > 0 && o.logger != nil && !o.omitting; {
		part, after, isComplete := bytes.Cut(rest, []byte("\n"))
		n := min(len(part), maxLineBytes-len(o.line))
		o.line, o.truncated, rest = append(o.line, part[:n]...), o.truncated || n < len(part), after
		if isComplete {
			o.logLine()
		}
	}
	return o.file.Write(p)
}

func (o *output) Close() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.line) > 0 {
		o.logLine()
	}
	return nil
}

func (o *output) logLine() {
	if o.lineCount, o.totalBytes = o.lineCount+1, o.totalBytes+len(o.line); o.lineCount > maxLineCount || o.totalBytes > maxTotalBytes || o.logTimeAfterCancel > maxLogTimeAfterCancel {
		if o.continuous {
			o.logger.Warn("the attempt's output is omitted from this log for up to a minute")
		} else {
			o.logger.Warn("the rest of the attempt's output is omitted from this log")
		}
		o.omitting, o.line, o.truncated = true, o.line[:0], false
		return
	}
	line := string(bytes.TrimSuffix(o.line, []byte("\r")))
	if o.truncated {
		line += " [line cut]"
	}
	start := time.Now()
	if o.logger.Info("output", "line", line); o.ctx.Err() != nil {
		o.logTimeAfterCancel += time.Since(start)
	}
	o.line, o.truncated = o.line[:0], false
}
