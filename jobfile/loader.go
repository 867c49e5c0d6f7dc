package jobfile

import (
	"cmp"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Read parses the job file at path, or all job files in the directory at path. If any is invalid, the error is
// [Diagnostics]. Like [Parse], it reads no secret.
func Read(path string, types Types) (*File, error) {
	file, err := (&load{taskTypes: types}).readPath(path)
	if err != nil {
		return nil, err
	}
	return file, nil
}

// Parse parses a job file. If it is invalid, the error is [Diagnostics], whose File fields are name. Parse reads no
// secret and looks up no program, so a file can be checked on any machine.
func Parse(name string, r io.Reader, types Types) (*File, error) {
	text, err := readText(name, r)
	if err != nil {
		return nil, err
	}
	return (&load{taskTypes: types}).selectVersions([]fileVersion{{path: name, text: text}})
}

// Loader reads a job file or a directory repeatedly, as a runner does.
type Loader struct {
	// Path and Types are the arguments of [Read].
	Path  string
	Types Types
	// State is updated by each Load of a directory. Store it as JSON to continue after a restart.
	State State

	previous *File
}

// State is the result of the last load of a directory.
type State struct {
	// Files has the last valid version of each file, by base name.
	Files map[string]ValidVersion `json:"files"`
	// Pools is [File.Pools].
	Pools map[string]int `json:"pools,omitempty"`
	// TaskDigests has the [Entry.TaskDigest] of each job that runs. It decides which of two files keeps a name that
	// neither had before.
	TaskDigests map[string]string `json:"task_digests"`
}

// ValidVersion is the last valid version of a file.
type ValidVersion struct {
	Text string `json:"text"`
	// Declarations is the sorted names and values that no other file can contradict.
	Declarations []string `json:"declarations"`
}

// Load is [Read], but it also reads the secrets of the alerts and the history, and tolerates errors in a directory's
// files: it then returns both [Diagnostics] and a File, in which each file with errors is replaced by its last valid
// version, or omitted if it has none.
func (l *Loader) Load() (*File, error) {
	current := &load{taskTypes: l.Types, state: l.State, previous: cmp.Or(l.previous, &File{})}
	file, err := current.readPath(l.Path)
	if file != nil && file.IsDirectory {
		l.State, l.previous = current.buildState(file), file
	}
	return file, err
}

// load is one read of a file or a directory. It links the files repeatedly, and each time replaces some that have
// errors, until the rest are valid together.
type load struct {
	taskTypes Types
	// directory is empty for a single file. baseDirectory is its absolute path.
	directory, baseDirectory string
	state                    State
	// previous is the last result of a Loader. It is nil if secrets are not read.
	previous *File

	// pendingNames has the files with errors that define each name, or seem to.
	pendingNames map[string][]string
	// pendingPools has the valid pool sizes in those files.
	pendingPools map[string]int
	// replaced has the base name of each file whose current version was rejected.
	replaced        map[string]bool
	suggestionCount int
	diagnostics     Diagnostics
	// accepted has the files of the last pass.
	accepted []*builder
}

func (l *load) readPath(path string) (*File, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		text, err := readFileText(path)
		if err != nil {
			return nil, err
		}
		return l.selectVersions([]fileVersion{{path: path, text: text}})
	}
	versions, skipped, err := readDirectory(path)
	if err != nil {
		return nil, err
	}
	l.directory = path
	if l.baseDirectory, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	file, err := l.selectVersions(versions)
	file.IsDirectory, file.SkippedDirectories = true, skipped
	return file, err
}

// selectVersions returns the jobs of versions, with the errors of those that it replaced or omitted. For a single file
// it returns either.
func (l *load) selectVersions(versions []fileVersion) (*File, error) {
	l.pendingNames, l.pendingPools, l.replaced = map[string][]string{}, map[string]int{}, map[string]bool{}
	selected := map[string]fileVersion{}
	for _, version := range versions {
		selected[version.getBaseName()] = version
	}
	for {
		pass := l.link(selected)
		if !l.rejectInvalid(pass, selected) && !l.retainMovingJobs(pass, selected) {
			l.accepted = pass.builders
			file := pass.mergeFiles()
			if len(l.diagnostics) == 0 {
				return file, nil
			} else if l.directory == "" {
				file = nil
			}
			return file, sortDiagnostics(l.diagnostics)
		}
	}
}

// sortDiagnostics also removes duplicates.
func sortDiagnostics(list Diagnostics) Diagnostics {
	slices.SortStableFunc(list, func(a, b Diagnostic) int { return cmp.Or(strings.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line)) })
	seen := map[Diagnostic]bool{}
	return slices.DeleteFunc(list, func(diagnostic Diagnostic) (isDuplicate bool) {
		isDuplicate, seen[diagnostic] = seen[diagnostic], true
		return isDuplicate
	})
}

// rejectInvalid replaces the files that failed at the earliest stage, and reports whether there were any. The errors of
// the others may be a consequence, so the next pass checks them again.
func (l *load) rejectInvalid(pass *linker, selected map[string]fileVersion) bool {
	invalid := slices.DeleteFunc(slices.Clone(pass.builders), func(b *builder) bool { return len(b.errors) == 0 })
	if len(invalid) == 0 {
		return false
	}
	earliest := slices.MinFunc(invalid, func(a, b *builder) int { return cmp.Compare(a.failedStage, b.failedStage) }).failedStage
	for _, b := range invalid {
		if b.failedStage != earliest {
			continue
		}
		if b.version.isRetained { // such as after an upgrade
			b.errors = Diagnostics{{b.version.path, 1, "its last valid version cannot be used either: " + b.errors[0].Message}}
			delete(selected, b.version.getBaseName())
		} else {
			l.addPendingNames(b)
			l.retainLastValid(b.version.getBaseName(), selected)
		}
		l.diagnostics = append(l.diagnostics, b.errors...)
	}
	return true
}

// retainLastValid selects the last valid version of the named file, or none.
func (l *load) retainLastValid(name string, selected map[string]fileVersion) {
	delete(selected, name)
	l.replaced[name] = true
	if last, exists := l.state.Files[name]; exists {
		selected[name] = fileVersion{path: filepath.Join(l.directory, name), text: last.Text, isRetained: true}
	}
}

// namePattern finds the names in a file that cannot be decoded.
var namePattern = regexp.MustCompile(`\b(?:name|renamed_from)["']?\s*:\s*["']?([\w.-]+)`)

// addPendingNames records the job names and the pools in a file with errors.
func (l *load) addPendingNames(b *builder) {
	add := func(name string) { l.pendingNames[name] = append(l.pendingNames[name], b.version.path) }
	for _, d := range b.declarations {
		switch d.kind {
		case jobDeclaration:
			add(d.name)
		case poolDeclaration:
			l.pendingPools[d.name] = b.spec.Pools[d.name]
		}
	}
	if b.failedStage == stageDecode {
		for _, match := range namePattern.FindAllStringSubmatch(b.version.text, -1) {
			add(match[1])
		}
	}
}

// findPendingFile returns a file with errors, other than the one at path, that seems to define name. It returns "" if
// there is none.
func (l *load) findPendingFile(name, path string) string {
	if i := slices.IndexFunc(l.pendingNames[name], func(other string) bool { return other != path }); i >= 0 {
		return l.pendingNames[name][i]
	}
	return ""
}

// retainMovingJobs keeps the last valid version of each file that has lost a job to a file with errors, where the job
// would not run. It reports whether there were any.
func (l *load) retainMovingJobs(pass *linker, selected map[string]fileVersion) (hasRetained bool) {
	if len(l.pendingNames) == 0 {
		return false
	}
	for _, fileName := range slices.Sorted(maps.Keys(l.state.Files)) {
		path := filepath.Join(l.directory, fileName)
		if l.replaced[fileName] {
			continue
		}
		for _, text := range l.state.Files[fileName].Declarations {
			name, isJob := strings.CutPrefix(text, string(jobDeclaration)+" ")
			_, isRunning := l.state.TaskDigests[name]
			destination := l.findPendingFile(name, path)
			if isJob && isRunning && destination != "" && pass.claims[declarationKey{jobDeclaration, name}] == nil {
				l.retainLastValid(fileName, selected)
				l.diagnostics = append(l.diagnostics, Diagnostic{path, 1, "job " + strconv.Quote(name) + " has moved from this file to " + destination + ", which has errors"})
				hasRetained = true
				break
			}
		}
	}
	return hasRetained
}

func (l *load) buildState(file *File) State {
	state := State{Files: map[string]ValidVersion{}, Pools: file.Pools, TaskDigests: map[string]string{}}
	for _, b := range l.accepted {
		version := ValidVersion{Text: b.version.text}
		for _, d := range b.declarations {
			version.Declarations = append(version.Declarations, d.String())
		}
		slices.Sort(version.Declarations)
		state.Files[b.version.getBaseName()] = version
	}
	for _, entry := range file.Entries {
		state.TaskDigests[entry.Job.Name] = entry.TaskDigest()
	}
	return state
}
