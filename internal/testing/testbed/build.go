package testbed

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
)

var builds sync.Map // from package to a func() (string, error) that builds it once

// BuildProgram compiles a main package without the race detector or cgo, and returns the executable's path. pkg is an
// import path, or a relative directory such as "./testdata/worker". Each package is built once for a test binary, and
// relinked only if it has changed.
func BuildProgram(t testing.TB, pkg string) string {
	t.Helper()
	return buildOnce(t, pkg, func() (string, error) {
		importPath, err := readSources(pkg)
		if err != nil {
			return "", err
		}
		return buildCached(importPath, pkg)
	})
}

func buildOnce(t testing.TB, key string, build func() (string, error)) string {
	t.Helper()
	cachedBuild, _ := builds.LoadOrStore(key, sync.OnceValues(build))
	program, err := cachedBuild.(func() (string, error))()
	requireNoError(t, "build "+key, err)
	return program
}

// createCacheDirectory returns the directory that all test binaries share, and a temporary one inside it.
func createCacheDirectory() (cacheDirectory, temporaryDirectory string, err error) {
	if cacheDirectory, err = os.UserCacheDir(); err != nil {
		return "", "", err
	}
	cacheDirectory = filepath.Join(cacheDirectory, "shardjob-testbed")
	temporaryDirectory, err = createTempDir(cacheDirectory)
	return cacheDirectory, temporaryDirectory, err
}

// buildCached runs go build with args, which end with the package. The executable is cached under the slash-separated name.
func buildCached(name string, args ...string) (string, error) {
	cacheDirectory, temporaryDirectory, err := createCacheDirectory()
	if err != nil {
		return "", err
	}
	shared := filepath.Join(cacheDirectory, url.PathEscape(name))
	lock, err := fileutil.LockFile(shared+".lock", os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	args = slices.Insert(args, len(args)-1, "-race=false", "-buildvcs=false", "-ldflags=-s -w", "-o", shared)
	if _, err := runGoTool(append([]string{"build"}, args...)...); err != nil {
		return "", err
	}
	// A private hard link keeps this build if another checkout replaces the file.
	program := filepath.Join(temporaryDirectory, path.Base(name))
	return program, os.Link(shared, program)
}

// readSources returns pkg's import path. It opens the source directories of pkg in this module, because go test
// reuses a cached result until a file that the test opened changes.
func readSources(pkg string) (importPath string, err error) {
	const format = `{{if or (not .DepOnly) (and .Module .Module.Main)}}{{.ImportPath}} {{.Dir}}{{end}}`
	list, err := runGoTool("list", "-buildvcs=false", "-deps", "-f", format, pkg)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(list) { // pkg comes last
		var dir string
		importPath, dir, _ = strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		if _, err := os.ReadDir(dir); err != nil {
			return "", err
		}
	}
	return importPath, nil
}

func runGoTool(args ...string) (string, error) {
	cmd := exec.Command("go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("go %s: %w\n%s", args[0], err, exit.Stderr)
	}
	return string(out), err
}

// createTempDir creates a directory in parent that is removed when the test binary exits.
func createTempDir(parent string) (string, error) {
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(parent, "shardjob-test-")
	if err != nil {
		return "", err
	}
	return dir, startCleanupShell(exec.Command("/bin/sh", "-c", `read -r line; rm -rf "$0"`, dir))
}

// startCleanupShell starts a shell whose stdin reaches EOF when the test binary exits, even by a crash: only this
// process has the pipe's write end.
func startCleanupShell(shell *exec.Cmd) error {
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // so that it does not receive the terminal's SIGINT
	pipe, err := shell.StdinPipe()
	if err != nil {
		return err
	}
	cleanupPipes.Store(shell, pipe)
	return shell.Start()
}

// cleanupPipes keeps the garbage collector from closing the pipes.
var cleanupPipes sync.Map
