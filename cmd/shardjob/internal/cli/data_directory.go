package cli

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/shardjob/shardjob/internal/atomicfile"
	"github.com/shardjob/shardjob/jobfile"
)

// Names of the entries of a data directory.
const (
	etcdDirectoryName = "etcd"
	logDirectoryName  = "logs"
	lockFileName      = "runner.lock"
	manifestFileName  = "runner.json"
	// loaderStateFileName has the last valid version of each file of a directory of job files.
	loaderStateFileName = "job-files.json"
	// importedFileName exists from an import of the directory's operator edits until its next start.
	importedFileName = "imported"
)

// jobFileIdentity identifies a job file after it has been moved or renamed.
type jobFileIdentity struct {
	Size     int64     `json:"size"`
	Modified time.Time `json:"modified"`
	Jobs     []string  `json:"jobs"`
	// TaskDigests has the [jobfile.Entry.TaskDigest] of each job.
	TaskDigests map[string]string `json:"task_digests"`
}

// project is the job file of this runner, or its directory of job files. It is never written, so it can be read-only.
type project struct {
	jobFileIdentity
	path string // absolute
	// linkPath is path through a "current" release link, or path itself if there is none.
	linkPath string
	info     fs.FileInfo
	// previousNames has the renamed_from of its jobs, under which they can have state.
	previousNames []string
	// members has the job files of a directory, by absolute path.
	members map[string]fs.FileInfo
}

func newProject(path string, file *jobfile.File) (p project, err error) {
	if p.path, err = filepath.Abs(path); err != nil {
		return p, err
	}
	if p.info, err = os.Stat(p.path); err != nil {
		return p, err
	}
	p.Size, p.Modified = p.info.Size(), p.info.ModTime()
	p.linkPath, p.TaskDigests = cmp.Or(findReleaseLinkPath(p.path), p.path), map[string]string{}
	if file.IsDirectory {
		p.linkPath, p.members = filepath.Dir(cmp.Or(findReleaseLinkPath(filepath.Join(p.path, "file")), filepath.Join(p.path, "file"))), map[string]fs.FileInfo{}
		for _, member := range file.Paths {
			memberPath := filepath.Join(p.path, filepath.Base(member))
			if info, err := os.Stat(memberPath); err == nil { // a retained file may be gone
				p.members[memberPath] = info
			}
		}
	}
	for _, entry := range file.Entries {
		p.TaskDigests[entry.Job.Name] = entry.TaskDigest()
		if entry.Job.RenamedFrom != "" {
			p.previousNames = append(p.previousNames, entry.Job.RenamedFrom)
		}
	}
	p.Jobs = slices.Sorted(maps.Keys(p.TaskDigests))
	return p, nil
}

// findReleaseLinkPath returns /app/current/jobs.yaml for /app/releases/7/jobs.yaml if /app/current links
// to that release, and "" if no ancestor has such a link. A process that starts in /app/current sees only
// the resolved path, which changes with each deploy.
func findReleaseLinkPath(path string) string {
	directory, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return ""
	}
	path = filepath.Join(directory, filepath.Base(path))
	for ; directory != filepath.Dir(directory); directory = filepath.Dir(directory) {
		link := filepath.Join(filepath.Dir(directory), "current")
		if release, err := filepath.EvalSymlinks(link); err == nil {
			if relativePath, isInside := strings.CutPrefix(path, release+string(filepath.Separator)); isInside {
				return filepath.Join(link, relativePath)
			}
		}
	}
	return ""
}

// manifest describes the last start of a runner on a data directory.
type manifest struct {
	jobFileIdentity
	// Paths are the absolute paths under which the job file has been run, and those through a release link.
	Paths     []string `json:"paths"`
	Namespace string   `json:"namespace"`
	// Endpoints is empty for the embedded etcd.
	Endpoints []string  `json:"endpoints,omitempty"`
	Started   time.Time `json:"started"`
	// IsDirectory is set if the project was a directory of job files.
	IsDirectory bool `json:"is_directory,omitzero"`
}

// dataDirectory is a runner's embedded etcd, logs and manifest. In a directory of format version 1 without a
// manifest, only Started is set. In an unused one, the manifest is zero.
type dataDirectory struct {
	manifest
	path string
	// embedded is whether the last runner used the embedded etcd.
	embedded bool
}

func readDataDirectory(path string) dataDirectory {
	d := dataDirectory{path: path}
	if data, err := os.ReadFile(filepath.Join(path, manifestFileName)); err == nil && json.Unmarshal(data, &d.manifest) == nil {
		d.embedded = len(d.Endpoints) == 0
	} else if info, err := os.Stat(filepath.Join(path, "endpoint")); err == nil { // written at each embedded start
		d.Started, d.embedded = info.ModTime(), true
	} else if info, err := os.Stat(filepath.Join(path, logDirectoryName)); err == nil {
		d.Started, d.embedded = info.ModTime(), d.contains(etcdDirectoryName)
	}
	return d
}

// listDefaultDataDirectories returns the used directories under root, most recently started first.
func listDefaultDataDirectories(root string) ([]dataDirectory, error) {
	entries, err := os.ReadDir(root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var directories []dataDirectory
	for _, entry := range entries {
		if d := readDataDirectory(filepath.Join(root, entry.Name())); d.isUsed() {
			directories = append(directories, d)
		}
	}
	slices.SortStableFunc(directories, func(a, b dataDirectory) int { return b.Started.Compare(a.Started) })
	return directories, nil
}

func (d dataDirectory) isUsed() bool { return !d.Started.IsZero() }

func (d dataDirectory) contains(name string) bool {
	_, err := os.Stat(filepath.Join(d.path, name))
	return err == nil
}

func (d dataDirectory) listExistingPaths() []string {
	return slices.DeleteFunc(slices.Clone(d.Paths), func(path string) bool {
		_, err := os.Stat(path)
		return err != nil && !errors.Is(err, fs.ErrPermission)
	})
}

// projectMatch is why a data directory belongs to a project. A lower value is stronger evidence.
type projectMatch int

const (
	matchPath projectMatch = iota
	matchLink
	matchMoved
	// matchMember is for a file of the project's directory, and for the directory of the project's file.
	matchMember
	matchNone
)

func (d dataDirectory) matchProject(p project) projectMatch {
	switch {
	case d.hasPath(p.path):
		return matchPath
	case d.sharesJobName(p) && d.hasLinkTo(p.info):
		return matchLink
	case d.Size == p.Size && d.Modified.Equal(p.Modified) && slices.Equal(d.Jobs, p.Jobs) && len(d.listExistingPaths()) == 0:
		return matchMoved
	case d.matchesMember(p):
		return matchMember
	}
	return matchNone
}

// hasLinkTo reports whether one of the directory's Paths leads to one of targets.
func (d dataDirectory) hasLinkTo(targets ...fs.FileInfo) bool {
	return slices.ContainsFunc(d.Paths, func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && slices.ContainsFunc(targets, func(other fs.FileInfo) bool { return os.SameFile(info, other) })
	})
}

// matchesMember reports whether the directory was used for a file of p, even before that file was moved there. If p is a
// file, it reports whether the directory was used for its parent.
func (d dataDirectory) matchesMember(p project) bool {
	if !p.info.IsDir() {
		parent, err := os.Stat(filepath.Dir(p.path))
		return err == nil && d.sharesJobName(p) && d.hasLinkTo(parent)
	}
	isMoved := d.sharesJobName(p) && len(d.listExistingPaths()) == 0
	for path, info := range p.members {
		if d.hasPath(path) || isMoved && d.Size == info.Size() && d.Modified.Equal(info.ModTime()) {
			return true
		}
	}
	return d.sharesJobName(p) && d.hasLinkTo(slices.Collect(maps.Values(p.members))...)
}

func (d dataDirectory) sharesJobName(p project) bool {
	return slices.ContainsFunc(d.Jobs, func(job string) bool {
		_, exists := p.TaskDigests[job]
		return exists || slices.Contains(p.previousNames, job)
	})
}

// isUnrelated reports whether the manifest shows that p is neither a moved nor a copied version of the
// directory's job file. A copy has the same job names, or a job with the same task.
func (d dataDirectory) isUnrelated(p project) bool {
	if len(d.Paths) == 0 {
		return false
	}
	if !d.sharesJobName(p) {
		return true
	}
	if slices.ContainsFunc(p.previousNames, func(job string) bool { return slices.Contains(d.Jobs, job) }) {
		return false
	}
	for job, digest := range p.TaskDigests {
		if previousDigest, exists := d.TaskDigests[job]; exists && previousDigest == digest {
			return false
		}
	}
	return !slices.Equal(d.Jobs, p.Jobs) && len(d.listExistingPaths()) > 0
}

// hasPath reports whether the directory was used for the job file at path. Without a manifest only
// its name shows that.
func (d dataDirectory) hasPath(path string) bool {
	if len(d.Paths) > 0 {
		return slices.Contains(d.Paths, path)
	}
	return strings.HasPrefix(filepath.Base(d.path), formatDirectoryName(path))
}

func formatDirectoryName(jobFilePath string) string {
	digest := sha256.Sum256([]byte(jobFilePath))
	return fmt.Sprintf("%.40s-%x", filepath.Base(jobFilePath), digest[:4])
}

// writeManifest records that the directory now has the state of p.
func (d *dataDirectory) writeManifest(p project) error {
	d.jobFileIdentity, d.IsDirectory = p.jobFileIdentity, p.info.IsDir()
	d.Paths = slices.Compact(slices.Sorted(slices.Values(append(d.listExistingPaths(), p.path, p.linkPath))))
	if err := os.RemoveAll(filepath.Join(d.path, importedFileName)); err != nil {
		return err
	}
	return atomicfile.WriteJSON(filepath.Join(d.path, manifestFileName), d.manifest)
}

// dataDirectorySelection finds the data directory of a runner that is starting.
type dataDirectorySelection struct {
	project  project
	embedded bool
	// explicitPath is the absolute --data-dir, or empty. root contains the default directories.
	explicitPath, root string
	// matching are the project's default directories, and others the rest, most recently started first.
	matching, others []dataDirectory
}

func newDataDirectorySelection(explicitPath string, p project, embedded bool) (*dataDirectorySelection, error) {
	s := &dataDirectorySelection{project: p, embedded: embedded}
	var directories []dataDirectory
	var err error
	if s.root, err = getStateDirectory("data"); err == nil {
		directories, err = listDefaultDataDirectories(s.root)
	}
	if explicitPath != "" { // a service may have no home directory
		s.explicitPath, err = filepath.Abs(explicitPath)
	} else if err != nil {
		err = fmt.Errorf("%w; set --data-dir", err)
	}
	for _, d := range directories {
		if d.matchProject(p) == matchNone {
			s.others = append(s.others, d)
		} else {
			s.matching = append(s.matching, d)
		}
	}
	return s, err
}

// listReusable returns the used directories that the runner can reuse, the best match first.
func (s *dataDirectorySelection) listReusable() []dataDirectory {
	if s.explicitPath != "" {
		return slices.DeleteFunc([]dataDirectory{readDataDirectory(s.explicitPath)}, func(d dataDirectory) bool { return !d.isUsed() })
	}
	reusable := slices.DeleteFunc(slices.Clone(s.matching), func(d dataDirectory) bool { return d.contains(etcdDirectoryName) != s.embedded })
	slices.SortStableFunc(reusable, func(a, b dataDirectory) int {
		return cmp.Compare(a.matchProject(s.project), b.matchProject(s.project))
	})
	return reusable
}

// lock returns a directory that this runner has locked exclusively. Cluster members store only logs there, so each
// takes the first unlocked one.
func (s *dataDirectorySelection) lock() (dataDirectory, *flock.Flock, error) {
	reusable := s.listReusable()
	for index := 0; ; index++ {
		path := s.explicitPath
		if path == "" && index < len(reusable) {
			path = reusable[index].path
		} else if path == "" {
			path = s.formatNewPath(index - len(reusable) + 1)
			if d := readDataDirectory(path); d.isUsed() && !d.hasPath(s.project.path) {
				continue // its job file has moved away from the project's path
			}
		}
		if err := os.MkdirAll(path, 0o700); err != nil {
			return dataDirectory{}, nil, fmt.Errorf("%w; choose another --data-dir", err)
		}
		lock := flock.New(filepath.Join(path, lockFileName))
		if locked, err := lock.TryLock(); locked || err != nil {
			return readDataDirectory(path), lock, err
		}
		if s.embedded || s.explicitPath != "" {
			return dataDirectory{}, nil, fmt.Errorf("another \"shardjob run\" is using %s; to share a file's jobs, set --endpoints on all its runners, "+
				"and to run them independently, set a separate --data-dir on each", path)
		}
	}
}

// formatNewPath returns the path of the project's default directory with the given number, from 1.
func (s *dataDirectorySelection) formatNewPath(number int) string {
	suffix := textIf(number > 1, fmt.Sprint("-", number))
	if !s.embedded {
		suffix = fmt.Sprint("-member-", number)
	}
	return filepath.Join(s.root, formatDirectoryName(s.project.path)+suffix)
}
