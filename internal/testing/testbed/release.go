package testbed

import (
	"archive/zip"
	"bytes"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// ReleaseCommit is the last release.
const ReleaseCommit = "4ef06df"

var readModulePath = sync.OnceValues(func() (string, error) {
	path, err := runGoTool("env", "GOMOD")
	return strings.TrimSpace(path), err
})

// exportRelease returns the source of ReleaseCommit as a zip archive.
var exportRelease = sync.OnceValues(func() ([]byte, error) {
	modulePath, _ := readModulePath() // checked by BuildReleasedProgram
	return exec.Command("git", "-C", filepath.Dir(modulePath), "archive", "--format=zip", "-0", ReleaseCommit).Output()
})

// BuildReleasedProgram is BuildProgram against the source of ReleaseCommit. target is one of its packages, such as
// "./cmd/shardjob", or the absolute path of a Go file. The build uses this module's go.mod, so that it shares the
// compiled dependencies. Without git or the commit it skips the test, or fails it when CI=true.
func BuildReleasedProgram(t testing.TB, target string) string {
	t.Helper()
	modulePath, err := readModulePath()
	requireNoError(t, "find go.mod", err)
	RequireProgram(t, "git")
	archive, err := exportRelease()
	if err != nil {
		report := t.Skipf
		if os.Getenv("CI") == "true" {
			report = t.Fatalf
		}
		report("this test needs commit %s in the git history (git fetch --unshallow): %v", ReleaseCommit, err)
	}
	return buildOnce(t, ReleaseCommit+" "+target, func() (string, error) {
		sourceDirectory, err := extractRelease(archive)
		if err != nil {
			return "", err
		}
		name := ReleaseCommit + "/" + strings.TrimSuffix(filepath.Base(target), ".go")
		return buildCached(name, "-C", sourceDirectory, "-modfile", modulePath, target)
	})
}

// extractRelease returns a directory with the files of archive. Its path is fixed, because the build cache depends on it.
func extractRelease(archive []byte) (string, error) {
	source, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return "", err
	}
	cacheDirectory, temporaryDirectory, err := createCacheDirectory()
	if err != nil {
		return "", err
	}
	staged, final := filepath.Join(temporaryDirectory, "source"), filepath.Join(cacheDirectory, "source-"+ReleaseCommit)
	if err := os.CopyFS(staged, source); err != nil {
		return "", err
	}
	if err := os.Rename(staged, final); !errors.Is(err, fs.ErrExist) {
		return final, err
	}
	return final, nil
}
