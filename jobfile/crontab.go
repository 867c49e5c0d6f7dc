package jobfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/user"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"

	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/shell"
)

// Crontab holds the options for converting a crontab.
type Crontab struct {
	// TimeZone is the zone of the crontab's machine, for lines without a CRON_TZ. Empty: UTC.
	TimeZone string
	// System is set if each line has a user before its command, as in /etc/crontab and /etc/cron.d.
	System bool
	// Home is the working directory of the commands of a user's crontab. Empty: the runner's.
	Home string
	// SkipUnsupported omits each line that cannot become a job, such as @reboot, with a note. False: such a line is
	// an error.
	SkipUnsupported bool
}

// Convert returns the job file for a crontab, with notes on differences in behavior. An invalid crontab returns
// [Diagnostics]. Recognized secrets become references to the runner's environment, each with a note.
func (c Crontab) Convert(name string, r io.Reader) (file []byte, notes []Diagnostic, err error) {
	text, err := readText(name, r)
	if err != nil {
		return nil, nil, err
	}
	v := converter{
		Crontab: c, fileName: name, variables: map[string]string{}, secrets: map[string]task.Secret{},
		jobNames: nameSet{}, secretNames: nameSet{}, secretVariables: map[[2]string]string{}, routes: map[[2]string]*convertedAlert{},
	}
	var diagnostics Diagnostics
	for line := range strings.Lines(text) {
		v.lineNumber++
		err := v.readLine(strings.TrimSpace(line))
		if _, isUnsupported := errors.AsType[unsupportedError](err); isUnsupported && c.SkipUnsupported {
			v.addFileNote("omitted: " + err.Error())
			continue
		} else if isUnsupported {
			err = fmt.Errorf("%w (--skip-unsupported converts the other lines)", err)
		}
		if err != nil && len(diagnostics) < maxErrors {
			diagnostics = append(diagnostics, Diagnostic{name, v.lineNumber, err.Error()})
		}
	}
	if len(diagnostics) > 0 {
		return nil, nil, diagnostics
	}
	if len(v.file.Jobs) == 0 {
		return nil, v.notes, Diagnostics{{name, 1, "the crontab has no line with a supported schedule and a command"}}
	}
	encoder := yaml.NewEncoder(&v.output)
	encoder.SetIndent(2)
	err = errors.Join(encoder.Encode(v.file), encoder.Close())
	return v.output.Bytes(), v.notes, err
}

// unsupportedError is an error in a line that can be omitted without changing the other jobs.
type unsupportedError struct{ error }

type converter struct {
	Crontab
	fileName   string
	lineNumber int

	// Each current variable is in either variables or secrets. comments precede the current line.
	variables map[string]string
	secrets   map[string]task.Secret
	comments  []string

	jobNames, secretNames nameSet
	secretVariables       map[[2]string]string          // the runner's variable for each name and value
	routes                map[[2]string]*convertedAlert // by MAILTO and MAILFROM

	file struct {
		Jobs   []*yaml.Node      `yaml:"jobs"`
		Alerts []*convertedAlert `yaml:"alerts,omitempty"`
	}
	estimatedBytes int
	output         bytes.Buffer
	notes          []Diagnostic
}

func (v *converter) addNote(message string) {
	v.notes = append(v.notes, Diagnostic{v.fileName, v.lineNumber, message})
}

// addFileNote also writes the note as a comment at the top of the job file, since it needs action.
func (v *converter) addFileNote(message string) {
	v.addNote(message)
	fmt.Fprintf(&v.output, "# Crontab line %d: %s\n", v.lineNumber, lineBreak.ReplaceAllString(message, " "))
}

// lineBreak matches the characters that would end a YAML comment or make the file invalid.
var lineBreak = regexp.MustCompile(`[\p{Cc}\p{Zl}\p{Zp}]`)

var (
	variableLine = regexp.MustCompile(`^([A-Za-z_][A-Za-z0-9_]*)\s*=\s*(.*)$`)
	// jobLine captures a zone prefix, the schedule and the rest. A leading '-' only silences cron's own log.
	jobLine   = regexp.MustCompile(`^(?:(?:CRON_)?TZ\s*=\s*["']?([\w/+-]+)["']?\s+)?-?(@\S+|[\d*]\S*(?:\s+\S+){4})\s+(.+)$`)
	firstWord = regexp.MustCompile(`^(\S+)\s*(.*)$`)
	cronField = regexp.MustCompile(`(?i)^([\d*?][\d*/,#L-]*|(mon|tue|wed|thu|fri|sat|sun)([,-](mon|tue|wed|thu|fri|sat|sun))*)$`)
)

func (v *converter) readLine(line string) error {
	if strings.HasPrefix(line, "#") {
		v.comments = append(v.comments, maskSecrets(lineBreak.ReplaceAllString(line, " ")))
		return nil
	}
	defer func() { v.comments = nil }()
	if line == "" {
		return nil
	}
	// Text that is copied from a web page has these spaces, at which neither cron nor a shell splits words.
	hasUnicodeSpace := strings.ContainsFunc(line, func(c rune) bool { return c != ' ' && unicode.Is(unicode.Zs, c) })
	if hasUnicodeSpace && (jobLine.MatchString(line) || variableLine.MatchString(line)) {
		v.addNote("this line has a no-break or wide space, which does not separate words")
	}
	if parts := jobLine.FindStringSubmatch(line); parts != nil {
		zone := cmp.Or(parts[1], v.variables["CRON_TZ"], v.TimeZone, "UTC")
		return v.addJob(strings.Join(strings.Fields(parts[2]), " "), zone, parts[3])
	}
	if parts := variableLine.FindStringSubmatch(line); parts != nil {
		return v.setVariable(parts[1], parts[2])
	}
	if hasUnicodeSpace {
		return errors.New("this line has a no-break or wide space; type its spaces again")
	}
	return unsupportedError{errors.New("this is neither NAME=value nor five time fields and a command")}
}

func (v *converter) setVariable(name, value string) error {
	if len(value) >= 2 && strings.ContainsAny(value[:1], `"'`) && value[len(value)-1] == value[0] {
		value = value[1 : len(value)-1]
	}
	delete(v.variables, name)
	delete(v.secrets, name)
	switch {
	case name == "CRON_TZ":
		if _, err := cron.LoadZone(value); err != nil {
			return err
		}
	case name == "RANDOM_DELAY":
		if _, err := strconv.ParseUint(value, 10, 16); err != nil {
			return errors.New("RANDOM_DELAY is not a number of minutes")
		}
	case name == "MAILTO" && value != "":
		if _, err := parseRecipients(value); err != nil {
			v.addNote("MAILTO is not converted to an alert route: " + err.Error())
		} else {
			v.addNote(`MAILTO becomes an alert route through the SMTP server on localhost:25; it mails failures, and output is in "shardjob logs"`)
		}
	case name == "TZ":
		v.addNote("TZ is passed to the commands and does not move the schedule; CRON_TZ does that")
	case len(findSecrets(wordSeparator+name+"="+value)) > 0:
		v.secrets[name] = v.referenceSecret(name, value, "the value on this line")
		return nil
	}
	v.variables[name] = value
	return nil
}

// convertedJob is a job in the job file's syntax.
type convertedJob struct {
	Name     string    `yaml:"name"`
	Cron     yaml.Node `yaml:"cron"`
	TimeZone string    `yaml:"time_zone"`
	Jitter   string    `yaml:"jitter,omitempty"`
	// cron neither catches up on a missed fire nor repeats one after a crash.
	Misfire    string       `yaml:"misfire"`
	AtMostOnce bool         `yaml:"at_most_once"`
	Shell      shell.Config `yaml:"shell"`
}

// addJob converts a line. rest is its text after the schedule.
func (v *converter) addJob(schedule, zone, rest string) error {
	if strings.EqualFold(schedule, "@reboot") {
		return unsupportedError{errors.New("@reboot is not a schedule; start that command from your init system")}
	}
	if _, err := cron.Parse(schedule, zone); err != nil {
		return unsupportedError{err}
	}
	job := convertedJob{
		Cron:     yaml.Node{Kind: yaml.ScalarNode, Style: yaml.DoubleQuotedStyle, Value: schedule},
		TimeZone: zone, Misfire: record.MisfireSkip, AtMostOnce: true,
	}
	command, err := v.readUserColumn(&job.Shell, rest)
	if err != nil {
		return err
	}
	if err := v.convertCommand(&job, command); err != nil {
		return unsupportedError{err}
	}
	if ranges, neverRan := cron.FindDescendingRanges(schedule); neverRan {
		v.addFileNote(fmt.Sprintf("Debian's cron never ran this line, because %s ends before it starts; the range wraps here, so job %s will run", ranges[0], job.Name))
	} else if len(ranges) > 0 {
		v.addFileNote(fmt.Sprintf("Debian's cron ignored %s, which ends before it starts; the range wraps here, so job %s will run more often", ranges[0], job.Name))
	}
	if minutes := v.variables["RANDOM_DELAY"]; minutes != "" {
		job.Jitter = minutes + "m"
	}
	if v.estimatedBytes += len(fmt.Sprint(job.Shell)) + 250; v.estimatedBytes > maxFileBytes {
		return fmt.Errorf("the job file would be larger than the limit of %d MiB", maxFileBytes>>20)
	}
	v.addToAlertRoute(job.Name)
	var node yaml.Node
	err = node.Encode(job)
	node.HeadComment, v.file.Jobs = strings.Join(v.comments, "\n"), append(v.file.Jobs, &node)
	return err
}

// readUserColumn sets the user and the home directory in config, and returns the command in rest.
func (v *converter) readUserColumn(config *shell.Config, rest string) (command string, err error) {
	parts := firstWord.FindStringSubmatch(rest)
	word, command := parts[1], parts[2]
	switch {
	case cronField.MatchString(word):
		return "", unsupportedError{fmt.Errorf("%q looks like a sixth time field, and a crontab has five", word)}
	case !v.System && isUserColumn(word, command):
		return "", fmt.Errorf("%q looks like the user column of a system crontab; convert that with --system or, if it is a program, write its path", word)
	case !v.System:
		config.Dir = v.Home
		return rest, nil
	}
	account, lookupErr := user.Lookup(word)
	if _, isLauncher := findLauncher(word); command == "" || strings.ContainsAny(word, "/$=") || lookupErr != nil && (isLauncher || word == "cd") {
		return "", errors.New("a system crontab has a user between the schedule and the command")
	}
	config.User, config.Dir = word, "/"
	if lookupErr != nil {
		v.addNote(fmt.Sprintf("this machine has no user %q, so the job's dir is /; set it to that user's home directory", word))
	} else if _, err := os.Stat(account.HomeDir); errors.Is(err, os.ErrNotExist) {
		v.addNote(fmt.Sprintf("the home directory of user %q, %s, does not exist, so the job's dir is /", word, account.HomeDir))
	} else {
		config.Dir = account.HomeDir
	}
	return command, nil
}

// convertCommand sets the job's script, environment and name.
func (v *converter) convertCommand(job *convertedJob, text string) (err error) {
	if strings.HasPrefix(text, "-") {
		return errors.New("cron's options before a command are not supported; remove them")
	}
	config := &job.Shell
	config.Dir, config.WaitForProcesses = cmp.Or(v.variables["HOME"], config.Dir), true
	config.Env, config.Secrets = maps.Clone(v.variables), maps.Clone(v.secrets)
	delete(config.Env, "CRON_TZ")
	delete(config.Env, "RANDOM_DELAY")
	command, stdinLines := splitStdin(text)
	config.Script = command
	if err := config.Validate(); err != nil { // it also bounds the input of the shell parser
		return err
	}
	if containsSecret(strings.Join(stdinLines, "\n")) {
		return errors.New("the standard input after % contains a secret; move it to a NAME=value line and pipe it into the command")
	}
	if command, err = v.extractSecrets(command, config.Secrets); err != nil {
		return err
	}
	if config.Script = command; len(stdinLines) > 0 {
		v.addNote(`as in cron, what follows a % is the command's input; write \% for a percent sign`)
		config.Script = appendHereDocument(command, stdinLines)
	}
	// The default interpreter would run a script of several lines with -e, which cron does not.
	if program := cmp.Or(v.variables["SHELL"], "/bin/sh"); program != "/bin/sh" || len(stdinLines) > 0 {
		config.Interpreter = []string{program, "-c"}
	}
	job.Name = v.jobNames.reserve(cmp.Or(deriveJobName(command), "job"), "-")
	return nil
}
