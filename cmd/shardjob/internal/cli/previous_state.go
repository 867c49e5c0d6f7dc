package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
	"github.com/shardjob/shardjob/standalone"
)

// previousStatePolicy is the value of --previous-state. If it is empty, a runner refuses to start when it would lose
// state that affects execution.
type previousStatePolicy string

const (
	importPreviousState previousStatePolicy = "import"
	ignorePreviousState previousStatePolicy = "ignore"
)

func (p *previousStatePolicy) set(text string) error {
	if *p = previousStatePolicy(text); *p != importPreviousState && *p != ignorePreviousState {
		return errors.New("the value must be import or ignore")
	}
	return nil
}

// operatorEdit is an operator's key, relative to its namespace's prefix, and its value.
type operatorEdit struct {
	key, value string
	// pauseScope is set for a pause that is timed or part of "pause --all".
	pauseScope *record.PauseScope
}

// previousState is the state of a project's jobs in the embedded etcd of a data directory that the starting runner
// will not use.
type previousState struct {
	directory dataDirectory
	jobs      []string
	edits     []operatorEdit
	// findings describe the edits, checkpoints and open requests.
	findings []string
	// orphaned is set if the directory's job file is missing or unknown, and so may be the project's.
	orphaned bool
}

// checkPreviousState returns an error if the runner would silently start without the project's existing state.
// Otherwise it returns the states whose edits are to be imported.
func (s *dataDirectorySelection) checkPreviousState(ctx context.Context, policy previousStatePolicy, log *slog.Logger) ([]previousState, error) {
	if policy == ignorePreviousState {
		return nil, nil
	}
	directories, err := s.listAbandoned()
	if err != nil {
		return nil, err
	}
	var imports []previousState
	for _, d := range directories {
		state, err := readPreviousState(ctx, d, slices.Concat(s.project.Jobs, s.project.previousNames))
		switch {
		case err != nil && len(d.Paths) == 0 && !d.hasPath(s.project.path) && d.path != s.explicitPath:
			log.Warn("cannot check a data directory of an unknown job file for state of these jobs", "previous_data_dir", d.path, "error", err)
		case err != nil:
			return nil, fmt.Errorf("reading the previous state in %s: %w; to start without it, set --previous-state ignore", d.path, err)
		case len(state.jobs) == 0:
		case policy == importPreviousState:
			imports = append(imports, state)
		case len(state.findings) > 0 || s.embedded && (state.orphaned || s.isJoiningFiles() && !d.IsDirectory):
			return nil, s.newStateLossError(state)
		default:
			log.Warn("starting without the ledger and logs that these jobs have in another data directory", "previous_data_dir", d.path)
		}
	}
	return imports, nil
}

// listAbandoned returns the directories whose embedded etcd may have the project's latest state and
// will not be used. It returns an error if that state is in a cluster that will not be used.
func (s *dataDirectorySelection) listAbandoned() ([]dataDirectory, error) {
	reusable := s.listReusable()
	history := slices.Concat(reusable, s.matching)
	related := slices.DeleteFunc(slices.Clone(s.others), func(d dataDirectory) bool {
		return s.explicitPath != "" || !d.embedded || d.contains(importedFileName) || d.isUnrelated(s.project)
	})
	if len(history) == 0 {
		return related, nil
	}
	switch last := slices.MaxFunc(history, func(a, b dataDirectory) int { return a.Started.Compare(b.Started) }); {
	case s.embedded && len(last.Endpoints) > 0:
		return nil, fmt.Errorf("%s last ran in a cluster, which has its pauses and may still run its jobs (see %s); choose one:\n"+
			"  --endpoints %s --namespace %s   join that cluster\n"+
			"  --previous-state ignore   run the jobs on the embedded etcd, without the cluster's state",
			s.project.path, filepath.Join(last.path, manifestFileName), strings.Join(last.Endpoints, ","), last.Namespace)
	case s.isJoiningFiles():
		return slices.DeleteFunc(slices.Concat(listLatestOfMembers(history), related), func(d dataDirectory) bool {
			return !d.embedded || d.contains(importedFileName) || s.embedded && len(reusable) > 0 && d.path == reusable[0].path
		}), nil
	case last.embedded && (!s.embedded || len(reusable) == 0):
		return []dataDirectory{last}, nil
	}
	return nil, nil
}

// isJoiningFiles reports whether the project is a directory that has not run before. Each of its files can then have
// state of its own.
func (s *dataDirectorySelection) isJoiningFiles() bool {
	return s.project.info.IsDir() && !slices.ContainsFunc(slices.Concat(s.listReusable(), s.matching), func(d dataDirectory) bool { return d.IsDirectory })
}

// listLatestOfMembers returns the most recently started of directories for each job file.
func listLatestOfMembers(directories []dataDirectory) (latest []dataDirectory) {
	slices.SortStableFunc(directories, func(a, b dataDirectory) int { return b.Started.Compare(a.Started) })
	for _, d := range directories {
		if !slices.ContainsFunc(latest, func(newer dataDirectory) bool {
			return newer.path == d.path || slices.ContainsFunc(newer.Paths, d.hasPath)
		}) {
			latest = append(latest, d)
		}
	}
	return latest
}

func (s *dataDirectorySelection) newStateLossError(p previousState) error {
	const maxFindings = 10
	var text strings.Builder
	fmt.Fprintf(&text, "the data directory %s has state of %s in %s, which this runner would not see", p.directory.path, formatCount(len(p.jobs), "job"), s.project.path)
	if len(p.directory.Paths) > 0 {
		fmt.Fprintf(&text, "; it was last used for %s", strings.Join(p.directory.Paths, ", "))
	}
	for _, finding := range p.findings[:min(len(p.findings), maxFindings)] {
		fmt.Fprintf(&text, "\n  %s", finding)
	}
	if len(p.findings) > maxFindings {
		fmt.Fprintf(&text, "\n  and %d more", len(p.findings)-maxFindings)
	}
	reusable := s.listReusable()
	continuesOther := s.embedded && len(reusable) > 0
	if continuesOther {
		fmt.Fprintf(&text, "\nA runner has one data directory, and this one continues with %s; --data-dir selects another.", reusable[0].path)
	}
	text.WriteString("\nStart once with one of:")
	if s.embedded && !continuesOther {
		fmt.Fprintf(&text, "\n  --data-dir %s\n      continue with all of that state", p.directory.path)
	}
	text.WriteString("\n  --previous-state import\n      copy its pauses and overrides, but no checkpoints, requests or ledger" +
		"\n  --previous-state ignore\n      start without any of it")
	return errors.New(text.String())
}

// readPreviousState reads the state of jobs from the etcd in d.
func readPreviousState(ctx context.Context, d dataDirectory, jobs []string) (previousState, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	state := previousState{directory: d}
	runners, _, _ := listLocalRunners() // on failure, a directory in use fails to lock below
	if index := slices.IndexFunc(runners, func(r localRunner) bool {
		return r.Embedded && (r.DataDirectory == d.path || r.DataDirectory == "" && d.hasPath(r.File))
	}); index >= 0 {
		etcd, err := clientv3.New(clientv3.Config{Endpoints: runners[index].Endpoints, Logger: zap.NewNop()})
		if err != nil {
			return state, err
		}
		defer etcd.Close()
		err = state.readNamespaces(ctx, etcd, jobs)
		return state, err
	}

	lock := flock.New(filepath.Join(d.path, lockFileName))
	defer lock.Close()
	if _, err := lock.TryLockContext(ctx, 50*time.Millisecond); err != nil { // another runner may be reading it too
		return state, fmt.Errorf("locking %s: %w", lock.Path(), err)
	}
	server, err := standalone.Start(ctx, standalone.Config{Dir: filepath.Join(d.path, etcdDirectoryName), Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return state, err
	}
	defer server.Close()
	state.orphaned = len(d.listExistingPaths()) == 0
	err = state.readNamespaces(ctx, server.Client(), jobs)
	return state, err
}

// readNamespaces reads the manifest's namespace, or all of them if there is no manifest.
func (p *previousState) readNamespaces(ctx context.Context, etcd *clientv3.Client, jobs []string) error {
	namespaces := []string{p.directory.Namespace}
	if p.directory.Namespace == "" {
		reg, err := registry.New(etcd, defaultNamespace, 0)
		if err != nil {
			return err
		}
		if namespaces, err = reg.Namespaces(ctx); err != nil {
			return err
		}
	}
	for _, namespace := range namespaces {
		reg, err := registry.New(etcd, namespace, 0)
		if err != nil {
			return err
		}
		snapshot, err := reg.Snapshot(ctx)
		if err != nil {
			return err
		}
		for _, name := range snapshot.Servers().Disabled {
			p.edits, p.findings = append(p.edits, operatorEdit{key: "servers/disabled/" + name, value: "true"}), append(p.findings, name+" is disabled")
		}
		for _, name := range jobs {
			if job, _ := snapshot.Job(name); job.Rev != 0 && !job.Deleted() {
				if err := p.addJob(ctx, reg, job); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (p *previousState) addJob(ctx context.Context, reg *registry.Registry, job *registry.Job) error {
	p.jobs = append(p.jobs, job.Name)
	pauses, err := reg.ReadPauses(ctx, job)
	if err != nil {
		return err
	}
	var details []string
	for _, key := range []string{record.KeyPaused, record.KeyDisabled, record.KeyCron, record.KeyShards} {
		value, exists := job.Keys.Lookup(key)
		edit := operatorEdit{key: "config/" + job.Name + "/" + key}
		if key == record.KeyPaused {
			edit.pauseScope = pauses[job.Name].Scope
			if !exists && job.Active != nil && job.Active.DeclaresPause() { // it was resumed, and would start paused again
				value, exists = "false", true
			}
		}
		if edit.value = value; exists {
			p.edits, details = append(p.edits, edit), append(details, key+"="+record.TruncateText(value, 100))
		}
	}
	if len(job.Requests) > 0 {
		details = append(details, "open requests")
	}
	if job.Active != nil {
		checkpoints, err := itemstore.ReadCheckpoints(ctx, reg, job.Name, job.Active.Counts[0])
		if err != nil {
			return err
		}
		if slices.ContainsFunc(checkpoints, func(c *record.Checkpoint) bool { return c != nil }) {
			details = append(details, "checkpoints")
		}
	}
	if len(details) > 0 {
		p.findings = append(p.findings, fmt.Sprintf("job %q has %s", job.Name, strings.Join(details, ", ")))
	}
	return nil
}

// importEdits copies the edits to a namespace, except for keys that exist there. It runs before the
// jobs are registered, so that no fire precedes a pause.
func (p previousState) importEdits(ctx context.Context, etcd *clientv3.Client, namespace string, log *slog.Logger) error {
	if err := record.CheckName(namespace); err != nil {
		return newExitError(exitUsage, "--namespace %q %w", namespace, err)
	}
	reg, err := registry.New(etcd, namespace, 0)
	if err != nil {
		return err
	}
	for _, edit := range p.edits {
		key, write := "/shardjob/"+namespace+"/"+edit.key, &etcdkv.Write{}
		write.Guard(etcdkv.CreatedAt(key, 0))
		entry := record.AuditEntry{
			Source: record.SourceInstance, Action: "set", Target: edit.key, Detail: edit.value, Reason: "imported from the data directory " + p.directory.path,
		}
		if path, isConfig := strings.CutPrefix(edit.key, "config/"); isConfig {
			entry.Job, entry.Target, _ = strings.Cut(path, "/")
		}
		if edit.pauseScope != nil {
			reg.PutPause(write, entry.Job, edit.pauseScope)
		} else {
			write.Put(key, edit.value)
		}
		reg.AddAuditEntry(write, entry)
		appliedCount, _, err := reg.KV.Apply(ctx, nil, write)
		if err != nil {
			return fmt.Errorf("importing %s from %s: %w", key, p.directory.path, err)
		}
		if appliedCount > 0 {
			log.Info("imported an operator's edit", "key", key, "value", edit.value, "previous_data_dir", p.directory.path)
		}
	}
	return os.WriteFile(filepath.Join(p.directory.path, importedFileName), nil, 0o600)
}
