package console

import (
	"net/http"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

const auditEntriesPerPage, auditEntriesPerJob = 50, 5

// auditList is some entries of the audit log, the newest first.
type auditList struct {
	Entries []admin.AuditEntry `json:"entries"`
	// Before is the parameter "before" of the next older entries, or empty if there are none.
	Before string `json:"before,omitzero"`
	// Error says why entries are missing.
	Error string `json:"error,omitzero"`
	// Job is the job of all Entries, or empty.
	Job string `json:"job,omitzero"`
}

type auditPage struct {
	auditList
	Commands []command `json:"commands"`
}

func (*auditPage) title() string { return "Audit log" }

func buildAuditPage(p *page) (pageModel, error) {
	query := admin.AuditQuery{Job: p.param("job"), Before: p.param("before"), Limit: auditEntriesPerPage}
	if err := record.CheckName(query.Job); err != nil && query.Job != "" {
		return nil, newHTTPError(http.StatusBadRequest, "The job %.200q %v.", query.Job, err)
	}
	list := p.listAuditEntries(query)
	m := &auditPage{auditList: list, Commands: []command{}}
	if query.Job == "" || len(list.Entries) > 0 { // the command fails for a name that it does not know
		m.Commands = append(m.Commands, command{Description: "List these entries", Shardjob: p.formatShardjob("audit", query.Job)})
	}
	return m, nil
}

func (p *page) listAuditEntries(query admin.AuditQuery) auditList {
	limit := query.Limit
	query.Limit++
	entries, err := p.view.client.Audit(p.request.Context(), query)
	list := auditList{Job: query.Job, Entries: append([]admin.AuditEntry{}, entries[:min(len(entries), limit)]...)}
	if len(entries) > limit {
		list.Before = entries[limit-1].ID
	}
	if err != nil {
		list.Error = err.Error()
	}
	return list
}

// HasJob reports whether the namespace has the job, which an audit entry can outlive.
func (p *page) HasJob(name string) bool { return p.snapshot.byName[name] != nil }
