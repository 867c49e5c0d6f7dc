package logstore

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"iter"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/atomicfile"
)

// abandonedFileAge is the age at which the temporary file of an interrupted Put is deleted.
const abandonedFileAge = time.Hour

// Directory is a [Backend] in the directory with this path, such as an NFS mount. Put creates missing directories.
// Only the process's user can read the files.
type Directory string

func (d Directory) getPath(key string) string {
	return filepath.Join(string(d), filepath.FromSlash(key))
}

// Put implements [Backend].
func (d Directory) Put(_ context.Context, key string, body io.Reader, size int64) error {
	if err := os.MkdirAll(filepath.Dir(d.getPath(key)), 0o700); err != nil {
		return err
	}
	return atomicfile.Stream(d.getPath(key), func(file io.Writer) error {
		_, err := io.CopyN(file, body, size)
		return err
	})
}

// Open implements [Backend].
func (d Directory) Open(_ context.Context, key string, offset int64) (io.ReadCloser, error) {
	file, err := os.OpenInRoot(string(d), filepath.FromSlash(key))
	if err != nil {
		return nil, err
	}
	if _, err := file.Seek(offset, io.SeekStart); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// List implements [Backend]. It fails if the directory itself is missing, and deletes the temporary files that a
// crash during Put has left.
func (d Directory) List(ctx context.Context, prefix string) iter.Seq2[Object, error] {
	return func(yield func(Object, error) bool) {
		if _, err := os.Stat(string(d)); err != nil {
			yield(Object{}, err)
			return
		}
		parent, namePrefix := path.Split(prefix)
		d.walk(ctx, parent, namePrefix, yield)
	}
}

// walk returns false if the sequence has ended. parent is empty or ends in a slash.
func (d Directory) walk(ctx context.Context, parent, namePrefix string, yield func(Object, error) bool) bool {
	entries, err := os.ReadDir(d.getPath(parent))
	if errors.Is(err, fs.ErrNotExist) {
		return true
	} else if err = errors.Join(err, ctx.Err()); err != nil {
		yield(Object{}, err)
		return false
	}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), namePrefix) {
			continue
		}
		key := parent + entry.Name()
		if entry.IsDir() && !d.walk(ctx, key+"/", "", yield) {
			return false
		}
		info, err := entry.Info()
		switch {
		case errors.Is(err, fs.ErrNotExist), !entry.Type().IsRegular():
		case err != nil:
			yield(Object{}, err)
			return false
		case isTemporaryFile(entry.Name()) && time.Since(info.ModTime()) > abandonedFileAge:
			_ = d.Delete(ctx, key) // a reader may lack the permission
		case !yield(Object{key, info.Size(), info.ModTime()}, nil):
			return false
		}
	}
	return true
}

// isTemporaryFile reports whether name is one that Put gives a log before it is complete.
func isTemporaryFile(name string) bool {
	isLog, _ := path.Match("[0-9]*-[0-9]*"+completeSuffix+".[0-9]*.new", name) // the patterns are valid
	isPartial, _ := path.Match("[0-9]*-[0-9]*"+partialSuffix+".[0-9]*.new", name)
	return isLog || isPartial
}

// Delete implements [Backend]. It also removes the object's directory if that is empty.
func (d Directory) Delete(_ context.Context, key string) error {
	if err := os.Remove(d.getPath(key)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if parent := path.Dir(key); parent != "." {
		_ = os.Remove(d.getPath(parent)) // it fails unless the directory is empty
	}
	return nil
}
