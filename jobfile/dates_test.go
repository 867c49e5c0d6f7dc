package jobfile

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestDeadlineAcceptsTheUsualSpellings(t *testing.T) {
	for text, want := range map[string]string{
		`"06:00"`: "06:00", "6:00": "06:00", "18:30:15": "18:30:15", "06:00:00": "06:00", "0:00": "00:00", "6：00": "06:00",
		"6am": "06:00", "6 PM": "18:00", "6:30 p.m.": "18:30", "12am": "00:00", "12:15pm": "12:15",
		"6h": "6h0m0s", "90 minutes": "1h30m0s", "2d": "48h0m0s",
	} {
		if got := parseWithoutHandlers(t, "jobs:\n- name: a\n  shell: x\n  deadline: "+text).Entries[0].Job.Deadline; got != want {
			t.Errorf("deadline: %s: got %q, want %q", text, got, want)
		}
	}
}

func TestStepsAndTimersReceiveTheirDates(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	startFile(c, fmt.Sprintf(`
x-task: &task {dir: %s, script: 'echo "$SHARDJOB_DATE_DAY $SHARDJOB_DATE_MONTH" >"$SHARDJOB_JOB"'}
workflows:
  - name: w
    time_zone: Asia/Tokyo
    dates: {day: yesterday, month: {offset: last month, format: yyyyMM}}
    steps:
      - {name: inherits, shell: *task}
      - {name: overrides, dates: {day: today}, shell: *task}
queues:
  - {name: q, shards: 1, dates: {day: yesterday, month: {format: yyyyMM}}, shell: *task}`, dir))

	fireTime := time.Date(2024, time.February, 29, 23, 0, 0, 0, time.UTC) // 1 March in Tokyo
	c.RequireOutcome(c.SendTrigger("w", admin.TriggerOptions{FireTime: fireTime}), admin.Succeeded)
	setTimer(c, "q", "a", "null", fireTime)
	for job, want := range map[string]string{"w.inherits": "2024-02-29 202402\n", "w.overrides": "2024-03-01 202402\n", "q": "2024-02-28 202402\n"} {
		waitForFileContent(t, filepath.Join(dir, job), want)
	}
}
