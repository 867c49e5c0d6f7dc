package jobfile

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/task/shell"
)

// convertWithNotes returns the converted file, its text, and the notes with one on each line.
func convertWithNotes(t *testing.T, c Crontab, crontab string) (file *File, text, notes string) {
	t.Helper()
	data, noteList, err := c.Convert("f", strings.NewReader(crontab))
	if err != nil {
		t.Fatalf("converting %q: %v", crontab, err)
	}
	return parseWithoutHandlers(t, string(data)), string(data), Diagnostics(noteList).Error()
}

func TestConvertedJobIsNamedAfterItsScript(t *testing.T) {
	t.Parallel()
	for command, want := range map[string]string{
		"if test -x /usr/sbin/rotate; then /usr/sbin/rotate -q; fi":   "rotate",
		"env X=1 python3 report.py":                                   "report",
		"/usr/bin/python3.12 -u -W ignore -m billing.close":           "billing.close",
		"flock -n -w 5 /tmp/lock nice -n 19 ionice -c 3 /opt/sync.sh": "sync",
		`flock /tmp/lock -c "cd /srv && php -d a=1 cron.php"`:         "cron",
		"sudo -u app timeout -k 5 1h $HOME/bin/export --all":          "export",
		`[ "$(date +\%d)" = 01 ] && . ./env && bash -lc ./monthly.sh`: "monthly",
		"sleep $((RANDOM \\% 60)); java -Xmx1g -jar /opt/etl.jar":     "etl",
		"$PYTHON /srv/index.py":                                       "index",
		"python3 -c 'print(1)'":                                       "python3",
		"perl -e 'sleep 9' && certbot -q renew":                       "certbot",
		"echo hi; exit 1":                                             "echo",
		"backup.sh >$(date +%F).log":                                  "backup",
		"$COMMAND argument":                                           "job",
	} {
		if file, _, _ := convertWithNotes(t, Crontab{}, "0 1 * * * "+command); file.Entries[0].Job.Name != want {
			t.Errorf("%s: got name %q, want %q", command, file.Entries[0].Job.Name, want)
		}
	}
}

func TestUserColumnIsNotConvertedToScript(t *testing.T) {
	t.Parallel()
	for command, isUserColumn := range map[string]bool{
		"www-data php x.php":                      true,
		"nobody cleanup":                          true,
		"no-such-user cd /srv && ./run":           true,
		"no-such-user /usr/bin/backup":            true,
		"no-such-user /srv/app/run.sh":            true,
		"mail -s subject ops":                     false,
		"sync && backup":                          false,
		"php /usr/local/bin/wp cron":              false,
		"nice python3 report.py":                  false,
		"no-such-program renew --quiet":           false,
		"no-such-program /etc/no-such-program.cf": false,
	} {
		_, _, err := Crontab{SkipUnsupported: true}.Convert("f", strings.NewReader("@daily true\n17 * * * * "+command))
		if isUserColumn != strings.Contains(fmt.Sprint(err), "f:2: ") || isUserColumn != strings.Contains(fmt.Sprint(err), "--system") {
			t.Errorf("%s: got error %v; user column: %t", command, err, isUserColumn)
		}
	}
	if _, _, err := (Crontab{System: true}).Convert("f", strings.NewReader("17 * * * * php x.php")); err == nil {
		t.Error("php was accepted as the user of a system crontab")
	}
}

func TestMissingHomeDirectoryIsReplacedByRoot(t *testing.T) {
	t.Parallel()
	account, err := user.Lookup("nobody")
	if err != nil {
		t.Skip(err)
	}
	if _, err := os.Stat(account.HomeDir); err == nil {
		t.Skipf("the home directory %s of user nobody exists", account.HomeDir)
	}
	file, _, _ := convertWithNotes(t, Crontab{System: true}, "0 1 * * * nobody echo hi")
	if dir := file.Entries[0].Task.(*shell.Config).Dir; dir != "/" {
		t.Errorf("got dir %q, want /", dir)
	}
}

func TestMailtoBecomesVariableAndAlertRoute(t *testing.T) {
	t.Parallel()
	file, text, _ := convertWithNotes(t, Crontab{}, `MAILFROM=cron@example.com
MAILTO=ops@example.com, root
@daily /bin/a
MAILTO=""
@daily /bin/b
MAILTO=dba@example.com
@daily /bin/c
MAILTO=ops@example.com, root
@daily /bin/d`)
	var got []string
	for _, route := range file.alerts {
		got = append(got, fmt.Sprint(route.Name, route.Jobs, route.Mail.To, route.Mail.SMTP.From))
	}
	want := []string{"mailto-a[a d] [ops@example.com root@localhost]cron@example.com", "mailto-c[c] [dba@example.com]cron@example.com"}
	if !slices.Equal(got, want) || file.Entries[2].Task.(*shell.Config).Env["MAILTO"] != "dba@example.com" {
		t.Errorf("got routes %q, want %q and MAILTO in env:\n%s", got, want, text)
	}
}

func TestSkipUnsupportedListsOmittedLines(t *testing.T) {
	t.Parallel()
	const crontab = "@reboot /bin/start\n*/90 * * * * /bin/poll\n0 1 * * * /bin/backup\n"
	if _, _, err := (Crontab{}).Convert("f", strings.NewReader(crontab)); !strings.Contains(fmt.Sprint(err), "--skip-unsupported") {
		t.Errorf("got error %v, want one that names --skip-unsupported", err)
	}
	file, text, notes := convertWithNotes(t, Crontab{SkipUnsupported: true}, crontab)
	if len(file.Entries) != 1 || !strings.Contains(notes, "f:1: omitted: @reboot") || !strings.Contains(notes, "f:2: omitted: ") || !strings.Contains(text, "*/90") {
		t.Errorf("got notes:\n%s\nand file:\n%s", notes, text)
	}
	// Skipping CRON_TZ would move the jobs below it to another zone.
	_, _, err := Crontab{SkipUnsupported: true}.Convert("f", strings.NewReader("CRON_TZ=Berlin\n"+crontab))
	if diagnostics, _ := errors.AsType[Diagnostics](err); len(diagnostics) != 1 || diagnostics[0].Line != 1 {
		t.Errorf("got error %v, want one on line 1", err)
	}
}

func TestDescendingRangeGetsNote(t *testing.T) {
	t.Parallel()
	for schedule, want := range map[string]string{
		"0 8 * * FRI-MON": "Debian's cron never ran this line",
		"0 22-2 * * *":    "Debian's cron never ran this line",
		"0 12,22-2 * * *": "Debian's cron ignored 22-2",
	} {
		if _, text, notes := convertWithNotes(t, Crontab{}, schedule+" true"); !strings.Contains(notes, want) || !strings.Contains(text, want) {
			t.Errorf("%s: got notes %q, want %q there and in the file:\n%s", schedule, notes, want, text)
		}
	}
}

func TestZonePrefixAppliesToOneLine(t *testing.T) {
	t.Parallel()
	file, text, _ := convertWithNotes(t, Crontab{}, "TZ=\"Asia/Tokyo\" 0 9 * * * /bin/a\n0 9 * * * /bin/b")
	if len(file.Entries) != 2 || file.Entries[0].Job.TimeZone != "Asia/Tokyo" || file.Entries[1].Job.TimeZone != "UTC" {
		t.Errorf("got:\n%s", text)
	}
}

func TestConvertedScriptKeepsCronSemantics(t *testing.T) {
	t.Parallel()
	file, text, _ := convertWithNotes(t, Crontab{}, "0 1 * * * false; cat &%input")
	if config := file.Entries[0].Task.(*shell.Config); !config.WaitForProcesses || !slices.Equal(config.Interpreter, []string{"/bin/sh", "-c"}) {
		t.Errorf("want wait_for_processes and an interpreter without -e, got:\n%s", text)
	}
}

func TestSecretVariablesAreOmittedFromTheFile(t *testing.T) {
	t.Parallel()
	file, text, notes := convertWithNotes(t, Crontab{}, `PGPASSWORD=hunter2
AWS_SECRET_ACCESS_KEY = "/hunter2"
DATABASE_URL=postgres://app:hunter2@db/app
MYSQL_PWD=hunter2
PGPASSFILE=/etc/pgpass
TOKEN_FILE=/etc/token
SSH_KEY=/etc/id_rsa
USE_TOKEN=true
API_TOKEN=
# 0 1 * * * PGPASSWORD=hunter2 pg_dump
@daily /bin/a
PGPASSWORD=hunter22
@daily /bin/b`)
	first, second := file.Entries[0].Task.(*shell.Config), file.Entries[1].Task.(*shell.Config)
	if strings.Contains(text+notes, "hunter") || len(first.Secrets) != 4 || len(first.Env) != 5 ||
		first.Secrets["PGPASSWORD"].Env != "PGPASSWORD" || second.Secrets["PGPASSWORD"].Env != "PGPASSWORD_2" || !strings.Contains(notes, "f:12: set PGPASSWORD_2") {
		t.Errorf("got notes:\n%s\nand file:\n%s", notes, text)
	}
}

func TestSecretsInCommandsAreReplacedByVariables(t *testing.T) {
	t.Parallel()
	// Each program prints its arguments and PGPASSWORD.
	const programs = `show() { printf '<%s>' "$@" "$PGPASSWORD"; }; mysqldump() { show "$@"; }; curl() { show "$@"; }; sshpass() { show "$@"; }; `
	for command, secret := range map[string]string{
		`PGPASSWORD=hunter2 show; show`:                                                                             "hunter2",
		`PGPASSWORD='$hunter2 "*' show`:                                                                             `$hunter2 "*`,
		`export PGPASSWORD="hunter2\$"x\ y; show`:                                                                   "hunter2$x y",
		`show -e API_TOKEN=hunter2 --secret=hunter2 --user app`:                                                     "hunter2",
		`show --no-password db --password hunter2 >/dev/stdout`:                                                     "hunter2",
		`show "postgres://app:hunter2@$HOME/db" redis://:hunter2@a`:                                                 "hunter2",
		`show 'https://a/?page=1&access_token=hunter2&b=2'`:                                                         "hunter2",
		`show "host=a password=hunter2 user=b"`:                                                                     "hunter2",
		`sh -c 'PGPASSWORD=hunter2 printenv PGPASSWORD'`:                                                            "hunter2",
		`echo "$(mysqldump -u root -phunter2 db)"`:                                                                  "hunter2",
		`mysqldump -p'a hunter2' db; curl -su 'app:a hunter2'`:                                                      "a hunter2",
		`sshpass -p 'hunter2 x' ssh -p 22 host`:                                                                     "hunter2 x",
		`curl -u app:hunter2 -H "Authorization: Bearer hunter2"`:                                                    "hunter2",
		`curl -d '{"password": "hunter2"}'`:                                                                         "hunter2",
		`curl https://hooks.slack.com/services/T0/B0/hunter2`:                                                       "T0/B0/hunter2",
		"echo `show --token=hunter2`":                                                                               "hunter2",
		`show # PGPASSWORD=hunter2`:                                                                                 "",
		`PGPASSWORD=$(echo x) show --key=2 --key /etc/a.pem -p 1 "TOKEN=$HOME" 'a; TOKEN=$HOME' --password-file /a`: "",
	} {
		file, text, notes := convertWithNotes(t, Crontab{}, "@daily "+command)
		config := file.Entries[0].Task.(*shell.Config)
		if strings.Contains(text+notes, "hunter2") || (secret == "") != (len(config.Secrets) == 0) {
			t.Errorf("%s: got notes:\n%s\nand file:\n%s", command, notes, text)
		}
		converted := exec.Command("sh", "-c", programs+config.Script)
		converted.Env = os.Environ()
		for name := range config.Secrets {
			converted.Env = append(converted.Env, name+"="+secret)
		}
		got, gotErr := converted.CombinedOutput()
		want, wantErr := exec.Command("sh", "-c", programs+command).CombinedOutput()
		if err := errors.Join(gotErr, wantErr); err != nil || string(got) != string(want) {
			t.Errorf("%s prints %q, want %q; error: %v", config.Script, got, want, err)
		}
	}
}

func TestSecretThatCannotBeReplacedIsRefused(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"login%password=hunter2", "PGPASSWORD=hunter2 pg_dump >$(date +%F)"} {
		_, notes, err := Crontab{}.Convert("f", strings.NewReader("@daily "+command))
		if !strings.Contains(fmt.Sprint(err), "secret") || strings.Contains(fmt.Sprint(err, notes), "hunter2") {
			t.Errorf("%s: got error %v and notes %v", command, err, notes)
		}
	}
}

func TestNoBreakSpaceIsReported(t *testing.T) {
	t.Parallel()
	_, notes, _ := Crontab{}.Convert("f", strings.NewReader("0 1 * * * backup\u00a0--full"))
	_, _, err := Crontab{}.Convert("f", strings.NewReader("0\u00a01 * * * backup"))
	if got := fmt.Sprint(notes, err); strings.Count(got, "no-break") != 2 {
		t.Errorf("got %q, want a note and an error that name the no-break space", got)
	}
}
