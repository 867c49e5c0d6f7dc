package logqueue

import (
	"fmt"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// output is an io.Writer whose writes wait for unblocked to be closed, and then take writeDuration.
type output struct {
	unblocked     chan struct{}
	writeDuration time.Duration
	text          strings.Builder
}

func (o *output) Write(data []byte) (int, error) {
	<-o.unblocked
	time.Sleep(o.writeDuration)
	return o.text.Write(data)
}

func newLogger(writeDuration time.Duration) (*slog.Logger, *output) {
	out := &output{unblocked: make(chan struct{}), writeDuration: writeDuration}
	return Wrap(slog.New(slog.NewTextHandler(out, nil))), out
}

var droppedCountPattern = regexp.MustCompile(`dropped_count=(\d+)`)

func countDropped(text string) (total int) {
	for _, match := range droppedCountPattern.FindAllStringSubmatch(text, -1) {
		count, _ := strconv.Atoi(match[1])
		total += count
	}
	return total
}

func TestAWorkingOutputGetsEveryRecordBeforeTheCallReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		logger, out := newLogger(time.Millisecond)
		close(out.unblocked)
		const callerCount, recordCount = 100, 20 // four times maxBacklogBytes
		var callers sync.WaitGroup
		for range callerCount {
			callers.Go(func() {
				for range recordCount {
					logger.With("job", "report").Info(strings.Repeat("x", 8<<10))
				}
			})
		}
		callers.Wait()
		if got := strings.Count(out.text.String(), "job=report"); got != callerCount*recordCount {
			t.Errorf("got %d records, want %d", got, callerCount*recordCount)
		}
	})
}

func TestABlockedOutputDelaysOneCallAndKeepsABoundedBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		logger, out := newLogger(0)
		const recordCount = 5000
		start, mutable := time.Now(), map[string]int{}
		logger.Info("first")
		for i := range recordCount {
			mutable["index"] = i
			logger.Info(strings.Repeat("x", 4<<10), slog.Group("state", "values", mutable))
		}
		if got := time.Since(start); got != 2*writeTimeout {
			t.Errorf("the calls took %v, want %v", got, 2*writeTimeout)
		}
		if Flush(logger); CheckOutput(logger) == nil {
			t.Error("CheckOutput does not report the blocked output")
		}

		close(out.unblocked)
		Flush(logger)
		text := out.text.String()
		writtenCount := strings.Count(text, "state.values")
		if len(text) > maxBacklogBytes || writtenCount == 0 || writtenCount+countDropped(text) != recordCount {
			t.Errorf("got %d bytes, %d written and %d dropped records of %d", len(text), writtenCount, countDropped(text), recordCount)
		}
		for i, line := range strings.Split(text, "\n")[1 : 1+writtenCount] {
			if want := fmt.Sprintf("map[index:%d]", i); !strings.HasSuffix(line, want) {
				t.Fatalf("record %d does not end in %s, its value at the time of the call", i, want)
			}
		}
		if err := CheckOutput(logger); err != nil {
			t.Errorf("got %v after the output was unblocked", err)
		}
	})
}

func TestASlowOutputReportsDroppedRecordsWhileItIsBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		logger, out := newLogger(3 * writeTimeout)
		close(out.unblocked)
		const recordCount = 1000
		for range recordCount {
			logger.Info("record", "line", strings.Repeat("x", 64<<10))
			time.Sleep(writeTimeout)
		}
		for CheckOutput(logger) != nil {
			Flush(logger)
		}
		text := out.text.String()
		if got := strings.Count(text, "msg=record") + countDropped(text); got != recordCount || strings.Count(text, "dropped_count") < 2 {
			t.Errorf("got %d of %d records written or reported, in %d reports", got, recordCount, strings.Count(text, "dropped_count"))
		}
	})
}
