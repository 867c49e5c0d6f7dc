package jobfile

import (
	"cmp"
	"fmt"
	"os/exec"
	"os/user"
	"path"
	"regexp"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/shardjob/shardjob/internal/model/record"
)

// launcher describes a program that runs a command or a script file named in its arguments.
type launcher struct {
	valueOptions string // options that consume the next argument, separated by spaces
	operandCount int    // operands before the command, such as flock's lock file
	// inlineOptions are followed by code that is not shell code, and so names nothing.
	inlineOptions string
	// hasShellOption is set if -c is followed by a shell script.
	hasShellOption bool
}

var launchers = map[string]launcher{
	"env": {valueOptions: "-u -C"}, "nice": {valueOptions: "-n"}, "ionice": {valueOptions: "-c -n"},
	"time": {valueOptions: "-o -f"}, "timeout": {valueOptions: "-s -k", operandCount: 1}, "stdbuf": {valueOptions: "-i -o -e"},
	"sudo": {valueOptions: "-u -g"}, "systemd-cat": {valueOptions: "-t -p"},
	"exec": {}, "nohup": {}, "setsid": {}, "chronic": {}, "cronic": {}, "run-one": {},
	"bundle": {operandCount: 1}, "poetry": {operandCount: 1}, "pipenv": {operandCount: 1}, "uv": {operandCount: 1},
	"flock": {valueOptions: "-w -E", operandCount: 1, hasShellOption: true}, "su": {valueOptions: "-s", operandCount: 1, hasShellOption: true},
	"sh": {hasShellOption: true}, "dash": {hasShellOption: true}, "zsh": {hasShellOption: true}, "bash": {valueOptions: "-o", hasShellOption: true},
	"python": {valueOptions: "-W -X", inlineOptions: "-c"}, "php": {valueOptions: "-c -d", inlineOptions: "-r"},
	"perl": {inlineOptions: "-e -E"}, "ruby": {valueOptions: "-r -I", inlineOptions: "-e"}, "node": {valueOptions: "-r", inlineOptions: "-e -p"},
	"Rscript": {inlineOptions: "-e"}, "java": {valueOptions: "-cp -classpath"},
}

// setupCommands guard or prepare a line's main command, and name the job only as a fallback.
var setupCommands = strings.Fields("cd test [ command which sleep . source set umask ulimit mkdir true : exit echo printf pgrep pidof")

// serviceAccounts are common users of system crontabs, which the converting machine may lack.
var serviceAccounts = strings.Fields("root nobody daemon www-data www apache postgres ubuntu ec2-user deploy")

var (
	shellOption    = regexp.MustCompile(`^(-[a-z]*c|--command)$`)
	fileExtension  = regexp.MustCompile(`\.(sh|bash|py|php|phar|pl|rb|js|mjs|ts|jar|R|job|cgi|bin|exe)$`)
	userNameSyntax = regexp.MustCompile(`^[a-z_][a-z0-9_-]*$`)
)

// findLauncher ignores the program's directory and version, as in /usr/bin/python3.12.
func findLauncher(program string) (launcher, bool) {
	l, found := launchers[strings.TrimRight(path.Base(program), "0123456789.")]
	return l, found
}

// deriveJobName returns the name of the program or script file that does a script's work, or "".
// It uses no other argument, because names are stored in etcd and arguments can be secrets.
func deriveJobName(script string) string {
	file, err := parseShell(script)
	if err != nil {
		return deriveCommandName(strings.Fields(script))
	}
	var name, setupName string
	syntax.Walk(file, func(node syntax.Node) bool {
		call, isCall := node.(*syntax.CallExpr)
		if isCall && len(call.Args) > 0 && name == "" {
			candidate := deriveCommandName(newCommandText(script, nil, call.Args).args())
			_, isLauncher := findLauncher(candidate) // as in perl -e 'sleep rand 60'
			switch {
			case !isLauncher && !slices.Contains(setupCommands, candidate):
				name = candidate
			case candidate != "exit" && candidate != "true":
				setupName = candidate
			}
		}
		_, isWord := node.(*syntax.Word) // a command substitution computes an argument
		return !isWord
	})
	return cmp.Or(name, setupName)
}

func deriveCommandName(args []string) string {
	if len(args) == 0 {
		return ""
	}
	if l, found := findLauncher(args[0]); found {
		if name := l.deriveLaunchedName(args[1:]); name != "" {
			return name
		}
	}
	if strings.HasSuffix(args[0], expansionMarker) && len(args) > 1 && fileExtension.MatchString(args[1]) { // $PYTHON report.py
		args = args[1:]
	}
	const maxNameLength = 60
	name := fileExtension.ReplaceAllString(path.Base(args[0]), "")
	if len(name) >= maxNameLength || record.CheckName(name) != nil || strings.Trim(name, ".") == "" {
		return ""
	}
	return name
}

func (l launcher) deriveLaunchedName(args []string) string {
	for i, operandCount := 0, 0; i < len(args); i++ {
		switch arg := args[i]; {
		case l.hasShellOption && shellOption.MatchString(arg) && i+1 < len(args):
			return deriveJobName(strings.ReplaceAll(args[i+1], expansionMarker, "${_}"))
		case slices.Contains(strings.Fields(l.inlineOptions), arg):
			return ""
		case slices.Contains(strings.Fields(l.valueOptions), arg):
			i++
		case strings.HasPrefix(arg, "-"), strings.Contains(arg, "="):
		case operandCount < l.operandCount:
			operandCount++
		default:
			return deriveCommandName(args[i:])
		}
	}
	return ""
}

// nameSet holds the names in use, each with the last number that was tried as its suffix.
type nameSet map[string]int

// reserve returns name or, if that is in use, name with separator and a number from 2.
func (s nameSet) reserve(name, separator string) string {
	unique := name
	for s[unique] != 0 {
		s[name]++
		unique = fmt.Sprint(name, separator, s[name])
	}
	s[unique] = 1
	return unique
}

// isProgram reports whether word is a known command, or a program on this machine.
func isProgram(word string) bool {
	if _, found := findLauncher(word); found || slices.Contains(setupCommands, word) || syntax.IsKeyword(word) {
		return true
	}
	return slices.ContainsFunc([]string{"", "/usr/sbin/", "/sbin/"}, func(directory string) bool {
		_, err := exec.LookPath(directory + word)
		return err == nil
	})
}

// isUserColumn reports whether word is a user name followed by the command rest, and not a program
// followed by its arguments. Some names, such as mail and mysql, are both a user and a program.
func isUserColumn(word, rest string) bool {
	if !userNameSyntax.MatchString(word) || rest == "" || strings.ContainsAny(rest[:1], "-&|;<>") {
		return false
	}
	_, lookupErr := user.Lookup(word)
	isUser := lookupErr == nil || slices.Contains(serviceAccounts, word)
	next := strings.Fields(rest)[0]
	_, isLauncher := findLauncher(next)
	startsCommand := isLauncher && next != "exec" || next == "cd" || strings.Contains(next, "bin/") || strings.HasSuffix(next, ".sh")
	if isProgram(word) {
		return isUser && startsCommand
	}
	return isUser || startsCommand
}
