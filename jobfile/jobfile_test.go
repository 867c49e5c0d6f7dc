package jobfile

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/shardjob/shardjob/task/shell"
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func parseText(text string) (*File, error) { return Parse("f", strings.NewReader(text), Builtin()) }

// parseWithoutHandlers parses text and clears the handlers, which cannot be compared.
func parseWithoutHandlers(t *testing.T, text string) *File {
	t.Helper()
	file, err := parseText(text)
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, text)
	}
	for i := range file.Entries {
		file.Entries[i].Job.Handler = nil
	}
	for _, w := range file.workflows {
		for i := range w.Steps {
			w.Steps[i].Handler = nil
		}
	}
	return file
}

func TestEverySettingOfAJobHasAKey(t *testing.T) {
	entries := parseWithoutHandlers(t, readFile(t, "testdata/full.yaml")).Entries
	isSet := map[string]bool{} // in any entry, since the modes exclude each other
	var visit func(prefix string, v reflect.Value)
	visit = func(prefix string, v reflect.Value) {
		for field, value := range v.Fields() {
			name := prefix + field.Name
			isSet[name] = isSet[name] || value.Kind() == reflect.Func || !value.IsZero()
			if value.Kind() == reflect.Struct && field.Type != reflect.TypeFor[time.Time]() {
				visit(name+".", value)
			}
		}
	}
	for _, entry := range entries {
		visit("", reflect.ValueOf(entry.Job))
	}
	for name, set := range isSet {
		if !set {
			t.Errorf("the file did not set %s", name)
		}
	}
	entry := entries[0]
	job := entry.Job
	got := fmt.Sprintln(job.Shards, job.Timeout, job.Start.UTC(), job.End.UTC(), job.Retry, job.Priority, entry.Task.(*shell.Config).Env)
	if want := "4 1m0s 2026-12-31 23:00:00 +0000 UTC 2099-12-31 22:59:59.999 +0000 UTC {3 10s 1.5 1h0m0s 0.25} 1 map[LEVEL:3]\n"; got != want {
		t.Errorf("got  %swant %s", got, want)
	}
	if rule := entry.rule; rule.Timeout != 2*time.Hour || !rule.Supersede || rule.Condition.And[0].Job != "ping" || !rule.Condition.And[1].Or[0].All {
		t.Errorf("rule = %+v", rule)
	}
}

func TestEquivalentEncodingsAndSpellingsGiveTheSameJobs(t *testing.T) {
	clean := readFile(t, "testdata/full.yaml")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"CRLF":           strings.ReplaceAll(clean, "\n", "\r\n"),
		"BOM":            "\ufeff" + clean,
		"UTF-16":         utf16,
		"document marks": "---\n" + clean + "---\n",
		"comments":       regexp.MustCompile(`(?m)([}\]\d])$`).ReplaceAllString(clean, "$1 # 注释"),
		"quoted numbers": regexp.MustCompile(`(: )([\d.]+|true)([,}\n])`).ReplaceAllString(clean, `$1"$2"$3`),
		"other spellings": strings.NewReplacer("timeout: 1m", "timeout: 60 seconds", "run-all", "RUN_ALL", "supersede: true", "supersede: yes",
			"backlog: 10", "backlog: 010", "[extract]", "extract", `"0 6 * * MON-FRI"`, "0  6 * * MON-FRI", "<<: *defaults", "<<: [*defaults, {timeout: 9h}]").Replace(clean),
	} {
		if text == clean || !reflect.DeepEqual(parseWithoutHandlers(t, text), parseWithoutHandlers(t, clean)) {
			t.Errorf("%s: the text is the same, or the jobs are not", name)
		}
	}
}

// checkMarkedErrors checks that each line that ends in "#! part" has one error that contains part, and that there
// are no others.
func checkMarkedErrors(t *testing.T, text string, err error) {
	t.Helper()
	diagnostics, _ := errors.AsType[Diagnostics](err)
	for i, line := range strings.Split(text, "\n") {
		if _, part, marked := strings.Cut(line, "#! "); marked {
			if len(diagnostics) == 0 || diagnostics[0].Line != i+1 || !strings.Contains(diagnostics[0].Message, part) {
				t.Errorf("want %q on line %d (%s), got:\n%v", part, i+1, line, err)
				return
			}
			diagnostics = diagnostics[1:]
		}
	}
	if len(diagnostics) > 0 {
		t.Errorf("unexpected:\n%v\nin:%s", diagnostics, text)
	}
}

func TestEachErrorIsReportedOnceWithItsLine(t *testing.T) {
	for text := range strings.SplitSeq(readFile(t, "testdata/errors.txt"), "\n====") {
		_, err := parseText(text)
		checkMarkedErrors(t, text, err)
		if strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("a secret is shown: %v", err)
		}
	}
}

func TestFilesOverALimitAreRejected(t *testing.T) {
	bomb := "x-0: &c0 [a, a]\n"
	for i := 1; i < 15; i++ {
		bomb += fmt.Sprintf("x-%d: &c%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("{any_of: *c%d},", i-1), 9))
	}
	for text, want := range map[string]string{
		bomb + "jobs: [{name: a, shell: x, depends_on: *c14}]": "more than 2000000 values",
		"jobs: [&a {name: a, <<: *a}]":                         "contains itself",
		strings.Repeat("#", maxFileBytes+1):                    "16 MiB",
		"jobs:\n" + strings.Repeat("- {}\n", 5000):             "too many errors",
		"jobs:\n  - name: a\n    shell: caf\xe9\n":             "f:3: ",
	} {
		if _, err := parseText(text); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("want %q, got %.300v", want, err)
		}
	}
}

func TestMutatedFileParsesOrReportsValidLineNumbers(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	clean := readFile(t, "testdata/full.yaml")
	pieces := []string{"", "", "\n", "  ", "\t", ": ", "- ", "~", "[", "{}", "*defaults", "\"", "!", "-1", "\xff", "."}
	for range 500 {
		at := random.IntN(len(clean) - 8)
		text := clean[:at] + pieces[random.IntN(len(pieces))] + clean[at+random.IntN(8):]
		file, err := parseText(text)
		diagnostics, _ := errors.AsType[Diagnostics](err)
		if (file == nil) == (len(diagnostics) == 0) {
			t.Fatalf("got %v, %v for:\n%s", file, err, text)
		}
		for _, m := range diagnostics {
			if m.Line < 1 || m.Line > strings.Count(text, "\n")+1 {
				t.Fatalf("%v, in:\n%s", m, text)
			}
		}
	}
}
