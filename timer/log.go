package timer

import (
	"context"
	"log/slog"

	"github.com/shardjob/shardjob"
)

// attemptLogHandler adds an attempt's attributes only when they are used. Adding them in advance would double the CPU
// time of an attempt that logs nothing.
type attemptLogHandler struct {
	base  slog.Handler
	shard *shardjob.Shard
}

func (h *attemptLogHandler) buildHandler() slog.Handler {
	return h.base.WithAttrs([]slog.Attr{slog.String("timer", h.shard.ItemParameter), slog.Time("fire", h.shard.FireTime), slog.Int("attempt", h.shard.Attempt)})
}

func (h *attemptLogHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.base.Enabled(ctx, level)
}

func (h *attemptLogHandler) Handle(ctx context.Context, r slog.Record) error {
	return h.buildHandler().Handle(ctx, r)
}

func (h *attemptLogHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return h.buildHandler().WithAttrs(attrs)
}

func (h *attemptLogHandler) WithGroup(name string) slog.Handler {
	return h.buildHandler().WithGroup(name)
}
