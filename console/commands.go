package console

import (
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/record"
)

// command is an operation, as command lines for a POSIX shell.
type command struct {
	Description string `json:"what"`
	Shardjob    string `json:"shardjob,omitzero"`
	Etcdctl     string `json:"etcdctl,omitzero"`
}

func (p *page) formatCommandLine(before, after []string) string {
	if endpoints := p.console.config.Endpoints; len(endpoints) > 0 {
		before = append(before, "--endpoints", strings.Join(endpoints, ","))
	}
	return human.JoinShellWords(slices.Concat(before, after))
}

// formatShardjob formats a command for the job or instance name, if any. rest has further arguments, and then flags.
func (p *page) formatShardjob(verb, name string, rest ...string) string {
	flags := slices.IndexFunc(append(slices.Clip(rest), "--"), func(word string) bool { return strings.HasPrefix(word, "--") })
	return p.formatShardjobArguments(verb, append(strings.Fields(name), rest[:flags]...), rest[flags:]...)
}

// formatShardjobArguments formats a command whose arguments may look like flags.
func (p *page) formatShardjobArguments(verb string, arguments []string, flags ...string) string {
	words, namespace := strings.Fields("shardjob "+verb), []string{"--namespace", p.Namespace}
	if slices.ContainsFunc(arguments, func(word string) bool { return strings.HasPrefix(word, "-") }) {
		return p.formatCommandLine(slices.Concat(words, flags, namespace), append([]string{"--"}, arguments...))
	}
	return p.formatCommandLine(slices.Concat(words, arguments, flags, namespace), nil)
}

func (p *page) formatEtcdctl(words ...string) string {
	return p.formatCommandLine(append([]string{"etcdctl"}, words...), nil)
}

// getFireFlags omits a zero fire and an empty request.
func getFireFlags(fire time.Time, request string) (flags []string) {
	if !fire.IsZero() {
		flags = append(flags, "--fire", record.At(fire).String())
	}
	if request != "" {
		flags = append(flags, "--request", request)
	}
	return flags
}

func (p *page) buildEnableCommand(name string) command {
	return command{"Put " + name + " back in service", p.formatShardjob("enable", name), p.formatEtcdctl("del", p.view.reg.DisabledKey(name))}
}

func (p *page) buildInstanceCommands(i instance) []command {
	reg := p.view.reg
	list := []command{{Description: "Drain and stop it", Shardjob: p.formatShardjob("shutdown", i.ID)}, {Description: "Show its record", Etcdctl: p.formatEtcdctl("get", reg.LiveKey(i.ID))}}
	if i.Disabled { // the page has the command for each disabled name, which may be a host's
		return list
	}
	return slices.Insert(list, 0, command{"Take it out of service", p.formatShardjob("disable", i.ID), p.formatEtcdctl("put", reg.DisabledKey(i.ID), "true")})
}

// StartCommand is shown for a namespace with no job.
func (p *page) StartCommand() string { return p.formatShardjob("run", "jobs.yaml") }
