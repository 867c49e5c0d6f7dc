package runlog_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logstore"
)

// memoryBackend has modification times from the clock of synctest. Its Open is not implemented.
type memoryBackend struct {
	logstore.Backend

	mu       sync.Mutex
	objects  map[string]logstore.Object
	contents map[string]string
	putCount int
	// fault is called by Put and List, unless it is nil.
	fault func(context.Context) error
}

func newMemoryBackend() *memoryBackend {
	return &memoryBackend{objects: map[string]logstore.Object{}, contents: map[string]string{}}
}

func (b *memoryBackend) setFault(fault func(context.Context) error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fault = fault
}

func (b *memoryBackend) callFault(ctx context.Context) error {
	b.mu.Lock()
	fault := b.fault
	b.mu.Unlock()
	if fault == nil {
		return nil
	}
	return fault(ctx)
}

func (b *memoryBackend) Put(ctx context.Context, key string, body io.Reader, size int64) error {
	if err := b.callFault(ctx); err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.putCount++
	b.objects[key], b.contents[key] = logstore.Object{Key: key, Size: size, Modified: time.Now()}, string(must(io.ReadAll(body)))
	return nil
}

func (b *memoryBackend) List(ctx context.Context, _ string) iter.Seq2[logstore.Object, error] {
	return func(yield func(logstore.Object, error) bool) {
		if err := b.callFault(ctx); err != nil {
			yield(logstore.Object{}, err)
			return
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		for _, object := range b.objects {
			if !yield(object, nil) {
				return
			}
		}
	}
}

func (b *memoryBackend) Delete(_ context.Context, key string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.objects, key)
	delete(b.contents, key)
	return nil
}

// requireContents checks the sorted contents of the objects, a minute later.
func (b *memoryBackend) requireContents(t *testing.T, want ...string) {
	t.Helper()
	time.Sleep(time.Minute)
	synctest.Wait()
	b.mu.Lock()
	defer b.mu.Unlock()
	if got := slices.Sorted(maps.Values(b.contents)); !slices.Equal(got, want) {
		t.Fatalf("the shared store has %q, want %q", got, want)
	}
}

func (b *memoryBackend) openStore(t *testing.T, config runlog.Config) (*runlog.Store, string) {
	config.Shared, config.Logger = must(logstore.New(b, "billing")), slog.New(slog.DiscardHandler)
	return openStore(t, config)
}

func failRequest(context.Context) error { return errors.New("the store is unavailable") }

func blockRequest(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestUploadsAreRetriedAndDelayNoAttempt(t *testing.T) {
	t.Parallel()
	for _, fault := range []func(context.Context) error{failRequest, blockRequest} {
		synctest.Test(t, func(t *testing.T) {
			backend, start := newMemoryBackend(), time.Now()
			backend.setFault(fault)
			store, _ := backend.openStore(t, runlog.Config{MaxFiles: 2})
			for item := range 9 {
				writeLog(store, item, fmt.Sprint(item))
			}
			if elapsed := time.Since(start); elapsed != 0 {
				t.Errorf("the attempts took %v", elapsed)
			}
			backend.requireContents(t)
			backend.setFault(nil)
			backend.requireContents(t, "7", "8")
		})
	}
}

func TestUploadsResumeInTheNextProcess(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		backend := newMemoryBackend()
		first, dir := backend.openStore(t, runlog.Config{})
		writeLog(first, 0, "a")
		runAttempt(first, newShard(1, io.Discard), func(out io.Writer) {
			fmt.Fprint(out, "b")
			backend.requireContents(t, "a", "b")
			backend.setFault(blockRequest)
			fmt.Fprint(out, " end")
		})
		writeLog(first, 2, "c")
		start := time.Now()
		if first.Close(); time.Since(start) != 5*time.Second {
			t.Errorf("Close took %v, want 5s", time.Since(start))
		}
		backend.requireContents(t, "a", "b")
		backend.setFault(nil)
		second, _ := backend.openStore(t, runlog.Config{Dir: dir})
		backend.requireContents(t, "a", "b end", "c")
		writeLog(second, 3, "d")
		second.Close()
		backend.requireContents(t, "a", "b end", "c", "d")
		if backend.putCount != 5 {
			t.Errorf("got %d uploads, want one for each log and one partial copy", backend.putCount)
		}
	})
}

func TestRetentionCoversTheLogsOfStoppedInstances(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		backend, config := newMemoryBackend(), runlog.Config{MaxTotal: 4096, MaxFiles: 3}
		stopped, dir := backend.openStore(t, config)
		for item, text := range []string{"a", "b", "c"} {
			writeLog(stopped, item, text)
			path := must(filepath.Glob(filepath.Join(dir, "*.log")))[item]
			must(0, os.Chtimes(path, time.Time{}, time.Now())) // the file system does not use the fake clock
			time.Sleep(time.Second)
		}
		stopped.Close()
		live, _ := backend.openStore(t, config)
		writeLog(live, 3, "d")
		backend.requireContents(t, "b", "c", "d")

		config.Dir = dir
		restarted, _ := backend.openStore(t, config)
		if backend.requireContents(t, "b", "c", "d"); backend.putCount != 4 {
			t.Errorf("got %d uploads, want no second one of the expired log", backend.putCount)
		}
		large := strings.Repeat("x", 2500)
		writeLog(restarted, 4, "e"+large)
		restarted.Close()
		time.Sleep(time.Second)
		writeLog(live, 5, "f"+large)
		backend.requireContents(t, "f"+large)
		time.Sleep(15 * 24 * time.Hour)
		backend.requireContents(t)
	})
}

func TestRetentionKeepsTheLogThatEndedLast(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		backend, config := newMemoryBackend(), runlog.Config{MaxFiles: 2}
		slow, _ := backend.openStore(t, config)
		fast, _ := backend.openStore(t, config)
		runAttempt(slow, newShard(0, io.Discard), func(out io.Writer) {
			for item, text := range []string{"a", "b"} {
				time.Sleep(time.Minute)
				writeLog(fast, 1+item, text)
			}
			time.Sleep(time.Minute)
			fmt.Fprint(out, "long")
		})
		time.Sleep(2 * time.Hour)
		backend.requireContents(t, "b", "long")
	})
}

func TestRotationDeletesSharedCopies(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		backend := newMemoryBackend()
		store, _ := backend.openStore(t, runlog.Config{MaxSize: 1024})
		s := newShard(0, io.Discard)
		s.Continuous = true
		runAttempt(store, s, func(out io.Writer) {
			for _, letter := range []string{"a", "b", "c", "d"} {
				fmt.Fprint(out, strings.Repeat(letter, 1000))
				time.Sleep(time.Minute)
			}
			backend.requireContents(t, strings.Repeat("c", 1000), strings.Repeat("d", 1000))
		})
	})
}
