package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/atomicfile"
	"github.com/shardjob/shardjob/jobfile"
	"github.com/shardjob/shardjob/registry"
)

// recordLoad stores the manifest of p, and the last valid version of its files if it is a directory.
func (d *dataDirectory) recordLoad(p project, state jobfile.State) error {
	if err := atomicfile.WriteJSON(filepath.Join(d.path, loaderStateFileName), state); err != nil {
		return err
	}
	return d.writeManifest(p)
}

// readLoaderState returns what recordLoad has stored. It has no files if that is missing or unreadable.
func (d *dataDirectory) readLoaderState() (state jobfile.State) {
	if data, err := os.ReadFile(filepath.Join(d.path, loaderStateFileName)); err != nil || json.Unmarshal(data, &state) != nil {
		return jobfile.State{}
	}
	return state
}

// recoverInvalidFiles loads a directory with errors again, with state from the data directory. Without it, as on a new
// machine of a cluster, the namespace shows which of two jobs with one name runs. An empty namespace means a first
// start, at which no job would be interrupted by a refusal, so the errors are returned.
func (r *runner) recoverInvalidFiles(ctx context.Context, first loadedFile, state jobfile.State, etcd *clientv3.Client, namespace string) (loadedFile, error) {
	if len(state.Files) == 0 {
		reg, err := registry.New(etcd, namespace, 0)
		if err != nil {
			return first, exitError{err, exitUsage}
		}
		snapshot, err := reg.Snapshot(ctx)
		if err != nil {
			return first, fmt.Errorf("reading the namespace's jobs: %w", err)
		}
		state.TaskDigests = map[string]string{}
		for _, job := range snapshot.Jobs() {
			state.TaskDigests[job.Name] = job.TaskDigest()
		}
		if len(state.TaskDigests) == 0 {
			return first, first.diagnostics
		}
	}
	r.loader = &jobfile.Loader{Path: r.loader.Path, Types: r.loader.Types, State: state}
	return r.loadFile()
}
