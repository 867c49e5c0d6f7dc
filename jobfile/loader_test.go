package jobfile

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/container"
	"github.com/shardjob/shardjob/task/httptask"
)

// fileTexts is the text of files by name. writeFiles removes a file whose text is empty.
type fileTexts map[string]string

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeFiles(t testing.TB, directory string, files fileTexts) string {
	t.Helper()
	for name, text := range files {
		path := filepath.Join(directory, name)
		if requireNoError(t, os.MkdirAll(filepath.Dir(path), 0o700)); text == "" {
			requireNoError(t, os.Remove(path))
		} else {
			requireNoError(t, os.WriteFile(path, []byte(text), 0o600))
		}
	}
	return directory
}

// formatJobs returns a file with a job for each flow mapping's content. Each job's description is version.
func formatJobs(version string, jobs ...string) string {
	text := "jobs:\n"
	for _, job := range jobs {
		text += fmt.Sprintf("  - {name: %s, description: %q, shell: echo}\n", job, version)
	}
	return text
}

func findEntry(t *testing.T, file *File, name string) Entry {
	t.Helper()
	i := slices.IndexFunc(file.Entries, func(e Entry) bool { return e.Job.Name == name })
	if i < 0 {
		t.Fatalf("there is no job %q", name)
	}
	return file.Entries[i]
}

// requireErrors checks that err has one line for each of want, which contains it once directory is removed.
func requireErrors(t *testing.T, directory string, err error, want ...string) {
	t.Helper()
	var got []string
	if err != nil {
		got = strings.Split(strings.ReplaceAll(err.Error(), directory+string(filepath.Separator), ""), "\n")
	}
	if !slices.EqualFunc(got, want, strings.Contains) {
		t.Fatalf("got the errors:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// testLoader is a Loader of a temporary directory.
type testLoader struct {
	*Loader
	t *testing.T
}

func newTestLoader(t *testing.T) testLoader {
	t.Parallel()
	return testLoader{&Loader{Path: t.TempDir(), Types: Builtin()}, t}
}

// requireLoad writes files and loads the directory. wantJobs has each job as NAME=DESCRIPTION, sorted.
func (l testLoader) requireLoad(files fileTexts, wantJobs string, wantErrors ...string) *File {
	l.t.Helper()
	writeFiles(l.t, l.Path, files)
	file, err := l.Load()
	requireErrors(l.t, l.Path, err, wantErrors...)
	var jobs []string
	for _, entry := range file.Entries {
		jobs = append(jobs, strings.TrimSuffix(entry.Job.Name+"="+entry.Job.Description, "="))
	}
	if slices.Sort(jobs); strings.Join(jobs, " ") != wantJobs {
		l.t.Fatalf("got the jobs %s, want %s", jobs, wantJobs)
	}
	return file
}

// restart keeps only what a runner stores.
func (l testLoader) restart() {
	data, err := json.Marshal(l.State)
	requireNoError(l.t, err)
	*l.Loader = Loader{Path: l.Path, Types: l.Types}
	requireNoError(l.t, json.Unmarshal(data, &l.State))
}

func TestFilesOfADirectoryReferToEachOther(t *testing.T) {
	file := newTestLoader(t).requireLoad(fileTexts{
		"a.yaml": formatJobs("", "settle, start_on: nightly.load, pool: db", `report, cron: "@daily", time_zone: Europe/Berlin, depends_on: nightly`) +
			"workflows: [{name: caller, steps: [{name: call, workflow: other}]}]",
		"b.yml": "pools: {db: 2}\nworkflows:\n" + `  - {name: nightly, cron: "@daily", time_zone: Europe/Berlin, steps: [{name: load, shell: x}]}` +
			"\n  - {name: other, steps: [{name: s, shell: x}]}",
		"c.YAML": "pools: {db: 2, mail: 1}",
	}, "caller nightly nightly.load other other.s report settle")
	if settle := findEntry(t, file, "settle"); settle.Job.TimeZone != "Europe/Berlin" || filepath.Base(settle.File) != "a.yaml" {
		t.Errorf("settle has the zone %q and the file %s", settle.Job.TimeZone, settle.File)
	}
	if want := map[string]int{"db": 2, "mail": 1}; !maps.Equal(file.Pools, want) {
		t.Errorf("Pools = %v, want %v", file.Pools, want)
	}
}

func TestConflictsBetweenFilesAreReportedOnce(t *testing.T) {
	const route, call = "\nalerts: [{name: ops, jobs: x, webhook: {url: {env: URL}}}]", "workflows: [{name: %s, steps: [{name: s, workflow: %s}]}]"
	const workflow = "workflows: [{name: w, steps: [{name: s, shell: x}]}]"
	for _, test := range []struct{ a, b, want string }{
		{formatJobs("", "x", "y"), formatJobs("", "y"), `b.yaml:2: job "y": name: the name is already used at a.yaml:3`},
		{workflow, "\n" + workflow, `b.yaml:2: workflow "w": name: the name is already used at a.yaml:1`},
		{workflow, "queues: [{name: w.s, shell: x}]", `b.yaml:1: queue "w.s": name: the name is already used at a.yaml:1`},
		{route, "\n" + route, `b.yaml:3: alert "ops": name: the name is already used at a.yaml:2`},
		{"pools: {db: 2}", "\npools: {db: 3}", "b.yaml:2: pools.db: the size 3 conflicts with the size 2 at a.yaml:1"},
		{"history: {driver: sqlite, file: a}", "\nhistory: {driver: sqlite, file: b}", "b.yaml:2: history: it differs from the history at a.yaml:1"},
		{formatJobs("", "y, renamed_from: x"), formatJobs("", "x"), `a.yaml:2: job "y": renamed_from: the name "x" is still used at b.yaml:2`},
		{formatJobs("", "x, depends_on: y"), formatJobs("", "y, depends_on: x"), "a.yaml:2: job \"x\": depends_on: the dependencies form a cycle"},
		{fmt.Sprintf(call, "v", "w"), fmt.Sprintf(call, "w", "v"), "b.yaml:1: step \"s\": workflow: workflow calls form a cycle: v -> w -> v"},
		{formatJobs("", `x, cron: "0 1 * * *", depends_on: y`), formatJobs("", `y, cron: "0 2 * * *"`), "can never be met"},
		{formatJobs("", "x, depends_on: ratse"), formatJobs("", "rates"), `this directory has no job "ratse"`},
		{formatJobs("", "x, depends_on: y"), formatJobs("", "y") + "]", "b.yaml:3: this is not valid YAML"},
		{formatJobs("", "x"), "alerts: [{name: ops, webhook: {url: {env: URL}}}]", `add jobs: ["*"]`},
	} {
		directory := writeFiles(t, t.TempDir(), fileTexts{"a.yaml": test.a, "b.yaml": test.b})
		file, err := Read(directory, Builtin())
		if requireErrors(t, directory, err, test.want); file != nil {
			t.Errorf("Read returned a file with the error %v", err)
		}
	}
}

func TestRouteCoversItsOwnFileUnlessItNamesJobs(t *testing.T) {
	const text = "jobs: [{name: x, shell: x}]\nworkflows: [{name: w, steps: [{name: s, shell: x}]}]\n" +
		`alerts: [{name: own, webhook: {url: {env: URL}}}, {name: all, jobs: "*", webhook: {url: {env: URL}}}]`
	directory := writeFiles(t, t.TempDir(), fileTexts{"a.yaml": text, "b.yaml": formatJobs("", "y")})
	for path, want := range map[string]string{directory: "[w w.s x] [*]", filepath.Join(directory, "a.yaml"): "[] [*]"} {
		file, err := Read(path, Builtin())
		requireNoError(t, err)
		if got := fmt.Sprint(file.alerts[0].Jobs, file.alerts[1].Jobs); got != want {
			t.Errorf("the routes of %s cover %s, want %s", path, got, want)
		}
	}
}

func TestInvalidFileKeepsItsLastValidVersion(t *testing.T) {
	l := newTestLoader(t)
	l.requireLoad(fileTexts{"a.yaml": formatJobs("1", "x") + "pools: {db: 1}", "b.yaml": formatJobs("1", "y"), "c.yaml": formatJobs("1", "z")}, "x=1 y=1 z=1")
	l.requireLoad(fileTexts{"a.yaml": "jobs: [", "b.yaml": formatJobs("2", "y, pool: db, depends_on: x"), "c.yaml": "", "d.yaml": formatJobs("1", "added")},
		"added=1 x=1 y=2", "a.yaml:1: this is not valid YAML")
	l.restart()
	l.requireLoad(fileTexts{"e.yaml": formatJobs("1", "new, shards: 0")}, "added=1 x=1 y=2", "a.yaml:1: ", "e.yaml:2: ")
	l.requireLoad(fileTexts{"a.yaml": formatJobs("2", "x") + "pools: {db: 1}", "e.yaml": ""}, "added=1 x=2 y=2")
}

func TestFileThatRefersToARemovedJobOrPoolKeepsItsSettings(t *testing.T) {
	l := newTestLoader(t)
	l.requireLoad(fileTexts{"a.yaml": formatJobs("1", "x, pool: db, depends_on: y", "z, start_on: y"), "b.yaml": formatJobs("1", "y") + "pools: {db: 4}"}, "x=1 y=1 z=1")
	for range 2 {
		file := l.requireLoad(fileTexts{"b.yaml": formatJobs("2", "other")}, "other=2 x=1 z=1", `a.yaml:2: job "x": pool: `, `has no job "y"`, `a.yaml:3: job "z": start_on: `)
		if findEntry(t, file, "x").rule == nil || findEntry(t, file, "z").StartOn != "y" || file.Pools["db"] != 4 {
			t.Errorf("a dependency or the pool was dropped: %+v", file)
		}
		l.restart()
	}
}

func TestErrorOfAFileWithoutAValidVersionDoesNotSpread(t *testing.T) {
	file := newTestLoader(t).requireLoad(fileTexts{
		"a.yaml": formatJobs("1", "x, depends_on: [w.s, z]"), "b.yaml": "workflows: [{name: w, steps: [{name: s", "c.yaml": formatJobs("1", "z, time_zone: Mars") + "pools: {db: 2}",
		"d.yaml": formatJobs("1", "y, start_on: z, pool: db"),
	}, "x=1 y=1", "b.yaml:1: ", "c.yaml:2: ")
	if findEntry(t, file, "x").rule == nil || file.Pools["db"] != 2 {
		t.Errorf("a dependency or the pool was dropped: %+v", file)
	}
}

func TestEditThatConflictsWithAnotherFileIsTheOneRefused(t *testing.T) {
	l := newTestLoader(t)
	const incumbent = "pools: {db: 1}\nworkflows: [{name: w, steps: [{name: s, workflow: v}]}]\n"
	const valid = "pools: {db: 1}\nworkflows: [{name: v, steps: [{name: s, shell: x}]}]\n"
	for _, names := range [][2]string{{"a.yaml", "b.yaml"}, {"b.yaml", "a.yaml"}} {
		edited, other := names[0], names[1]
		l.State = State{}
		l.requireLoad(fileTexts{edited: valid + formatJobs("1", "y"), other: incumbent + formatJobs("1", "x, depends_on: y")}, "v v.s w x=1 y=1")
		for _, text := range []string{
			valid + formatJobs("2", "y", "x"),
			valid + formatJobs("2", "y, depends_on: x"),
			valid + formatJobs("2", "y", "z, renamed_from: x"),
			strings.Replace(valid, "db: 1", "db: 2", 1) + formatJobs("2", "y"),
			strings.Replace(valid, "shell: x", "workflow: w", 1) + formatJobs("2", "y"),
		} {
			l.requireLoad(fileTexts{edited: text}, "v v.s w x=1 y=1", edited+":")
		}
	}
}

func TestDuplicateNeverDisplacesTheJobThatRuns(t *testing.T) {
	l := newTestLoader(t)
	const duplicate = "jobs: [{name: x, description: duplicate, shell: other}]"
	l.requireLoad(fileTexts{"m.yaml": formatJobs("1", "x")}, "x=1")
	l.requireLoad(fileTexts{"a.yaml": duplicate, "m.yaml": formatJobs("2", "x")}, "x=2", "a.yaml:1: job \"x\": name: the name is already used at m.yaml:2")
	l.requireLoad(fileTexts{"m.yaml": "jobs: ["}, "x=2", "at m.yaml:2 in that file's last valid version", "m.yaml:1: ")
	l.requireLoad(fileTexts{"m.yaml": "", "z.yaml": formatJobs("3", "x")}, "x=3", "at z.yaml:2")
	l.State = State{TaskDigests: l.State.TaskDigests} // a new machine reads them from etcd
	l.requireLoad(nil, "x=3", "at z.yaml:2")
}

func TestJobThatMovesBetweenFilesIsNeverAbsent(t *testing.T) {
	l := newTestLoader(t)
	first := l.requireLoad(fileTexts{"a.yaml": formatJobs("1", "x, continuous: true", "y")}, "x=1 y=1")
	moved := l.requireLoad(fileTexts{"a.yaml": formatJobs("2", "y"), "b.yaml": formatJobs("1", "x, continuous: true")}, "x=1 y=2")
	if !findEntry(t, moved, "x").isEqual(findEntry(t, first, "x")) {
		t.Error("the move would restart a continuous job")
	}
	// The destination has an error, first of syntax and then of a value.
	for _, text := range []string{formatJobs("3", "x") + "]", formatJobs("3", "x, shards: 0"), formatJobs("3", "z, shards: 0, renamed_from: x")} {
		l.requireLoad(fileTexts{"b.yaml": "jobs: []", "c.yaml": text}, "x=1 y=2", `b.yaml:1: job "x" has moved from this file to c.yaml`, "c.yaml:")
	}
	l.requireLoad(fileTexts{"b.yaml": ""}, "x=1 y=2", "b.yaml:1: ", "c.yaml:")
	l.requireLoad(fileTexts{"c.yaml": formatJobs("3", "x")}, "x=3 y=2")
	// The source has an error.
	l.requireLoad(fileTexts{"a.yaml": formatJobs("4", "x", "y"), "c.yaml": "jobs: ["}, "x=3 y=2", "a.yaml:2: ", "c.yaml:1: ")
	l.requireLoad(fileTexts{"c.yaml": ""}, "x=4 y=4")
}

func TestUnreadableSecretAffectsOnlyItsFile(t *testing.T) {
	l := newTestLoader(t)
	const followers = "alerts: [{name: ops, webhook: {url: {file: url}}}]\nhistory: {driver: sqlite, dsn: {file: dsn}}"
	requireFollowers := func(file *File, want bool) {
		t.Helper()
		got, err := file.Followers()
		requireNoError(t, err)
		if requireNoError(t, got.Close()); (len(got.routes) == 1) != want || (got.history.DB != nil) != want {
			t.Errorf("got %+v, want a route and a history: %v", got, want)
		}
	}
	l.requireLoad(fileTexts{"a.yaml": formatJobs("1", "x") + followers, "url": "https://example.invalid", "dsn": ":memory:", "b.yaml": formatJobs("1", "y")}, "x=1 y=1")
	wantErrors := []string{`a.yaml:3: alert "ops": url: reading a secret`, "a.yaml:4: history: "}
	requireFollowers(l.requireLoad(fileTexts{"url": "", "dsn": "", "b.yaml": formatJobs("2", "y")}, "x=1 y=2", wantErrors...), true)
	l.restart()
	requireFollowers(l.requireLoad(nil, "x=1 y=2", wantErrors...), false)
}

func TestOnlyVisibleYAMLFilesOfTheDirectoryAreRead(t *testing.T) {
	l := newTestLoader(t)
	_, err := l.Load()
	requireErrors(t, l.Path, err, "has no .yaml or .yml file")

	files := fileTexts{"..2027_01/a.yaml": formatJobs("1", "x"), "..2027_02/a.yaml": formatJobs("2", "x"), "scripts/run.sh": "["}
	for _, name := range []string{".hidden.yaml", ".#a.yaml", "#a.yaml#", "a.yaml~", "a.yaml.bak", "a.yaml.dpkg-old", "schema.json", "old.yaml/a.yaml"} {
		files[name] = "["
	}
	writeFiles(t, l.Path, files)
	link := func(target, name string) {
		requireNoError(t, os.RemoveAll(filepath.Join(l.Path, name)))
		requireNoError(t, os.Symlink(target, filepath.Join(l.Path, name)))
	}
	link("..2027_01", "..data")
	link("..data/a.yaml", "a.yaml")
	if file := l.requireLoad(nil, "x=1"); !slices.Equal(file.SkippedDirectories, []string{filepath.Join(l.Path, "old.yaml")}) {
		t.Errorf("SkippedDirectories = %q", file.SkippedDirectories)
	}
	link("..2027_02", "..data")
	l.requireLoad(nil, "x=2")
	link("missing", "..data")
	l.requireLoad(nil, "x=2", "a.yaml:1: the file cannot be read")

	writeFiles(t, l.Path, fileTexts{"a.yaml": ""})
	if file, err := l.Load(); file != nil || err == nil || len(l.State.Files) != 1 {
		t.Errorf("an emptied directory gave %v, %v and the state %v", file, err, l.State)
	}
}

func TestRelativePathsOfADirectoryStartAtItsFiles(t *testing.T) {
	const text = "jobs: [{name: x, shell: {script: 'echo $KEY >out', secrets: {KEY: {file: key}}}}]"
	directory := writeFiles(t, t.TempDir(), fileTexts{"a.yaml": text, "key": "value"})
	file, err := Read(directory, Builtin())
	requireNoError(t, err)
	requireNoError(t, file.Entries[0].Job.Handler(t.Context(), &shardjob.Shard{}))
	if got := readFile(t, filepath.Join(directory, "out")); got != "value\n" {
		t.Errorf("the script wrote %q", got)
	}
	if alone := parseWithoutHandlers(t, text); alone.Entries[0].TaskDigest() != file.Entries[0].TaskDigest() {
		t.Error("the task's digest depends on the directory, so runners with other paths would conflict")
	}

	b := (&linker{load: &load{baseDirectory: "/base"}}).newBuilder(fileVersion{}, map[reflect.Type][]field{})
	for _, test := range [][2]task.Task{
		{&container.Config{Dir: "in", Volumes: []string{"./in:/in", "named:/a", "/b:/b"}}, &container.Config{Dir: "in", Volumes: []string{"/base/./in:/in", "named:/a", "/b:/b"}}},
		{&httptask.Config{CAFile: "ca", Bearer: task.Secret{File: "/key"}}, &httptask.Config{CAFile: "/base/ca", Bearer: task.Secret{File: "/key"}}},
	} {
		if got := b.resolvePaths("", test[0]); !reflect.DeepEqual(got, test[1]) {
			t.Errorf("got %+v, want %+v", got, test[1])
		}
	}

	writeFiles(t, directory, fileTexts{"a.yaml": "history: {driver: sqlite, file: testdata/crontab}"})
	_, err = Read(directory, Builtin())
	requireErrors(t, directory, err, "exists only in the working directory")
}

// BenchmarkLoadDirectory loads files of ten jobs each, which refer to the jobs and the pool of the first file. With
// invalid=true, every tenth file has an error.
func BenchmarkLoadDirectory(b *testing.B) {
	for _, hasInvalidFiles := range []bool{false, true} {
		for _, fileCount := range []int{100, 1000} {
			b.Run(fmt.Sprintf("invalid=%t/files=%d", hasInvalidFiles, fileCount), func(b *testing.B) {
				files, edits := fileTexts{}, fileTexts{}
				for i := range fileCount {
					name, jobs := fmt.Sprintf("team-%d.yaml", i), []string{fmt.Sprintf(`load-%d, cron: "@daily"`, i), fmt.Sprintf("settle-%d, start_on: load-0", i)}
					for j := range 8 {
						jobs = append(jobs, fmt.Sprintf(`report-%d-%d, cron: "@daily", pool: db, depends_on: load-%d`, i, j, i/2))
					}
					if files[name] = formatJobs("", jobs...) + "pools: {db: 3}"; hasInvalidFiles && i%10 == 0 {
						edits[name] = strings.Replace(files[name], "start_on: load-0", "start_on: missing", 1)
					}
				}
				loader := &Loader{Path: writeFiles(b, b.TempDir(), files), Types: Builtin()}
				_, err := loader.Load()
				requireNoError(b, err)
				writeFiles(b, loader.Path, edits)
				for b.Loop() {
					if file, err := loader.Load(); (err != nil) != hasInvalidFiles || len(file.Entries) != 10*fileCount {
						b.Fatalf("got %d jobs and the error %v", len(file.Entries), err)
					}
				}
				b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*fileCount), "µs/file")
			})
		}
	}
}
