package jobfile

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func computeTaskDigest(t *testing.T, taskText string) string {
	t.Helper()
	file, err := parseText("jobs:\n- name: cleanup\n  " + taskText + "\n")
	if err != nil {
		t.Fatal(err)
	}
	return file.Entries[0].annotateTask()[record.AnnotationTask]
}

func TestTaskDigestDependsOnTheTaskAndNotOnCredentials(t *testing.T) {
	for taskText, wantEqual := range map[string]bool{
		`shell: rm -r /srv/VALUE`:                                     false,
		`shell: mkdir -p /srv/VALUE`:                                  false,
		`shell: mysql -phunter2 -e 'DELETE FROM VALUE'`:               false,
		`shell: {script: ./clean, dir: /srv/VALUE}`:                   false,
		`exec: [clean, VALUE]`:                                        false,
		`http: https://example.com/VALUE?page=1`:                      false,
		"shell: x\n  dates: {VALUE: yesterday}":                       false,
		`container: {image: VALUE}`:                                   false,
		`sql: {driver: postgres, dsn: {env: DSN}, query: CALL VALUE}`: false,

		`shell: {script: ./clean, env: {ANY: VALUE}}`:                true,
		`shell: PGPASSWORD=VALUE psql`:                               true,
		`shell: mysqldump -pVALUE shop`:                              true,
		`shell: tool --api-key "two VALUE"`:                          true,
		`shell: sshpass -p VALUE ssh host`:                           true,
		`shell: curl -u me:VALUE example.com`:                        true,
		`shell: 'curl -H "Authorization: Bearer VALUE" example.com'`: true,
		`shell: psql postgres://me:VALUE@host/db`:                    true,
		`exec: [tool, --password, VALUE]`:                            true,
		`http: https://example.com/run?a=1&sig=VALUE`:                true,
		`http: {url: "https://example.com", headers: {X-A: VALUE}}`:  true,
		`http: {url: "https://example.com", body: VALUE}`:            true,
		`container: {image: tool, options: ["--env=ANY=VALUE"]}`:     true,
	} {
		first, second := computeTaskDigest(t, strings.ReplaceAll(taskText, "VALUE", "one")), computeTaskDigest(t, strings.ReplaceAll(taskText, "VALUE", "two"))
		if first == second != wantEqual {
			t.Errorf("%s: digests are %q and %q, want equal = %t", taskText, first, second, wantEqual)
		}
	}
}

func TestTaskDigestOfAQueueDiffersFromThatOfAJob(t *testing.T) {
	queue := parseWithoutHandlers(t, "queues: [{name: cleanup, shell: x}]").Entries[0]
	if got := queue.TaskDigest(); got == computeTaskDigest(t, "shell: x") {
		t.Errorf("both digests are %q", got)
	}
}

// A digest that changes between releases makes every job conflict during a rolling upgrade.
func TestTaskDigestIsStable(t *testing.T) {
	const want = "d86e"
	if got := computeTaskDigest(t, `shell: {script: ./clean, dir: /srv, grace: 2s, secrets: {B: {env: B}, A: {file: /a}}}`); got != want {
		t.Errorf("digest = %q, want %q", got, want)
	}
}
