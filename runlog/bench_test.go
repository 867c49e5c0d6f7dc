package runlog_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logclient"
)

var line = strings.Repeat("x", 63) + "\n"

func BenchmarkAttemptWithoutOutput(b *testing.B) {
	store, _ := openStore(b, runlog.Config{})
	handler := store.Middleware(func(context.Context, *shardjob.Shard) error { return nil })
	b.ReportAllocs()
	for b.Loop() {
		_ = handler(b.Context(), &shardjob.Shard{Job: "job"})
	}
}

// BenchmarkFullStore works on a store that is at its limit of files.
func BenchmarkFullStore(b *testing.B) {
	for _, logs := range []int{5000, 50_000} {
		b.Run(fmt.Sprint("logs=", logs), func(b *testing.B) {
			store, dir := openStore(b, runlog.Config{MaxFiles: logs})
			item, run := 0, ""
			for ; item < logs; item++ {
				run = writeLog(store, item, line)
			}
			b.Run("write-and-prune", func(b *testing.B) {
				for ; b.Loop(); item++ {
					run = writeLog(store, item, line)
				}
			})
			b.Run("read", func(b *testing.B) { measureRead(b, store, run) })
			b.Run("open", func(b *testing.B) {
				for b.Loop() {
					must(runlog.Open(runlog.Config{Dir: dir})).Close()
				}
			})
		})
	}
}

// BenchmarkLongLog writes a log line by line.
func BenchmarkLongLog(b *testing.B) {
	for _, mib := range []int{1, 10} {
		store, _ := openStore(b, runlog.Config{MaxSize: 11 << 20, MaxFiles: 1})
		s := newShard(0, io.Discard)
		fill := func() {
			runAttempt(store, s, func(out io.Writer) {
				for range mib << 20 / len(line) {
					must(io.WriteString(out, line))
				}
			})
		}
		fill()
		b.Run(fmt.Sprintf("MiB=%d/read", mib), func(b *testing.B) { measureRead(b, store, s.RunID()) })
		b.Run(fmt.Sprintf("MiB=%d/write", mib), func(b *testing.B) {
			for b.Loop() {
				fill()
			}
		})
	}
}

// measureRead finds a run's log and reads it, over HTTP.
func measureRead(b *testing.B, store *runlog.Store, run string) {
	client := serveLogs(b, store)
	for b.Loop() {
		log := must(client.Attempts(b.Context(), run))[0]
		body := must(client.Open(b.Context(), run, log.ID, logclient.Options{}))
		if n := must(io.Copy(io.Discard, body)); n != log.Size {
			b.Fatalf("read %d of %d bytes", n, log.Size)
		}
		body.Close()
	}
}
