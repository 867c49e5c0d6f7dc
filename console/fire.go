package console

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

const runsPerPage = 100

// parseFireQuery reads the parameters "fire" and "request".
func (p *page) parseFireQuery() (admin.Query, error) {
	query := admin.Query{Request: p.param("request")}
	if text := p.param("fire"); text != "" {
		span, err := human.ParseDate(text, p.Zone)
		if err != nil {
			return query, newHTTPError(http.StatusBadRequest, "fire: %v", err)
		}
		query.FireTime = span.First
	}
	return query, nil
}

type firePage struct {
	Job      string    `json:"job"`
	FireTime time.Time `json:"fire_time"`
	// Through is the last fire time of a span of skipped fires, or of a backfill.
	Through time.Time `json:"through,omitzero"`
	Request string    `json:"request,omitzero"`
	// Tally counts each item's current result. Runs also has those that a rerun has replaced.
	Tally record.StateCounts `json:"tally"`
	// Notes explain its skips, its reruns, and why it cannot run again.
	Notes    []fireNote  `json:"notes,omitempty"`
	Runs     []runRow    `json:"runs"`
	Paging   paging      `json:"paging"`
	Previous *admin.Fire `json:"previous,omitzero"`
	Next     *admin.Fire `json:"next,omitzero"`
	Callers  []caller    `json:"callers,omitempty"`
	Commands []command   `json:"commands"`
	FanOuts  []fanOut    `json:"fan_outs,omitempty"`
}

type runRow struct {
	*admin.Run
	runProgress
}

func (f *firePage) title() string { return "Fire of " + f.Job }

func buildFirePage(p *page) (pageModel, error) {
	j, err := p.findJob(p.param("job"))
	if err != nil {
		return nil, err
	}
	query, err := p.parseFireQuery()
	if err != nil {
		return nil, err
	}
	if query.FireTime.IsZero() && query.Request == "" {
		return nil, newHTTPError(http.StatusBadRequest, "Name a fire by its time (fire), its request, or both.")
	}
	reading, err := p.getFireWithNeighbors(j, status.Query(query))
	if err != nil {
		return nil, err
	}
	fire := p.newFireState(j, reading.FireDetail)
	f := &firePage{Job: j.Name, Request: fire.Request, Previous: reading.previous, Next: reading.next}
	if f.FireTime, f.Through = fire.getTimeRange(); f.FireTime.IsZero() {
		return nil, newHTTPError(http.StatusNotFound, "Job %q has no run of that fire: it has not started, or was trimmed from the ledger.", j.Name)
	}
	rows := fire.listRunRows()
	f.Tally, f.Notes = countCurrentResults(rows, fire.FireTime), fire.listNotes(rows)
	f.Callers, f.FanOuts = p.findCallers(j, f.FireTime, f.Request), p.getFireFanOuts(j, f.FireTime, f.Request)
	f.Commands = append(fire.buildCommands(nil), fire.buildDetailCommands()...)
	f.Runs, f.Paging, err = paginate(p, rows, runsPerPage)
	for i := range f.Runs { // only for this page, since an estimate visits every cached fire
		row := &f.Runs[i]
		row.AttemptStarted, row.IsStartEstimate = j.history.GetAttemptStart(status.Run(*row.Run))
	}
	return f, err
}

// getTimeRange returns the first fire time, or zero if there is no such fire, and the last if that is another.
func (f *fireState) getTimeRange() (first, last time.Time) {
	var from, through record.Time
	switch open := f.job.cached.Job.Request(f.Request); {
	case open != nil && open.Kind != record.KindStop && (f.FireTime.IsZero() || f.FireTime.Equal(open.Fire.Time()) && open.Through == 0):
		from, through = open.Fire, open.Through
	case len(f.Fires) > 0 && (f.FireTime.IsZero() || f.Fires[0].Through != 0):
		from = f.Fires[0].Fire
		for _, fire := range f.Fires {
			through = max(through, fire.Fire, fire.Through)
		}
	case len(f.Runs) > 0:
		from = record.At(cmp.Or(f.FireTime, f.Runs[0].FireTime))
	}
	if through <= from {
		through = 0
	}
	return from.Time(), through.Time()
}

// listRunRows returns the runs with the worst current result first, and then those that were replaced. The rows have
// no AttemptStarted.
func (f *fireState) listRunRows() []runRow {
	rows, hasRun := make([]runRow, len(f.Runs)), make(map[int]bool, len(f.Runs))
	for i := range f.Runs {
		run := &f.Runs[i]
		rows[i], hasRun[run.Item] = runRow{(*admin.Run)(run), runProgress{ReplacedBy: f.findReplacingRun(*run)}}, true
	}
	for _, fire := range f.Fires {
		for item, result := range fire.Results {
			if !hasRun[item] { // a disabled item stores its skips only once it is enabled, so this has no id
				rows = append(rows, runRow{Run: &admin.Run{Job: f.job.Name, Item: item, Count: fire.Count, FireTime: fire.Fire.Time(), State: result.State, Reason: result.Reason}})
			}
		}
	}
	return sortRunRows(rows)
}

// sortRunRows sorts precomputed keys, since a fire can have 10,000 rows.
func sortRunRows(rows []runRow) []runRow {
	type key struct{ rank, item, index int }
	keys := make([]key, len(rows))
	for i := range rows {
		if keys[i] = (key{slices.Index(statesBySeverity, rows[i].State), rows[i].Item, i}); rows[i].ReplacedBy != nil {
			keys[i].rank = len(statesBySeverity)
		}
	}
	slices.SortFunc(keys, func(a, b key) int {
		if order := cmp.Or(a.rank-b.rank, a.item-b.item); order != 0 {
			return order
		}
		return cmp.Or(rows[a.index].FireTime.Compare(rows[b.index].FireTime), rows[a.index].Ended.Compare(rows[b.index].Ended))
	})
	sorted := make([]runRow, len(rows))
	for i, key := range keys {
		sorted[i] = rows[key.index]
	}
	return sorted
}

// countCurrentResults counts one result for each item and fire. fireTime is zero if rows are of several fires.
func countCurrentResults(rows []runRow, fireTime time.Time) record.StateCounts {
	type key struct {
		fire record.Time
		item int
	}
	states, tally := make(map[key]admin.State, len(rows)), record.StateCounts{}
	for _, row := range rows {
		state := row.State
		if row.ReplacedBy != nil {
			state = row.ReplacedBy.State
		}
		states[key{record.At(cmp.Or(fireTime, row.FireTime)), row.Item}] = state
	}
	for _, state := range states {
		tally[state]++
	}
	return tally
}
