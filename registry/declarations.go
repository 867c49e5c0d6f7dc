package registry

import "github.com/shardjob/shardjob/internal/model/record"

// TaskDigest returns the digest of the instance's task for a job, or "" if it has none.
func (i *Instance) TaskDigest(job string) string {
	if catalog := i.catalogs[getCatalogIndex(job)]; catalog != nil {
		return catalog.Tasks[job]
	}
	return ""
}

// TaskDigest returns the digest of the active task, or "" if the job has none.
func (j *Job) TaskDigest() string {
	if j.Active == nil {
		return ""
	}
	return j.Active.Annotations[record.AnnotationTask]
}

// ConflictsWith reports whether taskDigest and the active task's digest are both set and differ.
func (j *Job) ConflictsWith(taskDigest string) bool {
	return taskDigest != "" && j.TaskDigest() != "" && taskDigest != j.TaskDigest()
}

// Declarations compares what the instances declare of one job with what is stored. Each field lists
// instance ids. Draining instances are omitted.
type Declarations struct {
	Agreeing    []string // declare the stored spec
	Outvoted    []string // declare another spec, and run the job with the stored one
	Incumbents  []string // have the active task
	Conflicting []string // have another task, and do not run the job
}

// CompareDeclarations classifies the instances that have the job.
func (j *Job) CompareDeclarations(servers *Servers) (d Declarations) {
	spec, exists := j.Keys.Lookup(record.KeySpec)
	if !exists {
		return d
	}
	storedDigest := record.Digest(spec)
	for _, instance := range servers.Instances {
		if instance.Draining {
			continue
		}
		specDigest, _ := instance.LookupJob(j.Name)
		taskDigest := instance.TaskDigest(j.Name)
		if taskDigest != "" && taskDigest == j.TaskDigest() {
			d.Incumbents = append(d.Incumbents, instance.ID)
		}
		switch {
		case j.ConflictsWith(taskDigest):
			d.Conflicting = append(d.Conflicting, instance.ID)
		case specDigest == storedDigest:
			d.Agreeing = append(d.Agreeing, instance.ID)
		case specDigest != "":
			d.Outvoted = append(d.Outvoted, instance.ID)
		}
	}
	return d
}
