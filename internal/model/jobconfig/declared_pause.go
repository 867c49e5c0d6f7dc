package jobconfig

import (
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
)

// NeedsDeclaredPause reports whether the write that stores spec must also set the operator key "paused". That is so
// for the first spec of a job that declares a pause, unless an operator has set the key to false. keys and active are
// the job's state before that write.
func NeedsDeclaredPause(spec string, keys map[string]string, active *record.Active) bool {
	// A key that is true already is put again, which makes a timed pause indefinite.
	if isPaused, err := ParseBool(keys[record.KeyPaused]); err == nil && !isPaused {
		return false
	}
	// The stored spec covers an active that was deleted, or that an older release has rewritten.
	return (active == nil || !active.HasDeclaredPause) && declaresPause(spec) && !declaresPause(keys[record.KeySpec])
}

func declaresPause(encodedSpec string) bool {
	if !strings.Contains(encodedSpec, record.AnnotationPaused) {
		return false // most jobs then need no decoding
	}
	spec, err := record.Decode[record.Spec]([]byte(encodedSpec))
	return err == nil && spec.DeclaresPause()
}
