package console

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

type instancePage struct {
	ID string `json:"id"`
	// Instance is nil unless it is live.
	Instance *instance `json:"instance,omitzero"`
	// TotalHeld counts the items that all instances hold.
	TotalHeld int `json:"total_held"`
	// Jobs has those of which it holds or is assigned an item: the ones with an open run first, and then by items.
	Jobs       []heldJob         `json:"jobs"`
	Paging     paging            `json:"paging"`
	Departures []admin.Departure `json:"departures"`
	Commands   []command         `json:"commands"`
}

// heldJob is an instance's part of a job.
type heldJob struct {
	Name        string      `json:"name"`
	ProblemKind problemKind `json:"trouble,omitzero"`
	// Held counts the job's items that the instance holds, of Count. Items lists them.
	Held  int    `json:"held"`
	Count int    `json:"count"`
	Items string `json:"items"`
	// Incoming counts the items that are assigned to it and not held yet, and Outgoing the reverse.
	Incoming int `json:"incoming,omitzero"`
	Outgoing int `json:"outgoing,omitzero"`
	runCounts
	// Load is the total of its items under the strategy "load".
	Load float64 `json:"load,omitzero"`

	job *job
}

func (m *instancePage) title() string { return m.ID }

// HeldPercent returns the instance's share of all held items.
func (m *instancePage) HeldPercent() int { return 100 * m.Instance.Held / max(m.TotalHeld, 1) }

// State returns ProblemKind as a badge's state.
func (h heldJob) State() admin.State { return admin.State(h.ProblemKind) }

// ShortItems truncates a long list of items.
func (h heldJob) ShortItems() string { return holderRow{Items: h.Items}.ShortItems() }

func buildInstancePage(p *page) (_ pageModel, err error) {
	m := &instancePage{ID: p.param("id"), Departures: []admin.Departure{}}
	for _, i := range p.snapshot.instances {
		if m.TotalHeld += i.Held; i.ID == m.ID {
			m.Instance = &i
		}
	}
	for _, departure := range p.snapshot.getDepartures() {
		if departure.ID == m.ID {
			m.Departures = append(m.Departures, departure)
		}
	}
	if m.Instance == nil && len(m.Departures) == 0 {
		return nil, newHTTPError(http.StatusNotFound, "The instance %.200q is not live, and is not among the recent departures.", m.ID)
	}
	var host string
	if m.Instance != nil {
		m.Instance.Commands = p.buildInstanceCommands(*m.Instance)
		host = m.Instance.Host
	}
	for _, name := range p.snapshot.disabled {
		if name == m.ID || strings.EqualFold(name, host) {
			m.Commands = append(m.Commands, p.buildEnableCommand(name))
		}
	}
	if m.Instance != nil {
		m.Commands = append(m.Commands, m.Instance.Commands...)
	} else {
		m.Commands = append(m.Commands, command{Description: "List the departures", Shardjob: p.formatShardjob("instances", "", "--departed")})
	}
	m.Jobs, m.Paging, err = paginate(p, listHeldJobs(p.snapshot, m.ID), jobsPerPage)
	for i := range m.Jobs {
		p.describeHeldItems(&m.Jobs[i], m.ID)
	}
	return m, err
}

// listHeldJobs sets the fields that decide the order.
func listHeldJobs(s *snapshot, id string) (list []heldJob) {
	for _, j := range s.jobs {
		if assignment := j.cached.Job.Assignment; j.held[id] == 0 && (assignment == nil || len(assignment.Rotation) > 0 || len(assignment.Items.Get(id)) == 0) {
			continue
		}
		row := heldJob{Name: j.Name, ProblemKind: j.ProblemKind, Held: j.held[id], Count: j.Count, job: j}
		for i := range j.cached.OpenRuns {
			if run := &j.cached.OpenRuns[i]; run.Instance == id {
				row.add(run.State, run.RetryAt)
			}
		}
		list = append(list, row)
	}
	countRuns := func(h *heldJob) int { return h.Running + h.Waiting + h.Queued }
	slices.SortFunc(list, func(a, b heldJob) int {
		return cmp.Or(countRuns(&b)-countRuns(&a), b.Held-a.Held, strings.Compare(a.Name, b.Name))
	})
	return list
}

func (p *page) describeHeldItems(row *heldJob, id string) {
	var held record.Items
	for i := range row.job.Items {
		switch it := &row.job.Items[i]; {
		case it.Holder == id:
			if held = append(held, it.Item); it.Assigned != id {
				row.Outgoing++
			}
		case it.Assigned == id:
			row.Incoming++
		}
	}
	row.Items, row.Load = held.String(), p.view.getHolderLoads(p.request.Context(), row.job)[id]
}
