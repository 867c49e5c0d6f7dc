package jobfile

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// Control bytes in a [commandText].
const (
	expansionMarker = "\x00" // replaces a parameter expansion or a command substitution
	wordSeparator   = "\x01" // precedes each word
)

// nestedScript matches a quoted argument that starts with an assignment and continues with a command.
var nestedScript = regexp.MustCompile(`^(?:'\w+=[^'\s]*|"\w+=[^"\s]*)\s`)

// commandText is one simple shell command with its quotes removed, and the source position of each byte.
type commandText struct {
	text    []byte
	sources []sourceRange // parallel to text
	// argsOffset is the index in text at which the leading assignments end.
	argsOffset int
}

// sourceRange is the script bytes [start, end), inside the given quote character or, for "", outside quotes.
type sourceRange struct {
	start, end int
	quote      string
}

func parseShell(script string) (*syntax.File, error) {
	return syntax.NewParser(syntax.KeepComments(true)).Parse(strings.NewReader(script), "")
}

// newCommandText flattens the assignments and arguments of a command in script.
func newCommandText(script string, assignments []*syntax.Assign, args []*syntax.Word) *commandText {
	t := &commandText{}
	for _, assignment := range assignments {
		if assignment.Value != nil {
			t.appendMarker(wordSeparator)
			t.appendLiteral(script, assignment.Pos().Offset(), assignment.Value.Pos().Offset(), "")
			t.appendParts(script, assignment.Value.Parts, "")
		}
	}
	t.argsOffset = len(t.text)
	for _, arg := range args {
		t.appendMarker(wordSeparator)
		if nestedScript.MatchString(script[arg.Pos().Offset():]) {
			t.appendMarker(" ") // the assignment's value ends at a space, not at the end of the word
		}
		t.appendParts(script, arg.Parts, "")
	}
	return t
}

// args returns the program and its arguments.
func (t *commandText) args() []string {
	return strings.Split(string(t.text[t.argsOffset:]), wordSeparator)[1:]
}

func (t *commandText) appendMarker(marker string) {
	t.text, t.sources = append(t.text, marker[0]), append(t.sources, sourceRange{})
}

func (t *commandText) appendParts(script string, parts []syntax.WordPart, quote string) {
	for _, part := range parts {
		switch part := part.(type) {
		case *syntax.Lit:
			t.appendLiteral(script, part.Pos().Offset(), part.End().Offset(), quote)
		case *syntax.DblQuoted:
			t.appendParts(script, part.Parts, `"`)
		case *syntax.SglQuoted:
			if part.Dollar {
				t.appendMarker(expansionMarker)
			} else {
				t.appendLiteral(script, part.Left.Offset()+1, part.Right.Offset(), "'")
			}
		default:
			t.appendMarker(expansionMarker)
		}
	}
}

func (t *commandText) appendLiteral(script string, start, end uint, quote string) {
	for i, limit := int(start), min(int(end), len(script)); i < limit; i++ {
		first := i
		if script[i] == '\\' && i+1 < limit && (quote == "" || quote == `"` && strings.ContainsRune("$`\"\\", rune(script[i+1]))) {
			i++
		}
		t.text, t.sources = append(t.text, script[i]), append(t.sources, sourceRange{first, i + 1, quote})
	}
}

// percentReplacer applies cron's rule: each % ends a line, and \% is a percent sign.
var percentReplacer = strings.NewReplacer(`\\`, `\\`, `\%`, "%", "%", "\n")

// splitStdin splits the text of a crontab line at each %, into the command and the lines of its standard input.
func splitStdin(text string) (command string, stdinLines []string) {
	lines := strings.Split(strings.TrimSuffix(percentReplacer.Replace(text), "\n"), "\n")
	return lines[0], lines[1:]
}

// appendHereDocument returns a script that runs command with stdinLines as its standard input.
func appendHereDocument(command string, stdinLines []string) string {
	delimiter := "INPUT"
	for slices.Contains(stdinLines, delimiter) {
		delimiter += "_"
	}
	return fmt.Sprintf("{ %s\n} <<'%s'\n%s\n%[2]s\n", command, delimiter, strings.Join(stdinLines, "\n"))
}
