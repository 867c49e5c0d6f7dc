package jobfile

import (
	"fmt"
	"strings"
	"testing"
)

func TestDependencySatisfiedByAWorkflowCallIsValid(t *testing.T) {
	_, err := parseText(`workflows:
  - {name: child, cron: "0 1 * * *", steps: [{name: load, shell: "true"}]}
  - {name: parent, cron: "0 3 * * *", steps: [{name: call, workflow: child}]}
jobs:
  - {name: down, cron: "0 3 * * *", shell: "true", depends_on: [{job: child.load}]}
`)
	if err != nil {
		t.Error(err)
	}
}

func TestUnsatisfiableDependencyIsAnError(t *testing.T) {
	const header = `workflows:
  - {name: up, cron: "0 1 * * *", steps: [{name: load, shell: "true"}]}
jobs:
  - name: down
    shell: "true"
    depends_on: [%s]
    %s
`
	for _, test := range []struct{ condition, schedule, wantError string }{
		{"{job: up}", `cron: "0 3 * * *"`, "can never be met"},
		{"{job: up.load}", `cron: "0 3 * * *"`, "can never be met"},
		{"{job: up}", `cron: "CRON_TZ=Asia/Tokyo 0 1 * * *"`, "can never be met"},
		{"{job: up, window: today}", `cron: "0 3 * * *"`, ""},
		{"{job: up.load}", `cron: "0 1 * * *"`, ""},
	} {
		_, err := parseText(fmt.Sprintf(header, test.condition, test.schedule))
		text := fmt.Sprint(err)
		if test.wantError == "" && err != nil || test.wantError != "" && (!strings.HasPrefix(text, "f:6:") || !strings.Contains(text, test.wantError)) {
			t.Errorf("%+v: got the error %v", test, err)
		}
	}
}
