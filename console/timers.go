package console

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/internal/timerstore"
)

const (
	timersPerPage = 25
	// timerListTTL is how long a list of timers is cached.
	timerListTTL = 2 * time.Second
)

type timersPage struct {
	Job jobSummary `json:"job"`
	// Search is the parameter "id". Without it, Timers lists the failed timers, and with it, those whose ids start
	// with it.
	Search string `json:"-"`
	// ShowsAll is set by the parameter show=all, with which Timers lists all timers.
	ShowsAll bool       `json:"-"`
	Timers   []timerRow `json:"timers"`
	// After is the parameter "after" of the next page, or empty on the last.
	After string `json:"after,omitzero"`
	// Timer is the timer whose id equals Search, or nil. It alone has its payload.
	Timer    *admin.Timer `json:"timer,omitzero"`
	Commands []command    `json:"commands"`
	Sections jobSections  `json:"sections"`
}

type timerRow struct {
	admin.Timer
	// Rerun is set if the timer has a Failure.
	Rerun *command `json:"rerun,omitzero"`
}

func (t *timersPage) title() string { return t.Job.Name }

func buildTimersPage(p *page) (pageModel, error) {
	j, err := p.findJob(p.param("job"))
	if err != nil {
		return nil, err
	}
	if !j.IsQueue() {
		return nil, status.WrapJobError(j.Name, admin.ErrNoQueue)
	}
	// An id can start or end with white space, which p.param would remove.
	m := &timersPage{Job: p.buildSummary(j, 0), Search: p.Query.Get("id"), Timers: []timerRow{}, Commands: p.buildQueueCommands(j), Sections: p.buildJobSections(j)}
	show := cmp.Or(p.param("show"), "failed")
	if m.ShowsAll = show == "all"; !m.ShowsAll && show != "failed" {
		return nil, newHTTPError(http.StatusBadRequest, "There is no filter %.40q; show takes failed or all.", show)
	}
	query := admin.TimerQuery{Prefix: m.Search, After: p.Query.Get("after"), Failed: m.Search == "" && !m.ShowsAll, Limit: timersPerPage + 1}
	if max(len(query.Prefix), len(query.After)) > timerstore.MaxID {
		return nil, newHTTPError(http.StatusBadRequest, "The parameters id and after have at most %d bytes, like a timer's id.", timerstore.MaxID)
	}
	timers, err := p.getTimers(j, query)
	if err != nil {
		return nil, err
	}
	if len(timers) > timersPerPage {
		timers, m.After = timers[:timersPerPage], timers[timersPerPage-1].ID
	}
	for _, t := range timers {
		if t.ID == m.Search {
			m.Timer, m.Commands = new(t), p.buildTimerCommands(j, t)
			continue
		}
		row := timerRow{Timer: t}
		if t.Failure != nil {
			row.Rerun = new(p.buildTimerCommand("Rerun its failed fire", "rerun", j.Name, t.ID))
		}
		m.Timers = append(m.Timers, row)
	}
	return m, nil
}

// getTimers omits the payloads, except that of the timer whose id is query.Prefix.
func (p *page) getTimers(j *job, query admin.TimerQuery) ([]admin.Timer, error) {
	key := fmt.Sprintf("%s %#v", j.Name, query)
	return p.view.timerLists.get(p.request.Context(), p.view, key, timerListTTL, func(ctx context.Context) ([]admin.Timer, error) {
		timers, err := p.view.client.Timers(ctx, j.Name, query)
		for i := range timers {
			if timers[i].ID != query.Prefix {
				timers[i].Payload = nil
			}
		}
		return timers, err
	})
}

// IsTimerRun reports whether run is that of a timer. Its Item is then the timer's partition.
func (p *page) IsTimerRun(run admin.Run) bool {
	return run.Request != "" && p.snapshot.byName[run.Job].IsQueue()
}

func (p *page) buildQueueCommands(j *job) []command {
	return []command{
		{Description: "List its timers", Shardjob: p.formatShardjob("timers", j.Name)},
		p.buildListFailedCommand(j.Name),
		p.buildPauseCommand(j),
	}
}

func (p *page) buildListFailedCommand(queue string) command {
	return command{Description: "List its failed timers", Shardjob: p.formatShardjob("timers", queue, "--failed")}
}

func (p *page) buildTimerCommands(j *job, t admin.Timer) (list []command) {
	add := func(description, verb string) {
		list = append(list, p.buildTimerCommand(description, verb, j.Name, t.ID))
	}
	if t.Failure != nil {
		add("Rerun its failed fire", "rerun")
		add("Print that fire's output", "logs")
	}
	switch t.State {
	case admin.TimerPaused:
		add("Resume it", "resume")
	case admin.TimerPending, admin.TimerRunning, admin.TimerRetrying:
		add("Pause it", "pause")
	}
	add("Delete it", "cancel")
	return list
}

// buildTimerCommand passes an id with control characters as a string literal, since neither HTML nor a command line
// preserves all of them.
func (p *page) buildTimerCommand(description, verb, queue, id string) command {
	words, arguments, flags := []string{"shardjob", "timer", verb}, []string{queue, timerstore.FormatID(id)}, []string{"--namespace", p.Namespace}
	if arguments[1] != id {
		flags = append(flags, "--quoted")
	}
	if strings.HasPrefix(queue, "-") || strings.HasPrefix(arguments[1], "-") {
		return command{Description: description, Shardjob: p.formatCommandLine(append(words, flags...), append([]string{"--"}, arguments...))}
	}
	return command{Description: description, Shardjob: p.formatCommandLine(append(append(words, arguments...), flags...), nil)}
}
