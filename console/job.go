package console

import (
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

const itemsPerPage, firesPerGrid, maxRequestsShown = 32, 30, 20

type jobPage struct {
	Job jobSummary `json:"job"`
	// Items lists those with a problem first. Their Cells correspond to Job.Fires or, with SingleItemFires, are
	// each item's own newest runs.
	Items           []itemRow       `json:"items"`
	SingleItemFires bool            `json:"single_item_fires,omitzero"`
	Paging          paging          `json:"paging"`
	Holders         []holderRow     `json:"holders"`
	Settings        []setting       `json:"settings"`
	Refused         []refusal       `json:"refused,omitempty"`
	Requests        []admin.Request `json:"requests,omitempty"`
	// Callers is the workflow runs above the newest fire of a step or a called workflow.
	Callers []caller `json:"callers,omitempty"`
	// OpenRequests also counts those that Requests omits.
	OpenRequests int                  `json:"open_requests"`
	Commands     []command            `json:"commands"`
	Sections     jobSections          `json:"sections"`
	FanOuts      []fanOut             `json:"fan_outs,omitempty"`
	Backfills    []downstreamBackfill `json:"downstream_backfills,omitempty"`
	Dependencies *dependencySection   `json:"dependencies,omitzero"`
}

type itemRow struct {
	admin.Item
	Cells []cell `json:"cells"`
}

// cell is one item's run in one fire. It is empty if there is none.
type cell struct {
	Run        string      `json:"run,omitzero"`
	State      admin.State `json:"state,omitzero"`
	FailedOver bool        `json:"failed_over,omitzero"`
}

type holderRow struct {
	Instance string `json:"instance"` // empty for the items that have no holder
	Count    int    `json:"count"`
	Items    string `json:"items"`
	// Load is the total of its items under the strategy "load".
	Load float64 `json:"load,omitzero"`
}

type setting struct {
	Name   string `json:"name"`
	Value  string `json:"value"`
	Origin string `json:"origin"`        // "code", "operator", or "failures" for an automatic pause
	Code   string `json:"code,omitzero"` // the value that an operator's replaces
}

type refusal struct {
	admin.Refusal
	Remove command `json:"remove"`
}

func (j *jobPage) title() string { return j.Job.Name }

func buildJobPage(p *page) (pageModel, error) {
	j, err := p.findJob(p.param("job"))
	if err != nil {
		return nil, err
	}
	m := &jobPage{
		Job: p.buildSummary(j, firesPerGrid), Items: []itemRow{}, SingleItemFires: j.cached.Modes.HasSingleItemFires(),
		Holders: listHolders(j, p.view.getHolderLoads(p.request.Context(), j)), Settings: listSettings(j), Commands: p.buildJobCommands(j),
		Sections: p.buildJobSections(j),
		Requests: j.Requests[:min(len(j.Requests), maxRequestsShown)], OpenRequests: len(j.Requests), FanOuts: p.getRecentFanOuts(j),
		Backfills: p.getDownstreamBackfills(j), Dependencies: p.buildDependencySection(j),
	}
	if recent := j.Recent(); len(recent) > 0 {
		m.Callers = p.findCallers(j, recent[0].FireTime, recent[0].Request)
	}
	for _, r := range j.Refused {
		m.Refused = append(m.Refused, refusal{r, p.buildRevertCommand(j, r)})
	}
	var numbers []int
	numbers, m.Paging, err = paginate(p, sortItems(j), itemsPerPage)
	if m.SingleItemFires {
		m.Items = listSingleItemRows(j, numbers)
		return m, err
	}
	for _, number := range numbers {
		row := itemRow{Item: j.Items[number], Cells: make([]cell, len(m.Job.Fires))}
		for i, fire := range m.Job.Fires {
			// A disabled item has no run to link to until it is enabled and stores its skips.
			r, has := fire.Results[number]
			if has && (r.Reason != record.ReasonDisabled || r.Request != "" || j.cached.Items[number].HasEnded(r.Fire)) {
				row.Cells[i] = cell{r.GetRunID(j.Name), r.State, r.CutOff}
			}
		}
		m.Items = append(m.Items, row)
	}
	return m, err
}

// listSingleItemRows returns a row with the newest runs of each item in numbers. All rows have the same length, and
// end with the newest run.
func listSingleItemRows(j *job, numbers []int) []itemRow {
	rows, width := make([]itemRow, len(numbers)), 0
	for i, number := range numbers {
		rows[i].Item = j.Items[number]
		for _, fire := range j.Recent() {
			if r, has := fire.Results[number]; has && (!j.IsQueue() || r.Request == "") && len(rows[i].Cells) < firesPerGrid { // a timer's Item is its partition
				rows[i].Cells = append(rows[i].Cells, cell{r.GetRunID(j.Name), r.State, r.CutOff})
			}
		}
		width = max(width, len(rows[i].Cells))
	}
	for i := range rows {
		rows[i].Cells = append(rows[i].Cells, make([]cell, width-len(rows[i].Cells))...)
		slices.Reverse(rows[i].Cells)
	}
	return rows
}

// sortItems orders by index, but if the items span several pages, those with a problem come first.
func sortItems(j *job) []int {
	var withProblem, others []int
	for _, it := range j.Items {
		if len(j.Items) > itemsPerPage && (it.IsFailing() || it.Holder == "" || it.Stuck != "" || it.Unreadable != "") {
			withProblem = append(withProblem, it.Item)
		} else {
			others = append(others, it.Item)
		}
	}
	return append(withProblem, others...)
}

func listHolders(j *job, loads map[string]float64) []holderRow {
	byHolder := map[string]record.Items{}
	for _, it := range j.Items {
		byHolder[it.Holder] = append(byHolder[it.Holder], it.Item)
	}
	list := []holderRow{}
	for _, holder := range slices.Sorted(maps.Keys(byHolder)) {
		list = append(list, holderRow{holder, len(byHolder[holder]), byHolder[holder].String(), loads[holder]})
	}
	return list
}

// listSettings uses the field names of the stored record, so that a new setting appears automatically.
func listSettings(j *job) []setting {
	var active, code map[string]string
	if j.cached.Job.Active != nil {
		stored := *j.cached.Job.Active
		stored.SetMembership(record.Membership{}) // the items show it
		active = flattenSettings(stored.Settings)
	}
	if spec, err := record.Decode[record.Spec]([]byte(j.cached.Job.Keys.Get(record.KeySpec))); err == nil {
		code = flattenSettings(spec.Settings)
	}
	list := []setting{}
	if j.Paused {
		paused := setting{Name: record.KeyPaused, Value: "true", Origin: "operator"}
		if j.PauseReason != "" {
			paused.Origin = "failures"
		}
		list = append(list, paused)
	}
	if len(j.Disabled) > 0 {
		list = append(list, setting{Name: record.KeyDisabled, Value: record.Items(j.Disabled).String(), Origin: "operator"})
	}
	for _, name := range slices.Sorted(maps.Keys(active)) {
		s := setting{Name: name, Value: active[name], Origin: "code"}
		if slices.Contains(j.Overridden, name) {
			s.Origin, s.Code = "operator", code[name]
		}
		list = append(list, s)
	}
	return list
}

func flattenSettings(settings record.Settings) map[string]string {
	settings.Annotations = maps.Clone(settings.Annotations)
	delete(settings.Annotations, workflowstore.Annotation) // the workflow page draws it
	for _, key := range []string{timerstore.Annotation, dependency.Annotation, record.AnnotationUpstream, record.AnnotationStartOn} {
		delete(settings.Annotations, key) // other sections show them
	}
	flat := map[string]string{}
	var modes record.Settings
	modes.SetModes(settings.Modes())
	delete(modes.Annotations, record.AnnotationRequires)
	for key, value := range modes.Annotations { // each mode is shown under its name in a job file
		delete(settings.Annotations, key)
		flat[strings.ReplaceAll(path.Base(key), "-", "_")] = value
	}
	var fields map[string]json.RawMessage
	_ = json.Unmarshal([]byte(record.Encode(&record.Spec{Settings: settings})), &fields) // it was just encoded
	delete(fields, "v")
	for name, raw := range fields {
		var text string
		if json.Unmarshal(raw, &text) != nil {
			text = string(raw)
		}
		flat[name] = record.TruncateText(text, 4<<10)
	}
	return flat
}

// ShortItems truncates a long list of items.
func (h holderRow) ShortItems() string {
	if len(h.Items) <= 80 {
		return strings.ReplaceAll(h.Items, ",", ", ")
	}
	return strings.ReplaceAll(h.Items[:strings.LastIndexByte(h.Items[:80], ',')], ",", ", ") + ", …"
}
