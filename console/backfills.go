package console

import (
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
)

const backfillListTTL = 2 * time.Second

// downstreamBackfill is a downstream backfill with the command that stops or resumes it.
type downstreamBackfill struct {
	admin.DownstreamBackfill
	Command *command `json:"command,omitzero"`
}

// getDownstreamBackfills returns those that include j and are open, or else the newest that does. It reads nothing for
// a job that cannot be in one or has no fire.
func (p *page) getDownstreamBackfills(j *job) (list []downstreamBackfill) {
	if j.cached.Modes.HasSingleItemFires() || len(j.Recent())+len(j.Requests) == 0 {
		return nil
	}
	all, _ := p.view.backfills.get(p.request.Context(), p.view, "", backfillListTTL, p.view.client.ListDownstream) // after an error they are omitted
	for _, backfill := range all {
		if !slices.ContainsFunc(backfill.Jobs, func(job admin.DownstreamProgress) bool { return job.Job == j.Name }) || backfill.State.Final() && len(list) > 0 {
			continue
		}
		row := downstreamBackfill{DownstreamBackfill: backfill}
		if !backfill.State.Final() {
			row.Command = &command{Description: "Stop it", Shardjob: p.formatShardjob("stop", backfill.Job, "--request", backfill.ID)}
		} else if backfill.State != admin.Succeeded {
			row.Command = &command{Description: "Continue it", Shardjob: p.formatShardjob("backfill", backfill.Job, "--resume", backfill.ID)}
		}
		list = append(list, row)
	}
	return list
}
