package jobfile

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// stage orders the errors of a pass. An error can cause those of later stages in other files.
type stage int

const (
	stageDecode stage = iota + 1
	stageBuild
	stageDependencies
	stageSecrets
	// stageUnchanged is that of any error in a file that was valid with the same text.
	stageUnchanged
)

// linker builds the jobs of a set of files, and checks them against each other.
type linker struct {
	*load
	builders []*builder
	// owners has the first file that defines each job, workflow, step and queue.
	owners map[string]*builder
	// workflows has the position of each workflow, by name.
	workflows map[string]workflowPosition
	// pools has the declared sizes. undeclaredPools has those of other pools in use, which a retained file had or a
	// file with errors declares.
	pools, undeclaredPools map[string]int
	claims                 map[declarationKey][]claim
}

type workflowPosition struct {
	owner *builder
	index int
}

// link decodes and builds versions, and leaves the errors of each in its builder.
func (l *load) link(versions map[string]fileVersion) *linker {
	pass := &linker{
		load: l, owners: map[string]*builder{}, workflows: map[string]workflowPosition{},
		pools: map[string]int{}, undeclaredPools: map[string]int{}, claims: map[declarationKey][]claim{},
	}
	fieldCache := map[reflect.Type][]field{}
	var specs []*fileSpec
	for _, name := range slices.Sorted(maps.Keys(versions)) {
		b := pass.newBuilder(versions[name], fieldCache)
		pass.builders, specs = append(pass.builders, b), append(specs, &b.spec)
	}
	pass.endStage(stageDecode)
	inheritTimeZones(specs)
	for _, b := range pass.builders {
		if b.failedStage == stageDecode {
			l.addPendingNames(b)
		}
		b.reserveNames()
	}
	pass.checkWorkflowCalls()
	for _, b := range pass.builders {
		b.build()
	}
	pass.checkDeclarations()
	pass.endStage(stageBuild)
	pass.checkDependencies()
	pass.endStage(stageDependencies)
	if l.previous != nil {
		for _, b := range pass.builders {
			if len(b.errors) == 0 {
				b.readSecrets()
			}
		}
		pass.endStage(stageSecrets)
	}
	return pass
}

// endStage attributes the first errors of each file to completed.
func (l *linker) endStage(completed stage) {
	for _, b := range l.builders {
		if len(b.errors) > 0 && b.failedStage == 0 {
			if b.failedStage = completed; completed != stageDecode && !b.isChanged {
				b.failedStage = stageUnchanged
			}
		}
	}
}

// findCulprit returns the index of the file to which an error is attributed that involves all of files: the first that
// has changed, or else the first that is not retained. It returns -1 if all are retained or nil.
func findCulprit(files []*builder) int {
	if i := slices.IndexFunc(files, func(b *builder) bool { return b != nil && b.isChanged }); i >= 0 {
		return i
	}
	return slices.IndexFunc(files, func(b *builder) bool { return b != nil && !b.version.isRetained })
}

// isDefined reports whether a reference to the named job is valid.
func (b *builder) isDefined(name string) bool { return b.owners[name] != nil || b.isUnverifiable(name) }

// isUnverifiable reports whether a reference to name counts as remote. That is so if a file with errors seems to define
// it, so that those errors do not spread.
func (b *builder) isUnverifiable(name string) bool {
	workflow, _, _ := strings.CutLast(name, ".")
	return b.version.isRetained || cmp.Or(b.findPendingFile(name, b.version.path), b.findPendingFile(workflow, b.version.path)) != ""
}

// formatScope names the files in which a reference is looked up.
func (l *linker) formatScope() string {
	if l.directory != "" {
		return "this directory"
	}
	return "this file"
}

// mergeFiles returns the union of the files, which must have no errors.
func (l *linker) mergeFiles() *File {
	merged := &File{Pools: l.pools}
	maps.Copy(merged.Pools, l.undeclaredPools)
	for _, b := range l.builders {
		merged.Paths = append(merged.Paths, b.version.path)
		merged.Entries = append(merged.Entries, b.file.Entries...)
		merged.workflows = append(merged.workflows, b.file.workflows...)
		merged.alerts = append(merged.alerts, b.spec.Alerts...)
		merged.history = cmp.Or(merged.history, b.spec.History)
	}
	return merged
}
