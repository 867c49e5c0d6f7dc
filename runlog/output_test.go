package runlog_test

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/runlog"
)

type slowWriter struct{ text strings.Builder }

func (w *slowWriter) Write(data []byte) (int, error) {
	time.Sleep(100 * time.Millisecond)
	return w.text.Write(data)
}

func TestASlowLoggerDoesNotDelayTheEndOfACancelledAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = 5 * time.Second
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		log, shard, start := &slowWriter{}, &shardjob.Shard{}, time.Now()
		shard.SetLogger(slog.New(slog.NewTextHandler(log, nil)))
		output := runlog.Output(ctx, shard)
		defer output.Close()
		if _, err := io.WriteString(output, strings.Repeat("line\n", 5000)); err != nil {
			t.Fatal(err)
		}
		if got := time.Since(start); got < timeout || got > timeout+2*time.Second || !strings.Contains(log.text.String(), "output is omitted") {
			t.Errorf("the write took %v on the fake clock, want about %v and a report of the cut", got, timeout)
		}
	})
}
