package console

import (
	"fmt"
	"html/template"
	"maps"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/timerstore"
)

var templateFuncs = template.FuncMap{
	"formatEnum":     formatEnum[admin.State],
	"formatDuration": formatDuration,
	"formatElapsed":  formatElapsed,
	"formatNumber":   func(n int) string { return humanize.Comma(int64(n)) },
	"formatEstimate": formatEstimate,
	"formatTimerID":  timerstore.FormatID,
	"formatBytes":    func(n int64) string { return humanize.IBytes(uint64(max(n, 0))) },
	"add":            func(a, b int) int { return a + b },
	"withPage":       func(p *page, value any) templateArgs { return templateArgs{p, value} },
}

// templateArgs passes the page to a template along with its own value.
type templateArgs struct {
	Page  *page
	Value any
}

func formatEnum[S ~string](state S) string { return strings.ReplaceAll(string(state), "_", " ") }

func isFailure(state admin.State) bool {
	return state == admin.Failed || state == admin.TimedOut || state == admin.Interrupted
}

// formatDuration formats d with two or three significant digits.
func formatDuration(d time.Duration) string {
	const day = 24 * time.Hour
	switch size := d.Abs(); {
	case size < time.Second:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	case size < time.Minute:
		return strconv.FormatFloat(d.Round(100*time.Millisecond).Seconds(), 'f', -1, 64) + " s"
	case size < time.Hour:
		return fmt.Sprintf("%d min %d s", d/time.Minute, size%time.Minute/time.Second)
	case size < day:
		return fmt.Sprintf("%d h %d min", d/time.Hour, size%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%d d %d h", d/day, size%day/time.Hour)
	}
}

func formatElapsed(from, to time.Time) string {
	if from.IsZero() || to.IsZero() {
		return "–"
	}
	return formatDuration(to.Sub(from))
}

// Title is for the browser's tab.
func (p *page) Title() string {
	if p.Data == nil {
		return "Cannot load this page"
	}
	return p.Data.title()
}

// FormatTime formats t with the page's zone.
func (p *page) FormatTime(t time.Time) string {
	if t.IsZero() {
		return "–"
	}
	return t.In(p.Zone).Format("2006-01-02 15:04:05 MST")
}

// FormatShortTime is FormatTime without the date, if that is today's.
func (p *page) FormatShortTime(t time.Time) string {
	return strings.TrimPrefix(p.FormatTime(t), p.Now.In(p.Zone).Format("2006-01-02 "))
}

// FormatRelativeTime formats t relative to now.
func (p *page) FormatRelativeTime(t time.Time) string {
	switch d := p.Now.Sub(t).Round(time.Second); {
	case t.IsZero():
		return ""
	case d == 0:
		return "now"
	case d < 0:
		return "in " + formatDuration(d.Abs())
	default:
		return formatDuration(d) + " ago"
	}
}

// Link returns a page's relative URL, in this namespace and zone. params alternates names and values.
func (p *page) Link(name string, params ...string) string {
	return buildLink(name, url.Values{"namespace": p.Query["namespace"], "zone": p.Query["zone"]}, params)
}

// LinkWith returns this page's URL with some parameters changed.
func (p *page) LinkWith(params ...string) string {
	query := url.Values{}
	maps.Copy(query, p.Query)
	return buildLink(p.Name, query, params)
}

func buildLink(name string, query url.Values, params []string) string {
	for i := 0; i+1 < len(params); i += 2 {
		if query.Set(params[i], params[i+1]); params[i+1] == "" {
			query.Del(params[i])
		}
	}
	return strings.TrimSuffix(name+"?"+query.Encode(), "?")
}

// JobLink returns the URL of a workflow's graph, of a queue's timers, or of any other job's page.
func (p *page) JobLink(name string) string {
	switch j := p.snapshot.byName[name]; {
	case j != nil && j.IsWorkflow():
		return p.Link("workflow", "job", name)
	case j != nil && j.IsQueue():
		return p.Link("timers", "job", name)
	}
	return p.Link("job", "job", name)
}

// FireLink returns the URL of a fire's runs.
func (p *page) FireLink(f admin.Fire) string {
	name := "fire"
	if j := p.snapshot.byName[f.Job]; j != nil && j.IsWorkflow() {
		name = "workflow"
	}
	return p.Link(name, "job", f.Job, "fire", record.At(f.FireTime).String(), "request", f.Request)
}

// RunLink returns the URL of a run.
func (p *page) RunLink(id string) string { return p.Link("run", "id", id) }

// DescribeFire returns the tooltip of a fire's mark.
func (p *page) DescribeFire(f recentFire) string {
	text := p.FormatTime(f.FireTime)
	if !f.Through.IsZero() {
		text += " to " + p.FormatTime(f.Through)
	}
	if f.Item != nil {
		text += ", item " + strconv.Itoa(*f.Item)
	}
	text += ": " + formatEnum(f.State)
	if f.Reason != "" {
		text += " (" + formatEnum(f.Reason) + ")"
	}
	if f.FailedOver > 0 {
		text += ", with a failover"
	}
	return text
}

// AsOf is now or, while etcd is unreachable, the time of its last response.
func (p *page) AsOf() time.Time {
	if p.Etcd.Connected {
		return p.Now
	}
	return p.Etcd.AsOf
}
