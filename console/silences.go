package console

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

const silencesPerPage, jobsPerSilence = 25, 5

// listSilences returns the silences that are active at now, the one that ends last first.
func (v *view) listSilences(now time.Time) (silences []admin.Silence) {
	prefix := v.reg.SilenceKey("")
	for _, kv := range v.keys.List(prefix) {
		if stored, err := etcdkv.Decode[record.Silence](kv); err == nil && stored.End.Time().After(now) { // an unreadable one silences nothing
			silences = append(silences, admin.Silence{
				Pattern: string(kv.Key[len(prefix):]), Start: stored.Start.Time(), End: stored.End.Time(), Actor: stored.Actor, Reason: stored.Reason,
			})
		}
	}
	slices.SortStableFunc(silences, func(a, b admin.Silence) int { return b.End.Compare(a.End) })
	return silences
}

// findSilence returns the silence of j that ends last, or nil.
func (s *snapshot) findSilence(j *job) *admin.Silence {
	if i := slices.IndexFunc(s.silences, func(silence admin.Silence) bool { return silence.Covers(&j.Job) }); i >= 0 {
		return &s.silences[i]
	}
	return nil
}

type silencesPage struct {
	Silences []silenceRow `json:"silences"`
	// Paused has the paused jobs: the timed pauses first, by their end. The parameter "page" applies to both lists.
	Paused      []pauseRow `json:"paused"`
	PausedCount int        `json:"paused_count"`
	Paging      paging     `json:"paging"`
	Commands    []command  `json:"commands"`
}

type silenceRow struct {
	admin.Silence
	// Jobs has the first of the JobCount jobs that it covers.
	Jobs     []string `json:"jobs"`
	JobCount int      `json:"job_count"`
	Command  command  `json:"command"`
}

type pauseRow struct {
	Job string `json:"job"`
	// Until is zero unless the pause ends by itself.
	Until time.Time `json:"until,omitzero"`
	ByAll bool      `json:"by_all,omitzero"`
	// AfterFailures is the reason of an automatic pause.
	AfterFailures string `json:"after_failures,omitzero"`
	// Entry is the job's newest audit entry of its pause, if the log still has one.
	Entry   *admin.AuditEntry `json:"entry,omitzero"`
	Command command           `json:"command"`
}

func (*silencesPage) title() string { return "Silences and pauses" }

func buildSilencesPage(p *page) (pageModel, error) {
	var paused []*job
	for _, j := range p.snapshot.jobs {
		if j.Paused {
			paused = append(paused, j)
		}
	}
	getEnd := func(j *job) record.Time { return cmp.Or(record.At(j.PausedUntil), math.MaxInt64) }
	slices.SortFunc(paused, func(a, b *job) int { return cmp.Or(cmp.Compare(getEnd(a), getEnd(b)), strings.Compare(a.Name, b.Name)) })
	shownPauses, pausePaging, err := paginate(p, paused, silencesPerPage)
	shownSilences, silencePaging, _ := paginate(p, p.snapshot.silences, silencesPerPage)
	m := &silencesPage{Silences: []silenceRow{}, Paused: []pauseRow{}, PausedCount: len(paused), Paging: paging{
		Page: max(pausePaging.Page, silencePaging.Page), Pages: max(pausePaging.Pages, silencePaging.Pages), Total: pausePaging.Total + silencePaging.Total,
	}}
	for i := 0; i < len(shownSilences) && silencePaging.Page == m.Paging.Page; i++ {
		m.Silences = append(m.Silences, p.buildSilenceRow(shownSilences[i]))
	}
	for i := 0; i < len(shownPauses) && pausePaging.Page == m.Paging.Page; i++ {
		m.Paused = append(m.Paused, p.buildPauseRow(shownPauses[i]))
	}
	if slices.ContainsFunc(paused, func(j *job) bool { return j.PausedByAll }) {
		m.Commands = append(m.Commands, command{Description: "Undo the pause of all jobs", Shardjob: p.formatShardjob("resume", "", "--all")})
	}
	m.Commands = append(m.Commands, command{Description: "List the silences", Shardjob: p.formatShardjob("silences", "")})
	return m, err
}

func (p *page) buildSilenceRow(silence admin.Silence) silenceRow {
	row := silenceRow{Silence: silence, Jobs: []string{}, Command: p.buildUnsilenceCommand(silence)}
	prefix, suffix := findLiteralEnds(silence.Pattern)
	mayMatch := func(name string) bool { return strings.HasPrefix(name, prefix) && strings.HasSuffix(name, suffix) }
	for _, j := range p.snapshot.jobs {
		if (mayMatch(j.Name) || j.stepOf != "" && mayMatch(j.stepOf)) && silence.Covers(&j.Job) {
			if row.JobCount++; len(row.Jobs) < jobsPerSilence {
				row.Jobs = append(row.Jobs, j.Name)
			}
		}
	}
	return row
}

// findLiteralEnds returns a prefix and a suffix of every name that pattern matches. Testing them is much faster than
// path.Match, which a page would call for every silence and job.
func findLiteralEnds(pattern string) (prefix, suffix string) {
	const metacharacters = `*?[]\`
	first := strings.IndexAny(pattern, metacharacters)
	if first < 0 {
		return pattern, ""
	}
	return pattern[:first], pattern[strings.LastIndexAny(pattern, metacharacters)+1:]
}

func (p *page) buildUnsilenceCommand(silence admin.Silence) command {
	return command{Description: "End the silence", Shardjob: p.formatShardjob("unsilence", silence.Pattern)}
}

func (p *page) buildPauseRow(j *job) pauseRow {
	row := pauseRow{Job: j.Name, Until: j.PausedUntil, ByAll: j.PausedByAll, AfterFailures: j.PauseReason, Command: p.buildPauseCommand(j)}
	entries := p.listAuditEntries(admin.AuditQuery{Job: j.Name, Target: record.KeyPaused, Limit: auditEntriesPerJob}).Entries
	if i := slices.IndexFunc(entries, func(e admin.AuditEntry) bool { return e.Action == "pause" }); i >= 0 { // a refused edit can follow it
		row.Entry = &entries[i]
	}
	return row
}
