package record

// AnnotationDeadline stores shardjob.Job.Deadline. It needs no capability, since it does not affect a run.
const AnnotationDeadline = "shardjob/deadline"

// Deadline returns the value of AnnotationDeadline, or "".
func (s *Settings) Deadline() string { return s.Annotations[AnnotationDeadline] }
