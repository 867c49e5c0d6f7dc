package load

import (
	"testing"
	"time"
)

func TestStatsCountDistinctRunsInTheWindowAndTheirLag(t *testing.T) {
	l, w := Load{Units: 100, Every: time.Second}, Window{First: time.Now().Add(-10 * time.Second), Fires: 2}
	a, b := NewStats(l, w), NewStats(l, w)
	for fire := -1; fire <= 2; fire++ {
		a.RecordCall(&l, &w, 7, w.First.Add(time.Duration(fire)*time.Second))
	}
	b.RecordCall(&l, &w, 7, w.First)
	b.RecordCall(&l, &w, 99, w.First.Add(time.Second))
	a.Merge(b)
	if distinct, calls := a.CountRuns(); distinct != 3 || calls != 4 || a.GetLagQuantile(0.5) < 9*time.Second || a.GetLagQuantile(1) < 10*time.Second {
		t.Errorf("%d distinct runs in %d calls, with lags of %v and %v", distinct, calls, a.GetLagQuantile(0.5), a.GetLagQuantile(1))
	}
}
