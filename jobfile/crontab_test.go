package jobfile

import (
	"errors"
	"fmt"
	"os/exec"
	"os/user"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/task/shell"
)

func convertCrontab(t *testing.T, c Crontab, text string) (jobs []Entry, file string) {
	t.Helper()
	data, _, err := c.Convert("f", strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return parseWithoutHandlers(t, string(data)).Entries, string(data)
}

func TestCrontab(t *testing.T) {
	clean, c := readFile(t, "testdata/crontab"), Crontab{TimeZone: "Europe/Berlin", Home: "/home/app"}
	jobs, file := convertCrontab(t, c, clean)
	var got strings.Builder
	for _, entry := range jobs {
		config := entry.Task.(*shell.Config)
		fmt.Fprintln(&got, entry.Job.Name, "|", entry.Job.Cron, "|", entry.Job.TimeZone, "|", config.Script)
		if rest := fmt.Sprint(config.Interpreter, config.Env, config.Dir); rest != "[/bin/bash -c] map[GREETING:hello  world SHELL:/bin/bash]/home/app" {
			t.Errorf("%s has %s", entry.Job.Name, rest)
		}
	}
	want := `backup | 30 2 * * 1-5 | Europe/Berlin | cd /srv && TOKEN="${SECRET_TOKEN}" ./backup.sh --full >>backup.log 2>&1
backup-2 | @daily | Europe/Berlin | /usr/bin/backup --quick
date | */15 9-17 * jan,feb mon | Asia/Tokyo | date +%F
`
	if got.String() != want || !strings.Contains(file, "# The nightly backup\n") {
		t.Errorf("got:\n%swant:\n%sfrom:\n%s", &got, want, file)
	}
	if _, saved := convertCrontab(t, c, "\ufeff"+strings.ReplaceAll(strings.TrimSpace(clean), "\n", " \r\n")); saved != file {
		t.Errorf("with a BOM and CRLF it is:\n%s", saved)
	}
}

func TestPercentSignStartsStdin(t *testing.T) {
	for command, want := range map[string]string{
		`cat%one%$HOME 5\%%INPUT`:       "one\n$HOME 5%\nINPUT\n",
		`echo a; tr a-z A-Z # why%low%`: "a\nLOW\n",
		`printf '\%s\\n' "a: #b"`:       `a: #b\n`,
	} {
		jobs, _ := convertCrontab(t, Crontab{}, "* * * * * "+command)
		if got, err := exec.Command("sh", "-c", jobs[0].Task.(*shell.Config).Script).Output(); err != nil || string(got) != want {
			t.Errorf("%s prints %q, %v; want %q", command, got, err, want)
		}
	}
}

func TestASystemCrontabHasUsers(t *testing.T) {
	root, err := user.Lookup("root")
	if err != nil {
		t.Skip(err)
	}
	jobs, _ := convertCrontab(t, Crontab{System: true}, "17 *\t* * *\troot\tcd / && run-parts --report /etc/cron.hourly")
	if config := jobs[0].Task.(*shell.Config); config.User != "root" || config.Dir != root.HomeDir || jobs[0].Job.Name != "run-parts" {
		t.Errorf("%s has %+v", jobs[0].Job.Name, config)
	}
}

func TestUnconvertibleLineIsReportedWithItsCause(t *testing.T) {
	for _, test := range []struct {
		system     bool
		line, want string
	}{
		{false, "@reboot start", "init system"},
		{false, "61 * * * * x", "61"},
		{false, "0 0 12 * * MON x", "sixth time field"},
		{false, "* * * * *", "five time fields and a command"},
		{false, "CRON_TZ=Berlin", "IANA"},
		{false, "0 1 * * * root x", "--system"},
		{false, "0 1 * * * -n x", "options"},
		{false, "0 1 * * * caf\xe9", "UTF-8"},
		{true, "0 1 * * * /bin/x --all", "has a user"},
	} {
		_, _, err := Crontab{System: test.system}.Convert("f", strings.NewReader("\n"+test.line))
		if diagnostics, _ := errors.AsType[Diagnostics](err); len(diagnostics) != 1 || diagnostics[0].Line != 2 || !strings.Contains(diagnostics[0].Message, test.want) {
			t.Errorf("%q gives %v, want %q on line 2", test.line, err, test.want)
		}
	}
}
