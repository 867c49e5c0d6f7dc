package jobconfig

import (
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestDeclaredPauseOverwritesAnyOperatorValueButFalse(t *testing.T) {
	spec := &record.Spec{}
	spec.Annotate(record.AnnotationPaused, "true")
	for value, want := range map[string]bool{"true": true, "invalid": true, "false": false, " No ": false} {
		if got := NeedsDeclaredPause(record.Encode(spec), map[string]string{record.KeyPaused: value}, &record.Active{}); got != want {
			t.Errorf("with paused=%q NeedsDeclaredPause = %t, want %t", value, got, want)
		}
	}
}
