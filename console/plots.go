package console

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// plot is a bar for each fire, in percent of the plot's size.
type plot struct {
	Title, Note string
	Max, Median time.Duration
	From, To    time.Time
	Bars        []bar
}

type bar struct {
	X, Y, Width, Height string
	Fire                recentFire
	Value               time.Duration
}

func formatPercent(part float64) string { return fmt.Sprintf("%.2f%%", 100*part) }

// Plots returns the plots of duration and start lag.
func (j *jobPage) Plots() []plot {
	return []plot{
		j.buildPlot("Duration", "first start to last end, without reruns", func(f recentFire) (time.Duration, bool) {
			return time.Duration(f.DurationMS) * time.Millisecond, !f.Ended.IsZero()
		}),
		// A request's fire time is arbitrary, so only scheduled fires have a lag.
		j.buildPlot("Start lag", "fire time to first start", func(f recentFire) (time.Duration, bool) { return f.firstStarted.Sub(f.FireTime), f.Request == "" }),
	}
}

func (j *jobPage) buildPlot(title, note string, measure func(recentFire) (time.Duration, bool)) plot {
	p := plot{Title: title, Note: note}
	var values []time.Duration
	for _, fire := range j.Job.Fires {
		if value, ok := measure(fire); ok && !fire.Started.IsZero() {
			p.Bars, values = append(p.Bars, bar{Fire: fire, Value: max(value, 0)}), append(values, max(value, 0))
			p.From, p.To = cmp.Or(p.From, fire.FireTime), fire.FireTime
		}
	}
	if len(values) == 0 {
		return p
	}
	slices.Sort(values)
	p.Max, p.Median = values[len(values)-1], values[len(values)/2]
	slot := 1 / float64(max(len(values), 8))
	for i := range p.Bars {
		b := &p.Bars[i]
		height := max(0.02, float64(b.Value)/float64(max(p.Max, 1)))
		b.X, b.Width, b.Y, b.Height = formatPercent((float64(i)+0.12)*slot), formatPercent(0.76*slot), formatPercent(1-height), formatPercent(height)
	}
	return p
}
