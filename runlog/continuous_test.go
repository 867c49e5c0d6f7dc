package runlog_test

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob/runlog"
)

func TestAContinuousLogKeepsItsNewestLinesInTwoFiles(t *testing.T) {
	t.Parallel()
	for maxTotal, expectedFiles := range map[int64]int{1 << 20: 3, 1 << 10: 1} { // the second leaves room for one file
		store, directory := openStore(t, runlog.Config{MaxSize: 1 << 10, MaxTotal: maxTotal})
		writeLog(store, 1, "another attempt\n")
		s := newShard(0, io.Discard)
		s.Continuous = true
		runAttempt(store, s, func(out io.Writer) {
			fmt.Fprint(out, strings.Repeat("x", 5000))
			for line := range 1000 {
				fmt.Fprintf(out, "line %04d\n", line)
			}
			files := readLogFiles(directory)
			if len(files) != expectedFiles || !strings.Contains(strings.Join(files, ""), "line 0998\nline 0999\n") {
				t.Errorf("MaxTotal %d: while it runs, the files are %q", maxTotal, files)
			}
		})
		for _, attempt := range listLogs(t, store, s.RunID()) {
			if attempt.Running || attempt.Size > 1<<10 {
				t.Errorf("MaxTotal %d: after its end, it has the log %+v", maxTotal, attempt)
			}
		}
	}
}

func TestContinuousOutputReachesTheLoggerAgainAfterItsLimit(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		s := newShard(0, &log)
		s.Continuous = true
		out := runlog.Output(t.Context(), s)
		fmt.Fprint(out, strings.Repeat(strings.Repeat("x", 4000)+"\n", 300), "excess\n")
		time.Sleep(time.Minute)
		fmt.Fprint(out, "later\n")
		if text := log.String(); strings.Contains(text, "excess") || !strings.Contains(text, "omitted") || !strings.HasSuffix(text, "line=later\n") {
			t.Errorf("the log ends with %q", text[len(text)-300:])
		}
	})
}
