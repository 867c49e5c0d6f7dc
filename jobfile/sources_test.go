package jobfile

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func formatStepStates(c *cluster.Cluster, request admin.Request) string {
	var states []string
	for _, step := range c.Must(c.Admin.WorkflowRun(c.Ctx, request.Job, admin.WorkflowQuery{Request: request.ID})).Steps {
		states = append(states, fmt.Sprintf("%s=%s", step.Name, step.State))
	}
	return strings.Join(states, " ")
}

func TestBranchComparesTheOutputAsText(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	startFile(c, `
workflows:
  - name: w
    steps:
      - {name: choose, shell: '"$SHARDJOB_CTL" output "$SHARDJOB_PARAMETER"'}
      - {name: a, if: {step: choose, output: yes}, shell: "true"}
      - {name: b, if: {step: choose, output: true}, shell: "true"}
      - {name: c, if: {step: choose, output: 01}, shell: "true"}
      - {name: join, after: [a, b, c], shell: "true"}`)
	for output, want := range map[string]string{
		"yes":  "choose=succeeded a=succeeded b=skipped c=skipped join=succeeded",
		"true": "choose=succeeded a=skipped b=succeeded c=skipped join=succeeded",
		"01":   "choose=succeeded a=skipped b=skipped c=succeeded join=succeeded",
		"1":    "choose=failed a=interrupted b=interrupted c=interrupted join=interrupted",
	} {
		request := c.SendTrigger("w", admin.TriggerOptions{Parameter: output})
		c.WaitForOutcome(request)
		if got := formatStepStates(c, request); got != want {
			t.Errorf("output %s: got %s, want %s", output, got, want)
		}
	}
}

func TestForEachPassesEachElementAndRerunsOnlyTheFailedOne(t *testing.T) {
	t.Parallel()
	c, dir := cluster.New(t), t.TempDir()
	startFile(c, fmt.Sprintf(`
workflows:
  - name: w
    steps:
      - {name: plan, shell: {dir: %[1]s, script: '"$SHARDJOB_CTL" output <plan'}}
      - name: each
        for_each: plan
        shell:
          dir: %[1]s
          script: |
            echo "$SHARDJOB_TASK_INDEX $SHARDJOB_TASK" >>calls
            test "$SHARDJOB_TASK" != 7 || test -e repaired
            "$SHARDJOB_CTL" output "1$SHARDJOB_TASK_INDEX"
      - {name: reduce, after: each, shell: {dir: %[1]s, script: 'echo "$SHARDJOB_OUTPUT_EACH" >results'}}`, dir))
	c.RequireNoError(os.WriteFile(filepath.Join(dir, "plan"), []byte(`["it's $HOME", 7, {"id":1}]`), 0o600))

	c.RequireOutcome(c.SendTrigger("w", admin.TriggerOptions{}), admin.Failed)
	c.RequireNoError(os.WriteFile(filepath.Join(dir, "repaired"), nil, 0o600))
	c.RequireOutcome(c.Must(c.Admin.Rerun(c.Ctx, "w", admin.RerunOptions{})), admin.Succeeded)
	waitForFileContent(t, filepath.Join(dir, "calls"), "0 it's $HOME\n1 7\n2 {\"id\":1}\n1 7\n")
	waitForFileContent(t, filepath.Join(dir, "results"), "[10,11,12]\n")
}

func TestHTTPTasksAroundAForEachGetNoArrayAsAHeader(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	address, receive := startRecordingServer(t)
	element := strings.Repeat("x", 5000) // over the limit of a header
	startFile(c, fmt.Sprintf(`
workflows:
  - name: w
    steps:
      - {name: plan, shell: '"$SHARDJOB_CTL" output ''["%[2]s","b"]'''}
      - {name: each, for_each: plan, http: {url: "%[1]s", body_from: task}}
      - {name: last, after: each, http: {url: "%[1]s", body_from: output_plan}}`, address, element))
	c.RequireOutcome(c.SendTrigger("w", admin.TriggerOptions{}), admin.Succeeded)

	keys := map[string]bool{}
	for _, want := range []string{"0 " + element, "1 b", ` ["` + element + `","b"]`} {
		request := receive()
		if got := request.header.Get("Shardjob-Task-Index") + " " + request.body; got != want {
			t.Errorf("got %.40q, want %.40q", got, want)
		}
		if got := request.header.Get("Shardjob-Output-Plan") + request.header.Get("Shardjob-Output-Each"); got != "" {
			t.Errorf("a header has the array %.40q", got)
		}
		keys[request.header.Get("Idempotency-Key")] = true
	}
	if len(keys) != 3 {
		t.Errorf("3 requests have the idempotency keys %v", keys)
	}
}
