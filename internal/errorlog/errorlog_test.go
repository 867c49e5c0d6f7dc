package errorlog

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestLimiterAdmitsEachKeyOncePerInterval(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var limiter Limiter
		for range 2 {
			admitted := ""
			for _, key := range []string{"a", "a", "b", "a", "c"} {
				if limiter.Allow(key, time.Minute, 2) {
					admitted += key
				}
			}
			if admitted != "ab" {
				t.Errorf("got the keys %q, want %q", admitted, "ab")
			}
			time.Sleep(time.Minute + time.Second)
		}
	})
}

func TestReporterLogsOnceAMinuteAndOnRecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var output strings.Builder
		reporter := Reporter{Log: slog.New(slog.NewTextHandler(&output, nil)), Message: "cannot read"}
		for i, step := range []struct {
			delay time.Duration
			err   error
			want  string
		}{
			{0, nil, ""},
			{0, errors.New("first"), `msg="cannot read; retrying" error=first`},
			{time.Second, errors.New("second"), ""},
			{time.Minute, errors.New("third"), "error=third"},
			{0, nil, `msg="resolved: cannot read"`},
			{0, nil, ""},
			{0, errors.New("fourth"), "error=fourth"},
		} {
			time.Sleep(step.delay)
			output.Reset()
			reporter.Report(step.err)
			if got := output.String(); !strings.Contains(got, step.want) || (got == "") != (step.want == "") {
				t.Errorf("step %d: got the log %q, want %q", i, got, step.want)
			}
		}
	})
}
