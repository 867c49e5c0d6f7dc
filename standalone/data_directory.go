package standalone

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/server/v3/storage/datadir"
)

const lockFileName = "standalone.lock"

// lockDataDirectory prepares dir for etcd and locks it until the result is closed. etcd itself would block
// indefinitely on a directory in use.
func lockDataDirectory(dir string) (io.Closer, error) {
	if err := makePrivate(dir); err != nil {
		return nil, wrapDataDirectoryError(dir, err)
	}
	lock, err := fileutil.TryLockFile(filepath.Join(dir, lockFileName), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, wrapDataDirectoryError(dir, err)
	}
	if err := probeDatabase(datadir.ToBackendFileName(dir)); err != nil {
		return nil, errors.Join(wrapDataDirectoryError(dir, err), lock.Close())
	}
	return lock, nil
}

func wrapDataDirectoryError(dir string, err error) error {
	if errors.Is(err, fileutil.ErrLocked) || errors.Is(err, bolterrors.ErrTimeout) {
		return fmt.Errorf("data directory %q is in use by another etcd; stop it or use another directory", dir)
	}
	return fmt.Errorf("data directory %q cannot be used: %w", dir, err)
}

// makePrivate sets the mode of dir to 0700. If dir also contains other files, as "." or "/tmp" does, only the mode
// of etcd's member directory is changed.
func makePrivate(dir string) error {
	member := datadir.ToMemberDir(dir)
	if err := os.MkdirAll(member, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); name != lockFileName && name != filepath.Base(member) {
			return os.Chmod(member, 0o700)
		}
	}
	// A mounted volume may be owned by another user, so chmod can be denied.
	if err := os.Chmod(dir, 0o700); err != nil && !errors.Is(err, fs.ErrPermission) {
		return err
	}
	return os.Chmod(member, 0o700)
}

// probeDatabase fails if an external etcd, which ignores our lock file, has path open, or if path is not a valid
// database, on which etcd panics.
func probeDatabase(path string) error {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		return nil
	}
	db, err := bolt.Open(path, 0o600, &bolt.Options{ReadOnly: true, Timeout: time.Millisecond})
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	return db.Close()
}
