package console

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
)

// jobSections are the parts of a job's pages that only some jobs have.
type jobSections struct {
	Silence  *silenceRow  `json:"silence,omitzero"`
	Deadline *deadlineRow `json:"deadline,omitzero"`
	Pool     *admin.Pool  `json:"pool,omitzero"`
	// Handlers is set for a continuous job, and Members for a broadcast job. They have the items of the Job page.
	Handlers []handlerRow `json:"handlers,omitempty"`
	Members  []admin.Item `json:"members,omitempty"`
	Audit    auditList    `json:"audit"`
}

// handlerRow is one item of a continuous job.
type handlerRow struct {
	Item   int    `json:"item"`
	Holder string `json:"holder,omitzero"`
	// Run is the id of the handler that has been up since UpSince. Both are zero if none is.
	Run     string    `json:"run,omitzero"`
	UpSince time.Time `json:"up_since,omitzero"`
	// Restarts counts the item's cached runs that have ended, and LastRun is the newest of them.
	Restarts int        `json:"restarts"`
	LastRun  *admin.Run `json:"last_run,omitzero"`
	// BackoffEnd is when the handler restarts after ConsecutiveFailures.
	ConsecutiveFailures int       `json:"consecutive_failures,omitzero"`
	BackoffEnd          time.Time `json:"backoff_end,omitzero"`
	IsPaused            bool      `json:"paused,omitzero"`
}

func (p *page) buildJobSections(j *job) (s jobSections) {
	if silence := p.snapshot.findSilence(j); silence != nil {
		s.Silence = new(p.buildSilenceRow(*silence))
	}
	if j.Settings.Deadline != "" {
		s.Deadline = new(p.buildDeadlineRow(j))
	}
	if j.Settings.Pool != "" {
		pools := p.snapshot.getPools()
		if i := slices.IndexFunc(pools, func(pool admin.Pool) bool { return pool.Name == j.Settings.Pool }); i >= 0 {
			s.Pool = new(pools[i])
			s.Pool.Jobs = nil // there can be thousands
		}
	}
	s.Audit = p.listAuditEntries(admin.AuditQuery{Job: j.Name, Limit: auditEntriesPerJob})
	if p.Name != "job" || !j.Settings.Continuous && !j.Settings.Broadcast {
		return s
	}
	indexes, _, _ := paginate(p, sortItems(j), itemsPerPage) // the page reports an invalid number
	if j.Settings.Continuous {
		s.Handlers = listHandlers(j, indexes)
	}
	for _, index := range indexes {
		if member := j.Items[index]; member.Member != "" {
			member.LastSuccess = cmp.Or(member.LastSuccess, findLastSuccess(j, member.Member))
			s.Members = append(s.Members, member)
		}
	}
	return s
}

// findLastSuccess searches the cached fires, since a change of the members resets every item.
func findLastSuccess(j *job, member string) time.Time {
	for _, fire := range j.Recent() {
		for _, result := range fire.Results {
			if result.Member == member && result.State == admin.Succeeded {
				return fire.FireTime
			}
		}
	}
	return time.Time{}
}

func listHandlers(j *job, indexes []int) []handlerRow {
	rows, byItem := make([]handlerRow, len(indexes)), map[int]*handlerRow{}
	for i, index := range indexes {
		it := j.Items[index]
		rows[i] = handlerRow{Item: index, Holder: it.Holder, ConsecutiveFailures: it.ConsecutiveFailures, IsPaused: j.Paused || it.Disabled}
		if byItem[index] = &rows[i]; len(it.Open) > 0 && it.Open[0].State != admin.Pending {
			rows[i].Run = it.Open[0].ID
			rows[i].UpSince, _ = j.history.GetAttemptStart(status.Run(it.Open[0])) // later than its fire time after a takeover
		} else if it.ConsecutiveFailures > 0 && !rows[i].IsPaused {
			rows[i].BackoffEnd = it.Next
		}
	}
	for _, fire := range j.Recent() {
		for index, result := range fire.Results {
			if row := byItem[index]; row != nil && result.State.Final() && (!j.IsQueue() || result.Request == "") { // a timer's Item is its partition
				if row.Restarts++; row.LastRun == nil {
					row.LastRun = new(admin.Run(status.NewRun(j.Name, &record.Page{Count: j.Count}, result)))
				}
			}
		}
	}
	return rows
}
