package record

// AnnotationPaused marks a spec with shardjob.Job.Paused. It needs no capability, because the instance that stores such
// a spec also stores the operator key, which every release applies.
const AnnotationPaused = "shardjob/paused"

// DeclaresPause reports whether the settings have [AnnotationPaused].
func (s *Settings) DeclaresPause() bool { return s.Annotations[AnnotationPaused] == "true" }
