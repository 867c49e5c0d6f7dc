package depend

import (
	"maps"

	"github.com/shardjob/shardjob/registry"
)

// followRenames replaces each upstream job whose rename has ended with its new name. A run keeps the rule with which
// it began to wait, and another service can keep the old name indefinitely.
func (w *fireWait) followRenames() {
	for name := range w.upstream {
		newName := w.host.Env().Cache.ResolveJob(name).Name
		if newName == name {
			continue
		}
		view := w.getView(newName)
		w.cleanups = append(w.cleanups, view.subscribe(w.viewChanged), view.watchResults())
		w.Condition, w.upstream = w.Condition.replaceJob(name, newName), maps.Clone(w.upstream) // other waits share the map
		delete(w.upstream, name)
		w.upstream[newName] = view
	}
}

// resolveNames returns r, or a copy with the new names of its renamed upstream jobs, so that a cycle through a former
// name is detected.
func (r *jobRules) resolveNames(cache *registry.Cache) *jobRules {
	for _, name := range r.condition.ListJobs() {
		if newName := cache.ResolveJob(name).Name; newName != name {
			r = new(*r)
			r.condition, r.hasRenamedUpstream = r.condition.replaceJob(name, newName), true
			if r.startOn == name {
				r.startOn = newName
			}
		}
	}
	return r
}

// replaceJob returns a copy of c that names newName wherever c names oldName.
func (c Condition) replaceJob(oldName, newName string) Condition {
	replaceInParts := func(parts []Condition) (replaced []Condition) {
		for _, part := range parts {
			replaced = append(replaced, part.replaceJob(oldName, newName))
		}
		return replaced
	}
	if c.Job == oldName {
		c.Job = newName
	}
	c.And, c.Or = replaceInParts(c.And), replaceInParts(c.Or)
	return c
}
