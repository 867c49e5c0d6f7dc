package cli

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gofrs/flock"

	"github.com/shardjob/shardjob/internal/atomicfile"
)

// localRunner is the discovery record that "shardjob run" publishes for its user's other commands. The record's file
// is valid while the runner holds the adjacent lock file.
type localRunner struct {
	File      string   `json:"file"`
	Endpoints []string `json:"endpoints"`
	Embedded  bool     `json:"embedded"`
	Namespace string   `json:"namespace"`
	LogURL    string   `json:"log_url"`
	Token     string   `json:"token"`
	// DataDirectory is absolute. It is empty for a runner of an earlier release.
	DataDirectory string `json:"data_directory"`
}

func getStateDirectory(subdirectory string) (string, error) {
	base := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(base) {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("cannot locate the state directory: $XDG_STATE_HOME is not an absolute path, and %w", err)
		}
		base = filepath.Join(home, ".local", "state")
	}
	return filepath.Join(base, "shardjob", subdirectory), nil
}

// publish writes the discovery record, which is valid until unpublish is called or the process exits.
func (r localRunner) publish() (unpublish func(), err error) {
	dir, err := getStateDirectory("running")
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	path := filepath.Join(dir, rand.Text()+".json")
	lock := flock.New(path + ".lock")
	unpublish = func() { removeRunnerRecord(path, lock) }
	if err = errors.Join(lock.Lock(), atomicfile.WriteJSON(path, r)); err != nil {
		unpublish()
		return nil, err
	}
	return unpublish, nil
}

// removeRunnerRecord ignores errors, because readers ignore a record whose lock is not held.
func removeRunnerRecord(path string, lock *flock.Flock) {
	_, _, _ = os.Remove(path), lock.Close(), os.Remove(lock.Path())
}

// listLocalRunners returns this user's live runners and the directory of their records.
func listLocalRunners() (runners []localRunner, dir string, err error) {
	if dir, err = getStateDirectory("running"); err != nil {
		return nil, "", err
	}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, dir, err
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if filepath.Ext(path) != ".json" {
			continue
		}
		lock := flock.New(path + ".lock")
		if isStale, _ := lock.TryRLock(); isStale {
			removeRunnerRecord(path, lock)
			continue
		}
		var runner localRunner
		if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &runner) == nil { // the runner may have just exited
			runners = append(runners, runner)
		}
	}
	slices.SortFunc(runners, func(a, b localRunner) int { return strings.Compare(a.File, b.File) })
	return runners, dir, nil
}

// findLocalToken returns the token of this user's runner that serves logURL, or "".
func findLocalToken(logURL string) string {
	runners, _, _ := listLocalRunners() // on failure, the caller falls back to --http-token
	if i := slices.IndexFunc(runners, func(r localRunner) bool { return r.LogURL == logURL }); i >= 0 {
		return runners[i].Token
	}
	return ""
}

// findLocalRunner returns the only runner with an embedded etcd. A non-empty namespace filters the runners.
func findLocalRunner(namespace string) (localRunner, error) {
	runners, dir, err := listLocalRunners()
	if err != nil {
		return localRunner{}, newExitError(exitUnreachable, "cannot list the local runners; set --endpoints: %w", err)
	}
	runners = slices.DeleteFunc(runners, func(r localRunner) bool { return !r.Embedded })
	matching := slices.DeleteFunc(slices.Clone(runners), func(r localRunner) bool { return namespace != "" && r.Namespace != namespace })
	if len(matching) == 1 {
		return matching[0], nil
	}
	var choices strings.Builder
	for _, r := range runners {
		fmt.Fprintf(&choices, "\n  --endpoints %s --namespace %s   for %s", r.Endpoints[0], r.Namespace, r.File)
	}
	switch {
	case len(runners) == 0:
		return localRunner{}, newExitError(exitUnreachable, "no etcd endpoint: --endpoints and SHARDJOB_ENDPOINTS are not set, and %s lists no "+
			"\"shardjob run\" of this user with an embedded etcd\nStart one with \"shardjob run FILE\", or set your cluster's --endpoints.", dir)
	case len(matching) == 0:
		return localRunner{}, newExitError(exitUnreachable, "no runner in %s has the namespace %q; set your cluster's --endpoints, or one of:%s", dir, namespace, &choices)
	}
	return localRunner{}, newExitError(exitUsage, "%s lists %d runners; choose one:%s", dir, len(runners), &choices)
}
