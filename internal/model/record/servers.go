package record

import (
	"fmt"
	"strings"

	"github.com/shardjob/shardjob/internal/model/compact"
)

// Instance is the live record of one running scheduler.
type Instance struct {
	Format
	Host     string            `json:"host"`
	PID      int               `json:"pid"`
	Labels   map[string]string `json:"labels,omitempty"`
	Weight   int               `json:"weight,omitzero"`
	Jobs     int               `json:"jobs"` // the job count; its Catalog records name them
	Started  Time              `json:"started"`
	Draining bool              `json:"draining,omitzero"`
	LogURL   string            `json:"log_url,omitzero"` // where it serves its attempts' logs
	Address  string            `json:"address,omitzero"` // where it receives routed requests
	Pools    map[string]int    `json:"pools,omitempty"`  // the size that it declares for each pool

	// Retention is nil for an instance that does not publish its settings.
	Retention    *Retention `json:"retention,omitzero"`
	NoCompaction bool       `json:"no_compaction,omitzero"`

	Clock  Time `json:"clock"`           // its wall clock when it wrote this
	Jumped bool `json:"jumped,omitzero"` // its wall clock has jumped since it started
	Skewed bool `json:"skewed,omitzero"` // its clock differs from the majority's by over MaxSkew, so it runs nothing

	// Stuck lists, by job, the items whose handlers were cancelled and have not returned.
	Stuck map[string]Items `json:"stuck,omitempty"`
}

// Catalog is a partition of an instance's jobs: for each name, the digest of its spec. The digest is empty for a job
// that is unregistered but still has items on the instance, or whose task conflicts with the active one.
type Catalog struct {
	Format
	Jobs map[string]string `json:"jobs"`
	// Tasks has the [AnnotationTask] of each registered job that has one.
	Tasks map[string]string `json:"tasks,omitempty"`
}

// AnnotationTask is a digest of a job's task. Instances with different digests never share the job.
const AnnotationTask = "shardjob/task"

// Declaration is one job's entry in a Catalog.
type Declaration struct{ SpecDigest, TaskDigest string }

// Add puts a job in the catalog.
func (c *Catalog) Add(job string, declaration Declaration) {
	if c.Jobs == nil {
		c.Jobs, c.Tasks = map[string]string{}, map[string]string{}
	}
	if c.Jobs[job] = declaration.SpecDigest; declaration.TaskDigest != "" {
		c.Tasks[job] = declaration.TaskDigest
	}
}

// FormatInstances formats ids for a message.
func FormatInstances(ids []string) string { return FormatNames("instance", ids) }

// FormatNames formats noun and the first few of names for a message.
func FormatNames(noun string, names []string) string {
	const maxNames = 3
	switch {
	case len(names) == 1:
		return noun + " " + names[0]
	case len(names) > maxNames:
		return fmt.Sprintf("%ss %s and %d more", noun, strings.Join(names[:maxNames], ", "), len(names)-maxNames)
	}
	return noun + "s " + strings.Join(names, ", ")
}

// Assignment maps each item of a job to its desired holder.
type Assignment struct {
	Format
	Epoch int64                      `json:"epoch"`
	Count int                        `json:"count"`
	Items compact.Map[string, Items] `json:"items,omitzero"`
	// Rotation is set for a job whose one item moves to the next instance after each run.
	Rotation []string `json:"rotation,omitempty"`
	// Orphaned has the items that have no instance because theirs has left, by that instance.
	Orphaned map[string]Items `json:"orphaned,omitempty"`
	// Problem is the reason why some item has no instance.
	Problem string `json:"problem,omitzero"`
}

// SetOwners sets Count and Items from each item's instance, or "" where it has none.
func (a *Assignment) SetOwners(owners []string) {
	a.Count, a.Items = len(owners), compact.Map[string, Items]{}
	for item, owner := range owners {
		if owner != "" {
			a.Items.Put(owner, append(a.Items.Get(owner), item))
		}
	}
}

// Owners returns each item's instance, or "" where it has none.
func (a *Assignment) Owners() []string {
	owners := make([]string, min(max(a.Count, 0), MaxShards))
	for instance, items := range a.Items.All {
		for _, item := range items {
			if item < len(owners) {
				owners[item] = instance
			}
		}
	}
	return owners
}

// RotationOwner returns the instance of Rotation that should hold an item after turn runs.
func (a *Assignment) RotationOwner(turn int64) string {
	return a.Rotation[uint64(turn)%uint64(len(a.Rotation))]
}

// IsAssignedTo reports whether instance should hold item after turn runs.
func (a *Assignment) IsAssignedTo(instance string, item int, turn int64) bool {
	if len(a.Rotation) > 0 {
		return a.RotationOwner(turn) == instance
	}
	return a.Items.Get(instance).Has(item)
}
