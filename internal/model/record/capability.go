package record

import (
	"maps"
	"slices"
	"strings"
)

// AnnotationRequires lists, separated by spaces, the capabilities that an instance needs to run the
// job. A setting that an older release would ignore with a wrong result must add one.
const AnnotationRequires = "shardjob/requires"

// capabilityLabelPrefix starts the instance label that declares a capability.
const capabilityLabelPrefix = "shardjob/capability/"

// Annotate sets an annotation in a copy of Annotations, which can be the caller's map.
func (s *Settings) Annotate(key, value string) {
	annotations := make(map[string]string, len(s.Annotations)+1)
	maps.Copy(annotations, s.Annotations)
	annotations[key] = value
	s.Annotations = annotations
}

// RequireCapability adds capability to [AnnotationRequires].
func (s *Settings) RequireCapability(capability string) {
	if required := strings.Fields(s.Annotations[AnnotationRequires]); !slices.Contains(required, capability) {
		s.Annotate(AnnotationRequires, strings.Join(append(required, capability), " "))
	}
}

// RequiredLabels returns the instance label of each capability in [AnnotationRequires].
func (s *Settings) RequiredLabels() (labels []string) {
	for capability := range strings.FieldsSeq(s.Annotations[AnnotationRequires]) {
		labels = append(labels, capabilityLabelPrefix+capability)
	}
	return labels
}

// RestrictPlacement appends RequiredLabels to the selector. Every release preserves and applies a
// selector, so even a leader that has no notion of capabilities assigns only to capable instances.
func (s *Settings) RestrictPlacement() {
	for _, label := range s.RequiredLabels() {
		if strings.TrimSpace(s.Placement.Selector) != "" {
			label = "," + label
		}
		s.Placement.Selector += label
	}
}

// HasLabels reports whether the instance has all of the labels, with any values.
func (i *Instance) HasLabels(labels []string) bool {
	for _, label := range labels {
		if _, exists := i.Labels[label]; !exists {
			return false
		}
	}
	return true
}
