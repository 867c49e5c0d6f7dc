package engine

import (
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

func TestAnInstanceRunsOnlyItsOwnTaskAndCapabilities(t *testing.T) {
	in := &Instance{liveRecord: newInstanceRegistration(record.Instance{})}
	job := &registry.Job{Active: &record.Active{}}
	job.Active.Annotations = map[string]string{record.AnnotationTask: "aaaa", record.AnnotationRequires: "future"}
	registration := &Job{TaskDigest: "aaaa", RequiredLabels: job.Active.RequiredLabels()}
	if in.canRun(registration, job) {
		t.Error("canRun = true before the capability is declared")
	}
	if in.declareCapabilities(registration); !in.canRun(registration, job) {
		t.Error("canRun = false with the task and the capability")
	}
	if in.canRun(&Job{TaskDigest: "bbbb"}, job) {
		t.Error("canRun = true with another task")
	}
}
