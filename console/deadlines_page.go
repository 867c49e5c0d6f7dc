package console

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
)

type deadlinesPage struct {
	// Jobs has those with an unresolved miss first, and then by their next deadline.
	Jobs   []deadlineRow `json:"jobs"`
	Paging paging        `json:"paging"`
	// MissedCount counts the jobs with an unresolved miss.
	MissedCount int `json:"missed"`
}

// deadlineRow is the state of a job's deadline.
type deadlineRow struct {
	Job string `json:"job"`
	// Rule is the job's setting.
	Rule string `json:"rule"`
	// Next is nil if no fire is expected, as while the job is paused or has no schedule.
	Next *nextDeadline `json:"next,omitzero"`
	// Missed is the newest fire whose deadline has passed, if it had not succeeded by then.
	Missed *admin.MissedDeadline `json:"missed,omitzero"`
}

// nextDeadline is the first fire whose deadline has not been checked.
type nextDeadline struct {
	FireTime time.Time `json:"fire_time"`
	Deadline time.Time `json:"deadline"`
	// Fire is nil until it has a run.
	Fire *admin.Fire `json:"fire,omitzero"`
}

func (*deadlinesPage) title() string { return "Deadlines" }

// MissedFire returns the identifying fields of the fire of Missed.
func (r deadlineRow) MissedFire() admin.Fire {
	return admin.Fire{Job: r.Job, FireTime: r.Missed.FireTime, Request: r.Missed.Request}
}

func buildDeadlinesPage(p *page) (_ pageModel, err error) {
	m := &deadlinesPage{Jobs: []deadlineRow{}}
	var jobs []*job
	for _, j := range p.snapshot.jobs {
		if j.Settings.Deadline != "" {
			if jobs = append(jobs, j); j.isPastDeadline() {
				m.MissedCount++
			}
		}
	}
	getRank := func(j *job) int {
		return slices.Index([]bool{j.isPastDeadline(), !j.deadline.nextFire.IsZero(), true}, true)
	}
	slices.SortFunc(jobs, func(a, b *job) int {
		return cmp.Or(getRank(a)-getRank(b), a.deadline.nextDeadline.Compare(b.deadline.nextDeadline), cmp.Compare(a.Name, b.Name))
	})
	jobs, m.Paging, err = paginate(p, jobs, jobsPerPage)
	for _, j := range jobs {
		m.Jobs = append(m.Jobs, p.buildDeadlineRow(j))
	}
	return m, err
}

func (p *page) buildDeadlineRow(j *job) deadlineRow {
	row := deadlineRow{Job: j.Name, Rule: j.Settings.Deadline}
	if j.MissedDeadline != nil {
		row.Missed = new(*j.MissedDeadline)
		row.Missed.Why = j.ConvertTimes(row.Missed.Why, p.Zone)
	}
	if fireTime := j.deadline.nextFire; !fireTime.IsZero() {
		row.Next = &nextDeadline{FireTime: fireTime, Deadline: j.deadline.nextDeadline}
		if i := slices.IndexFunc(j.Recent(), func(f recentFire) bool { return f.FireTime.Equal(fireTime) }); i >= 0 {
			row.Next.Fire = &j.Recent()[i].Fire
		}
	}
	return row
}
