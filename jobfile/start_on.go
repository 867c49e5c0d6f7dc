package jobfile

import (
	"cmp"
	"maps"
	"strings"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// inheritTimeZones gives each job and workflow with start_on, and without time_zone, the zone of the nearest upstream in
// specs that has one. In UTC its dates could be a day off those of the fire that starts it.
func inheritTimeZones(specs []*fileSpec) {
	schedules := map[string]*scheduleSpec{}
	for _, spec := range specs {
		for i := range spec.Workflows {
			w := &spec.Workflows[i]
			schedules[w.Name] = &w.scheduleSpec
			for _, step := range w.Steps {
				schedules[w.Name+"."+step.Name] = &w.scheduleSpec
			}
		}
		for i := range spec.Jobs {
			schedules[spec.Jobs[i].Name] = &spec.Jobs[i].scheduleSpec
		}
	}
	visited := map[*scheduleSpec]bool{}
	var inherit func(s *scheduleSpec)
	inherit = func(s *scheduleSpec) {
		if visited[s] || s.StartOn == nil || s.TimeZone != "" {
			return
		}
		visited[s] = true
		if upstream := schedules[s.StartOn.Job]; upstream != nil {
			inherit(upstream)
			zone := timeline.ZoneName(upstream.Cron, strings.TrimSpace(upstream.TimeZone))
			if _, err := cron.LoadZone(zone); err == nil { // the error is the upstream's
				s.TimeZone = zone
			}
		}
	}
	for _, s := range schedules {
		inherit(s)
	}
}

// buildStartOn returns the upstream job of the entry at path, or "" if there is none or it is unknown.
func (b *builder) buildStartOn(path string, spec scheduleSpec) string {
	upstream := cmp.Or(spec.StartOn, &upstreamSpec{})
	if upstream.Job != "" && !upstream.Remote && !b.isDefined(upstream.Job) {
		b.addError(path+".start_on", "%s has no job %.60q (write {job: %.60[2]s, remote: true} if it is registered elsewhere)%s",
			b.formatScope(), upstream.Job, b.suggestName(upstream.Job, maps.Keys(b.owners)))
		return ""
	}
	return upstream.Job
}
