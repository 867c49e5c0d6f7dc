package workflowstore

import "slices"

// FindFinalizers returns the "failure" and "always" steps that were declared without parents. The stored graph has no
// flag for them: it ends with them and their descendants, and their After has all steps before that part. A step with
// one parent is never included.
func (g *Graph) FindFinalizers() map[string]bool {
	for bodyLength, step := range g.Steps {
		if step.When == "" || len(step.After) != bodyLength || bodyLength < 2 {
			continue
		}
		if finalizers := findFinalizersInTail(g.Steps[bodyLength:], bodyLength); finalizers != nil {
			return finalizers
		}
	}
	return nil
}

// findFinalizersInTail returns nil unless each step of tail is a finalizer or the descendant of one.
func findFinalizersInTail(tail []Step, bodyLength int) map[string]bool {
	finalizers, isInTail := map[string]bool{}, map[string]bool{}
	for _, step := range tail {
		if !slices.ContainsFunc(step.After, func(parent string) bool { return isInTail[parent] }) {
			if step.When == "" || len(step.After) != bodyLength {
				return nil
			}
			finalizers[step.Name] = true
		}
		isInTail[step.Name] = true
	}
	return finalizers
}
