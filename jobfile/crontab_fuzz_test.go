package jobfile

import (
	"errors"
	"strings"
	"testing"
)

// A crontab is either refused with diagnostics, or becomes a valid job file.
func FuzzCrontabConvertsToAValidFile(f *testing.F) {
	f.Add("MAILTO=ops@example.com\nCRON_TZ=Asia/Tokyo\nA='b c'\n*/5 1-3 * * mon cd /srv && ./report.sh --to=x >>log 2>&1 %input\n@daily date +\\%F\n")
	f.Add("SHELL=/bin/bash\nDB_PASSWORD=hunter2\n0 0 * * * curl https://user:secret@example.com/ # comment\n")
	f.Fuzz(func(t *testing.T, text string) {
		data, _, err := Crontab{}.Convert("f", strings.NewReader(text))
		if _, isDiagnostics := errors.AsType[Diagnostics](err); isDiagnostics {
			return
		} else if err != nil {
			t.Fatalf("the error %v has no line", err)
		}
		parseWithoutHandlers(t, string(data))
	})
}
