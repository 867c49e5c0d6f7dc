// Package processlock proves that a process and the commands that it started have ended.
//
// The process locks a file, and the watchdogs that kill its commands inherit the lock. So the lock is free only once
// nothing of that process can still run.
package processlock

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"

	"github.com/shardjob/shardjob/internal/backoff"
)

const pollInterval = 10 * time.Millisecond

var held atomic.Pointer[os.File]

// ListInheritedFiles returns the files that a watchdog must keep open until it has killed its command.
func ListInheritedFiles() []*os.File {
	if file := held.Load(); file != nil {
		return []*os.File{file}
	}
	return nil
}

// content is the value of a lock file.
type content[T any] struct {
	// FileID tells the file from a copy, whose lock proves nothing. It is empty if the system cannot.
	FileID string `json:"file_id"`
	Owner  T      `json:"owner"`
}

// Acquire creates and locks a new file in directory, which describes this process as owner. release removes the file;
// call it once all commands have ended.
func Acquire[T any](directory string, owner T) (release func(), err error) {
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return nil, err
	}
	lock, err := fileutil.LockFile(filepath.Join(directory, rand.Text()), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	held.Store(lock.File)
	release = func() {
		held.Store(nil)
		_, _ = lock.Close(), os.Remove(lock.Name()) // the next process removes a leftover
	}
	if err := json.NewEncoder(lock).Encode(content[T]{readFileID(lock.Name()), owner}); err != nil {
		release()
		return nil, err
	}
	return release, nil
}

// Predecessor is the lock file of an earlier process.
type Predecessor[T any] struct {
	// Owner is zero if the process crashed before it had written the file.
	Owner T
	// MayBeCopy is set unless the file is known to be the one that the process locked, since this system started.
	MayBeCopy bool
	path      string
}

// ListPredecessors returns the files in directory. Call it before Acquire, with exclusive use of directory.
func ListPredecessors[T any](directory string) (predecessors []Predecessor[T]) {
	entries, _ := os.ReadDir(directory) // without a proof, the caller waits as it would for any other process
	for _, entry := range entries {
		var stored content[T]
		path := filepath.Join(directory, entry.Name())
		if data, err := os.ReadFile(path); err != nil || json.Unmarshal(data, &stored) != nil {
			stored = content[T]{}
		}
		predecessors = append(predecessors, Predecessor[T]{stored.Owner, stored.FileID == "" || stored.FileID != readFileID(path), path})
	}
	return predecessors
}

// WaitUntilEnded blocks until the process and its commands have ended, and then removes its file.
func (p Predecessor[T]) WaitUntilEnded(ctx context.Context) error {
	for {
		lock, err := fileutil.TryLockFile(p.path, os.O_RDWR, 0)
		if err == nil {
			return errors.Join(lock.Close(), os.Remove(p.path))
		}
		if !errors.Is(err, fileutil.ErrLocked) || !backoff.Sleep(ctx, pollInterval) {
			return err
		}
	}
}
