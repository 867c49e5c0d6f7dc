package jobfile

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/shardjob/shardjob/task"
)

var (
	// secretName matches the variables and options that hold a secret, after normalizeName.
	secretName = regexp.MustCompile(`PASSWORD|PASSWD|PASSPHRASE|SECRET|SSHPASS|DBPASS|APIKEY|WEBHOOK|TOKEN(_|$)|(^|_)(PASS|PW)(_|$)|_PWD$`)
	// keyName matches those that hold either a secret, or a path or a sort key.
	keyName = regexp.MustCompile(`(^|_)(KEY|AUTH|CREDENTIALS?|PAT|SIG|SIGNATURE)$|^SENTRY_DSN$`)
	// indirectName matches those that only locate a secret or control a prompt for it.
	indirectName = regexp.MustCompile(`(FILE|_PATH|_DIR|_COMMAND|_STDIN|_NAME)$|^(NO|ASK|SKIP)_`)
	booleanValue = regexp.MustCompile(`^(?i:[01]|true|false|yes|no|on|off)$`)
	nonNameBytes = regexp.MustCompile(`[^A-Z0-9]+`)
)

// secretPatterns match a [commandText] or plain text. The last group that matches is the secret. A
// pattern without a fixedName captures the name of the variable or option in group 1.
var secretPatterns = []struct {
	fixedName string
	pattern   *regexp.Regexp
}{
	// NAME=value or --name=value as a whole word.
	{"", regexp.MustCompile(`\x01([\w.-]+)=([^\x01]+)`)},
	// The same inside a word: a query string, a connection string or a nested script.
	{"", regexp.MustCompile(`[\s?&;,=#]([\w.-]+) ?= ?(?:"([^"$\x01][^"\x01]*)"|'([^'\x01]+)'|([^\s&;"'$\x60\x01][^\s&;"'\x01]*))`)},
	{"", regexp.MustCompile(`"([\w-]+)" ?: ?"([^"\x01]+)"`)}, // JSON
	{"", regexp.MustCompile(`\x01(--?[\w-]+)\x01([^\x01-][^\x01]*)`)},
	{"", regexp.MustCompile(`\s(--?[\w-]+) ([^\s\x01$"'<>|&;-][^\s\x01]*)`)},
	{"PASSWORD", regexp.MustCompile(`://[^\s/:\x01]*:([^\s/\x01]+)@|\w:([^\s\x01]+)@(?:tcp|unix)\(`)},
	// Password options as whole words, which can contain spaces, and then inside a nested script.
	{"PASSWORD", regexp.MustCompile(`\b(?:mysql\w*|mariadb[\w-]*|mongo\w*|sshpass)\x01(?:.*?\x01)??-p([^\x01]+)`)},
	{"PASSWORD", regexp.MustCompile(`\bcurl\x01(?:.*?\x01)??(?:-[a-zA-Z]*u|--user)\x01[^\s\x01:]*:([^\x01]+)`)},
	{"PASSWORD", regexp.MustCompile(`\b(?:mysql\w*|mariadb[\w-]*|mongo\w*|sshpass)[\x01 ](?:[^|;&]*?[\x01 ])??-p([^\s\x01]+)`)},
	{"PASSWORD", regexp.MustCompile(`\b(?:(?:mongo\w*|sshpass)\x01(?:.*?\x01)??-p|redis-cli\x01(?:.*?\x01)??-a)\x01([^\x01]+)`)},
	{"PASSWORD", regexp.MustCompile(`\bcurl[\x01 ](?:[^|;]*?[\x01 ])??(?:-[a-zA-Z]*u|--user)[\x01 =]?[^\s\x01:]*:([^\s\x01]+)`)},
	{"TOKEN", regexp.MustCompile(`(?i)(?:authorization|\w-(?:token|key|secret)): *(?:(?:bearer|basic|token) +)?([^\s\x01"']+)`)},
	{"TOKEN", regexp.MustCompile(`(?:hooks\.slack\.com/services/|discord\.com/api/webhooks/|/bot/v2/hook/)([\w/-]+)|api\.telegram\.org/bot([\w:-]+)`)},
}

// secretMatch is a secret in the bytes [start, end) of a text.
type secretMatch struct {
	name       string // a valid variable name
	start, end int
}

func normalizeName(name string) string {
	return strings.TrimLeft(nonNameBytes.ReplaceAllString(strings.ToUpper(name), "_"), "_0123456789")
}

func isSecretValue(name, value string) bool {
	const minKeyLength = 8
	switch {
	case indirectName.MatchString(name), booleanValue.MatchString(value):
		return false
	case secretName.MatchString(name):
		return true
	}
	return keyName.MatchString(name) && len(value) >= minKeyLength && !strings.ContainsAny(value[:1], "/.~")
}

// findSecrets returns the literal secrets in text, in order and without overlaps.
func findSecrets(text string) (secrets []secretMatch) {
	for _, p := range secretPatterns {
		for _, groups := range p.pattern.FindAllStringSubmatchIndex(text, -1) {
			for groups[len(groups)-1] < 0 {
				groups = groups[:len(groups)-2]
			}
			match := secretMatch{cmp.Or(p.fixedName, normalizeName(text[max(groups[2], 0):max(groups[3], 0)])), groups[len(groups)-2], groups[len(groups)-1]}
			value := text[match.start:match.end]
			overlaps := slices.ContainsFunc(secrets, func(other secretMatch) bool { return other.start < match.end && match.start < other.end })
			if !overlaps && !strings.Contains(value, expansionMarker) && isSecretValue(match.name, value) {
				secrets = append(secrets, match)
			}
		}
	}
	slices.SortFunc(secrets, func(a, b secretMatch) int { return a.start - b.start })
	return secrets
}

func containsSecret(text string) bool { return len(findSecrets(" "+text)) > 0 }

// maskSecrets replaces the secrets in a comment with "[secret]".
func maskSecrets(comment string) string {
	for _, match := range slices.Backward(findSecrets(comment)) {
		comment = comment[:match.start] + "[secret]" + comment[match.end:]
	}
	return comment
}

// referenceSecret returns the runner's environment variable that supplies a secret, and notes that it
// must be set. Different values under one name get numbered variables.
func (v *converter) referenceSecret(name, value, description string) task.Secret {
	key := [2]string{name, value}
	if v.secretVariables[key] == "" {
		v.secretVariables[key] = v.secretNames.reserve(name, "_")
		v.addFileNote(fmt.Sprintf("set %s in the runner's environment to %s; secrets are not copied to the job file", v.secretVariables[key], description))
	}
	return task.Secret{Env: v.secretVariables[key]}
}

// scriptEdit replaces the script bytes [start, end).
type scriptEdit struct {
	start, end  int
	replacement string
}

// extractSecrets replaces each secret in script with the expansion of a variable that it adds to secrets.
func (v *converter) extractSecrets(script string, secrets map[string]task.Secret) (string, error) {
	errNotRewritable := errors.New("the command contains a secret and cannot be parsed as a shell script; move the secret to a NAME=value line")
	file, err := parseShell(script)
	if err != nil && containsSecret(script) {
		return "", errNotRewritable
	} else if err != nil {
		return script, nil
	}
	var edits []scriptEdit
	for node := range syntax.Preorder(file) {
		command := &commandText{}
		switch node := node.(type) {
		case *syntax.CallExpr:
			command = newCommandText(script, node.Assigns, node.Args)
		case *syntax.DeclClause:
			command = newCommandText(script, node.Args, nil)
		case *syntax.Comment:
			edits = append(edits, scriptEdit{int(node.Pos().Offset()), int(node.End().Offset()), maskSecrets("#" + node.Text)})
		}
		for _, match := range findSecrets(string(command.text)) {
			first, last := command.sources[match.start], command.sources[match.end-1]
			secret := v.referenceSecret(match.name, string(command.text[match.start:match.end]), "the "+match.name+" value in this command")
			// The prefix keeps an assignment for one program from reaching the line's other programs.
			variable := "SECRET_" + secret.Env
			secrets[variable], edits = secret, append(edits, newExpansionEdit(script, first, last, variable))
		}
	}
	slices.SortFunc(edits, func(a, b scriptEdit) int { return b.start - a.start })
	for _, edit := range edits {
		script = script[:edit.start] + edit.replacement + script[edit.end:]
	}
	if _, err := parseShell(script); err != nil {
		return "", errNotRewritable
	}
	return script, nil
}

// newExpansionEdit replaces the bytes from first through last with a quoted expansion of variable.
func newExpansionEdit(script string, first, last sourceRange, variable string) scriptEdit {
	expansion := "${" + variable + "}"
	switch {
	case first.quote == `"` && last.quote == `"`:
		return scriptEdit{first.start, last.end, expansion}
	case first.quote == "'" && last.quote == "'" && script[first.start-1] == '\'' && script[last.end] == '\'':
		return scriptEdit{first.start - 1, last.end + 1, `"` + expansion + `"`}
	}
	return scriptEdit{first.start, last.end, first.quote + `"` + expansion + `"` + last.quote}
}
