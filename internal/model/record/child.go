package record

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

// An extension composes jobs with the capabilities in this file. They are stored data, not code, so every
// instance, leader and client applies them. The stored names are those of the first release.

// AnnotationOwner names the job that owns this one. An owned job is named "<owner>.<name>", has its owner's fire
// times, and takes each request's priority even if that is the default.
const AnnotationOwner = "shardjob/step-of"

// Owner returns the value of AnnotationOwner, or "".
func (s *Settings) Owner() string { return s.Annotations[AnnotationOwner] }

// AnnotationWorkflow marks a job whose run only makes child requests, its steps, and waits for them.
const AnnotationWorkflow = "shardjob/workflow"

// IsRunningSteps reports whether a run of the job with waitReason waits for a step that is not blocked. Such a
// reason is "its steps" or a FormatNames of "step", which ", and " may follow. That of a blocked run is
// "step NAME, which waits for …".
func (s *Settings) IsRunningSteps(waitReason string) bool {
	if s.Annotations[AnnotationWorkflow] == "" {
		return false
	}
	names, _, _ := strings.Cut(waitReason, ", and ")
	name, isSingleStep := strings.CutPrefix(names, "step ")
	return waitReason == "its steps" || strings.HasPrefix(names, "steps ") || isSingleStep && !strings.Contains(name, " ")
}

// A child request's ID is childRequestPrefix and childRequestDigits hexadecimal digits.
const (
	childRequestPrefix = "step-"
	childRequestDigits = 20
)

// DeriveChildRequestID returns the ID of a child request: one that a run of another job makes and waits for.
func DeriveChildRequestID(source string) string {
	sum := sha256.Sum256([]byte(source))
	return childRequestPrefix + hex.EncodeToString(sum[:childRequestDigits/2])
}

// IsChildRequest reports whether id comes from DeriveChildRequestID. A pause or a disabled item delays such a request
// and never skips it, because the caller would continue with partial results.
func IsChildRequest(id string) bool {
	digits, hasPrefix := strings.CutPrefix(id, childRequestPrefix)
	return hasPrefix && len(digits) == childRequestDigits && strings.Trim(digits, "0123456789abcdef") == ""
}

// Envelope wraps a request's parameter. An extension embeds it in a record that has its own members.
type Envelope struct {
	Format
	// Callers is the chain of jobs whose runs wait for the request, outermost first. It is never omitted, which
	// distinguishes an Envelope from a plain parameter.
	Callers   []string `json:"shardjob_callers"`
	Parameter string   `json:"parameter,omitzero"`
	// AllowsOverlap is set if one of Callers has OverlapAllow, so that the requests of its fires overlap.
	AllowsOverlap bool `json:"allows_overlap,omitzero"`
}

func (e *Envelope) setParameter(parameter string) { e.Parameter = parameter }

// ParseEnvelope parses a request's parameter as R, which is or embeds Envelope. Any other text becomes the Parameter
// of a zero R.
func ParseEnvelope[R Record, P interface {
	*R
	setParameter(string)
}](parameter string) (envelope R) {
	if strings.HasPrefix(parameter, `{"v":1,"shardjob_callers":`) {
		if decoded, err := Decode[R]([]byte(parameter)); err == nil {
			return *decoded
		}
	}
	P(&envelope).setParameter(parameter)
	return envelope
}
