package console

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

// findCallerCommand returns the command that replaces the rerun of a fire which a workflow requested, because no
// caller would continue after that rerun. It is for the outermost caller, whose resume also resumes the others.
func (p *page) findCallerCommand(j *job, fireTime time.Time, request string) (command, bool) {
	callers := p.findCallers(j, fireTime, request)
	if len(callers) == 0 {
		return command{}, false
	}
	outermost := callers[0]
	var failedItems record.Items
	if outermost.isUnsuccessful() {
		failedItems = record.Items{0}
	}
	target := outermost.Fire()
	target.Count = 1
	c, hasWork := p.suggestRepeatCommand(p.snapshot.byName[outermost.Workflow], target, failedItems)
	if !hasWork { // its run is open, or has succeeded since
		c = p.buildShowStepsCommand("Show its steps", outermost.Workflow, fireTime, outermost.Request)
	}
	c.Description += ", in the calling workflow"
	return c, true
}

func (p *page) buildShowStepsCommand(description, workflow string, fireTime time.Time, request string) command {
	return command{Description: description, Shardjob: p.formatShardjob("workflow status", workflow, getFireFlags(fireTime, request)...)}
}

// buildWorkflowRunCommands returns the commands for the fire of w.Run, and the one among them that repairs a failure.
func (p *page) buildWorkflowRunCommands(w *workflowPage, j *job) (commands []command, suggestion *command) {
	run, state := w.Run, w.Run.State
	if fire := j.findRecentFire(run.FireTime, w.origin); fire != nil {
		state = fire.State
	}
	commands = p.buildFireCommandsAt(j, run.FireTime, w.origin)
	if state == admin.Succeeded && len(w.Callers) > 0 && w.Callers[0].isUnsuccessful() { // as after a direct rerun
		resume, _ := p.findCallerCommand(j, run.FireTime, w.origin)
		commands = slices.Insert(commands, 0, resume)
	} else if len(commands) > 0 && state.Final() && state != admin.Succeeded && run.State != admin.Succeeded {
		suggestion = new(commands[0])
	}
	return append(commands, p.buildShowStepsCommand("Show its steps", j.Name, run.FireTime, w.origin)), suggestion
}
