package console

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
)

// suggestCommand returns the most likely next command for a job with a problem.
func (p *page) suggestCommand(j *job) *command {
	switch j.ProblemKind {
	case "":
		return nil
	case problemFailing:
		switch {
		case !j.IsFailing: // only its timers are
			return new(p.buildListFailedCommand(j.Name))
		case j.IsQueue(), j.State == admin.JobDeleting: // an item of a queue has no log
		case j.Settings.Continuous && p.hasLogSource():
			return &command{Description: "Print its output", Shardjob: p.formatShardjob("logs", j.Name, getFireFlags(j.Last.FireTime, "")...)}
		default:
			if repeat, isOffered := p.suggestRepeatCommand(j, *j.Last, j.FailedItems); isOffered {
				return &repeat
			}
		}
	case problemDeadline:
		if j.IsWorkflow() && len(j.Recent()) > 0 {
			return &command{Description: "Show its steps", Shardjob: p.formatShardjob("workflow status", j.Name)}
		}
	case problemRefused:
		return new(p.buildRevertCommand(j, j.Refused[0]))
	case problemDamaged:
		return new(p.buildDumpCommand(j))
	case problemOrphaned, problemOverdue:
		return &command{Description: "List the instances", Shardjob: p.formatShardjob("instances", "")}
	}
	return &command{Description: "Show its items", Shardjob: p.formatShardjob("status", j.Name)}
}

func (p *page) buildDumpCommand(j *job) command {
	return command{Description: "Print its keys", Shardjob: p.formatShardjob("dump", j.Name)}
}

// buildRevertCommand returns the command that withdraws a refused edit, and keeps the value in force.
func (p *page) buildRevertCommand(j *job, refused admin.Refusal) command {
	switch {
	case refused.InForce == "":
		return p.buildUnsetCommand(j, refused.Key, "Remove the refused edit")
	case jobconfig.IsCountRefusal(record.Refusal{Key: refused.Key, Value: refused.Value}):
		return p.buildSetCommand(j, refused.Key, refused.InForce, "Keep the count")
	}
	return p.buildSetCommand(j, refused.Key, refused.InForce, "Remove the refused edit")
}

func (p *page) buildSetCommand(j *job, key, value, description string) command {
	return command{description, p.formatShardjobArguments("set", []string{j.Name, key, value}), p.formatEtcdctl("put", p.view.reg.ConfigKey(j.Name, key), value)}
}

func (p *page) buildUnsetCommand(j *job, key, description string) command {
	return command{description, p.formatShardjobArguments("unset", []string{j.Name, key}), p.formatEtcdctl("del", p.view.reg.ConfigKey(j.Name, key))}
}

// buildPauseCommand returns the command that pauses j, or that resumes it if it is paused.
func (p *page) buildPauseCommand(j *job) command {
	key := p.view.reg.ConfigKey(j.Name, record.KeyPaused)
	if j.Paused {
		return command{"Resume", p.formatShardjob("resume", j.Name), p.formatEtcdctl("put", key, "false")}
	}
	return command{"Pause", p.formatShardjob("pause", j.Name), p.formatEtcdctl("put", key, "true")}
}

// buildJobCommands returns at least two commands, of which the first two are the most common.
func (p *page) buildJobCommands(j *job) (list []command) {
	reg, active := p.view.reg, j.cached.Job.Active
	show := command{"Show its settings", p.formatShardjob("status", j.Name), p.formatEtcdctl("get", "--prefix", reg.ConfigKey(j.Name, ""))}
	if active == nil || j.State == admin.JobDeleting { // it accepts no request and no edit
		return []command{show, p.buildDumpCommand(j)}
	}
	if j.Settings.Continuous {
		list = []command{p.buildPauseCommand(j)}
		if j.running {
			list = append(list, command{Description: "Restart its handlers", Shardjob: p.formatShardjob("stop", j.Name)})
		}
	} else {
		trigger := command{"Run it now", p.formatShardjob("trigger", j.Name, "--wait"), p.formatEtcdctl("put", reg.ConfigKey(j.Name, record.KeyTrigger), "now")}
		if list = []command{trigger, p.buildPauseCommand(j)}; len(j.cached.OpenRuns) > 0 {
			list = append(list, command{Description: "Stop its open runs", Shardjob: p.formatShardjob("stop", j.Name)})
		}
	}
	if cron := j.Settings.Cron; cron != "" {
		list = append(list, p.buildSetCommand(j, record.KeyCron, cron, "Change its schedule"))
	}
	if !j.IsWorkflow() && !j.Settings.Broadcast { // as it is, the command must not cancel a deferred change
		list = append(list, p.buildSetCommand(j, record.KeyShards, strconv.Itoa(cmp.Or(active.NextShards, active.Shards)), "Change its count"))
	}
	for _, key := range []string{record.KeyCron, record.KeyShards} {
		if slices.Contains(j.Overridden, key) {
			list = append(list, p.buildUnsetCommand(j, key, "Restore the code's "+key))
		}
	}
	return append(list, show,
		command{"List its older fires", p.formatShardjob("fires", j.Name, "--limit", "500"), p.formatEtcdctl("get", "--prefix", reg.ExecutionKey(j.Name))})
}
