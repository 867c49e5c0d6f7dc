package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

const fireTimesPerPage = 30

// statesBySeverity has the worst first.
var statesBySeverity = []admin.State{
	admin.Failed, admin.TimedOut, admin.Interrupted, admin.Stopped, admin.Unknown, admin.Pending, admin.Waiting, admin.Running, admin.Skipped, admin.Succeeded,
}

// firesPage lists the fires in a job's ledger.
type firesPage struct {
	Job jobSummary `json:"job"`
	// Fires has the newest first.
	Fires []admin.Fire `json:"fires"`
	// Older is the parameter "until" of the next page, and Newer the parameter "from" of the previous one. Each is
	// empty if there is no such page.
	Older string `json:"older,omitzero"`
	Newer string `json:"newer,omitzero"`

	// Date and State are the values of the form's inputs.
	Date  string `json:"-"`
	State string `json:"-"`
}

type fireListReading struct {
	status.FireList
	// hasOpposite is set if a fire on the other side of the bound matches.
	hasOpposite bool
}

func (f *firesPage) title() string { return "Fires of " + f.Job.Name }

func buildFiresPage(p *page) (pageModel, error) {
	j, err := p.findJob(p.param("job"))
	if err != nil {
		return nil, err
	}
	query, err := p.parseListQuery()
	if err != nil {
		return nil, err
	}
	opposite := status.ListQuery{Bound: query.Bound - 1, IsAscending: !query.IsAscending, States: query.States} // its HasMore is the result
	if opposite.IsAscending {
		opposite.Bound = query.Bound + 1
	}
	getKey := func() string { return fmt.Sprint(query) }
	list, err := queryHistory(p, j, &p.view.history.lists, listTTL, getKey, func(ctx context.Context, history *status.History) (fireListReading, error) {
		list, err := history.ListFires(ctx, query)
		if err != nil && !errors.Is(err, admin.ErrUnreadable) || query.Bound == math.MaxInt64 {
			return fireListReading{FireList: list}, err
		}
		rest, restErr := history.ListFires(ctx, opposite)
		return fireListReading{list, rest.HasMore}, cmp.Or(restErr, err)
	})
	if err != nil {
		return nil, err
	}
	f := &firesPage{Job: p.buildSummary(j, 0), Fires: []admin.Fire{}, State: joinStates(query.States)}
	for _, fire := range list.Fires {
		f.Fires = append(f.Fires, admin.Fire(fire))
	}
	if list.HasMore {
		last := record.At(f.Fires[len(f.Fires)-1].FireTime)
		if f.Older = (last - 1).String(); query.IsAscending {
			f.Older = (last + 1).String()
		}
	}
	if list.hasOpposite {
		f.Newer = opposite.Bound.String()
	}
	if query.IsAscending {
		f.Older, f.Newer = f.Newer, f.Older
		slices.Reverse(f.Fires)
	} else if query.Bound != math.MaxInt64 {
		f.Date = query.Bound.Time().In(p.Zone).Format(time.DateOnly)
	}
	return f, nil
}

// parseListQuery reads the parameters "state", and "until" or "from". A date includes its whole day, in the page's zone.
func (p *page) parseListQuery() (status.ListQuery, error) {
	query := status.ListQuery{Bound: math.MaxInt64, IsAscending: p.param("from") != "", Limit: fireTimesPerPage}
	for name := range strings.FieldsFuncSeq(strings.Join(p.Query["state"], ","), func(c rune) bool { return c == ',' || c == ' ' }) {
		state := admin.State(strings.ToLower(name))
		if !slices.Contains(statesBySeverity, state) {
			return query, newHTTPError(http.StatusBadRequest, "There is no state %.40q; state takes any of %s.", name, joinStates(statesBySeverity))
		}
		query.States = append(query.States, state)
	}
	name := "until"
	if query.IsAscending {
		if name = "from"; p.param("until") != "" {
			return query, newHTTPError(http.StatusBadRequest, "Set from or until, not both; a page lists the fires nearest to one time.")
		}
	}
	if p.param(name) == "" {
		return query, nil
	}
	span, err := human.ParseDate(p.param(name), p.Zone)
	if err != nil {
		return query, newHTTPError(http.StatusBadRequest, "%s: %v", name, err)
	}
	if query.Bound = record.At(span.Last); query.IsAscending {
		query.Bound = record.At(span.First)
	}
	return query, nil
}

func joinStates(states []admin.State) string {
	names := make([]string, len(states))
	for i, state := range states {
		names[i] = string(state)
	}
	return strings.Join(names, ",")
}

// stateOption is an option of the state filter.
type stateOption struct{ Value, Label string }

// StateOptions includes the filter in the address, if that is another list of states.
func (f *firesPage) StateOptions() []stateOption {
	options := []stateOption{
		{"", "Any state"}, {"failed,timed_out,interrupted", "Any failure"}, {"failed", "Failed"}, {"timed_out", "Timed out"}, {"interrupted", "Interrupted"},
		{"stopped", "Stopped"}, {"skipped", "Skipped"}, {"unknown,pending,waiting,running", "Not ended"}, {"succeeded", "Succeeded"},
	}
	if !slices.ContainsFunc(options, func(option stateOption) bool { return option.Value == f.State }) {
		options = append(options, stateOption{f.State, strings.ReplaceAll(formatEnum(f.State), ",", ", ")})
	}
	return options
}

// FormatFireDuration formats the duration of f without its reruns.
func (p *page) FormatFireDuration(f admin.Fire) string {
	if f.Started.IsZero() || !f.State.Final() {
		return "–"
	}
	return formatDuration(time.Duration(f.DurationMS) * time.Millisecond)
}
