// Package logqueue keeps a blocked log output, such as a pipe that nobody reads, from blocking its callers.
//
// A call normally returns once its record is written, so order and backpressure are those of the wrapped
// handler. After one call has timed out, calls return at once and their records wait in a bounded backlog.
// Records beyond the bound are dropped and counted.
package logqueue

import (
	"context"
	"fmt"
	"log/slog"
)

// Wrap returns a logger that writes to logger through a queue. A logger that already does is returned unchanged.
func Wrap(logger *slog.Logger) *slog.Logger {
	if _, isWrapped := logger.Handler().(*handler); isWrapped {
		return logger
	}
	return slog.New(&handler{next: logger.Handler(), queue: &queue{root: logger.Handler()}})
}

// CheckOutput returns an error while the output of logger, which is from Wrap, is blocked or behind.
func CheckOutput(logger *slog.Logger) error { return logger.Handler().(*handler).queue.checkOutput() }

// Flush waits up to flushTimeout for the backlog of logger, which is from Wrap, to be written.
func Flush(logger *slog.Logger) { logger.Handler().(*handler).queue.flush() }

// handler is a slog.Handler. The handlers that are derived from it share its queue.
type handler struct {
	next  slog.Handler
	queue *queue
}

func (h *handler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.next.Enabled(ctx, level)
}

func (h *handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return &handler{h.next.WithAttrs(attrs), h.queue}
}

func (h *handler) WithGroup(name string) slog.Handler {
	return &handler{h.next.WithGroup(name), h.queue}
}

func (h *handler) Handle(ctx context.Context, record slog.Record) error {
	h.queue.write(&entry{ctx: ctx, handler: h.next, record: record})
	return nil
}

// snapshotRecord returns a copy of record that refers to no memory that its caller may change, and its approximate size.
func snapshotRecord(record slog.Record) (snapshot slog.Record, sizeBytes int) {
	const entryOverheadBytes = 512
	snapshot, sizeBytes = slog.NewRecord(record.Time, record.Level, record.Message, record.PC), entryOverheadBytes+len(record.Message)
	for attr := range record.Attrs {
		snapshot.AddAttrs(snapshotAttr(attr, &sizeBytes))
	}
	return snapshot, sizeBytes
}

// snapshotAttr replaces each value of kind Any with its text, and adds the attribute's size to sizeBytes.
func snapshotAttr(attr slog.Attr, sizeBytes *int) slog.Attr {
	const attrOverheadBytes = 40
	switch attr.Value = attr.Value.Resolve(); attr.Value.Kind() {
	case slog.KindGroup:
		var members []slog.Attr
		for _, member := range attr.Value.Group() {
			members = append(members, snapshotAttr(member, sizeBytes))
		}
		attr.Value = slog.GroupValue(members...)
	case slog.KindAny:
		attr.Value = slog.StringValue(fmt.Sprintf("%+v", attr.Value.Any()))
	}
	if *sizeBytes += attrOverheadBytes + len(attr.Key); attr.Value.Kind() == slog.KindString {
		*sizeBytes += len(attr.Value.String())
	}
	return attr
}
