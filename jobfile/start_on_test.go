package jobfile

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestStartOnInheritsTheNearestTimeZone(t *testing.T) {
	file := parseWithoutHandlers(t, `
jobs:
  - {name: last, start_on: w.s, shell: x}
  - {name: first, cron: "CRON_TZ=Asia/Tokyo 0 1 * * *", shell: x}
  - {name: own, start_on: first, time_zone: UTC, shell: x}
  - {name: after-own, start_on: own, shell: x}
workflows:
  - {name: w, start_on: first, steps: [{name: s, shell: x}]}`)
	zones := map[string]string{}
	for _, entry := range file.Entries {
		zones[entry.Job.Name] = entry.Job.TimeZone
	}
	if got, want := fmt.Sprint(zones), "map[after-own:UTC first: last:Asia/Tokyo own:UTC w:Asia/Tokyo w.s:Asia/Tokyo]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestStartOnRunsAChainWithTheFirstFireTime(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	startFile(c, fmt.Sprintf(`
x-task: &task {dir: %s, script: 'echo "$SHARDJOB_JOB $SHARDJOB_FIRE_DATE" >>runs'}
jobs:
  - {name: first, time_zone: Asia/Tokyo, shell: *task}
  - {name: last, start_on: w, depends_on: first, shell: *task}
workflows:
  - {name: w, start_on: first, steps: [{name: s, shell: *task}]}`, dir))
	c.SendTrigger("first", admin.TriggerOptions{FireTime: time.Date(2024, time.February, 29, 23, 0, 0, 0, time.UTC)})
	waitForFileContent(t, filepath.Join(dir, "runs"), "first 2024-03-01\nw.s 2024-03-01\nlast 2024-03-01\n")
}
