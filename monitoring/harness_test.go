package monitoring_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// testCluster is a cluster whose instances share a Prometheus registry.
type testCluster struct {
	*cluster.Cluster
	registry *prometheus.Registry
}

func newTestCluster(t *testing.T) *testCluster {
	t.Parallel()
	c := &testCluster{cluster.New(t), prometheus.NewPedanticRegistry()}
	c.Defaults.Registerer = c.registry
	return c
}

// getValues returns the series that match a selector such as "items job_name=a state=held". A name is a prefix if it
// ends in "*". A histogram gives its count, or with "sum" in the selector its sum.
func (c *testCluster) getValues(selector string) (values []float64) {
	c.T.Helper()
	families, err := c.registry.Gather()
	c.RequireNoError(err)
	words := strings.Fields(selector)
	name, prefix := strings.CutSuffix("shardjob_"+words[0], "*")
	for _, family := range families {
		if family.GetName() != name && (!prefix || !strings.HasPrefix(family.GetName(), name)) {
			continue
		}
		for _, m := range family.Metric {
			has := []string{words[0], "sum"}
			for _, label := range m.Label {
				has = append(has, label.GetName()+"="+label.GetValue())
			}
			if slices.ContainsFunc(words, func(word string) bool { return !slices.Contains(has, word) }) {
				continue
			}
			observed := float64(m.Histogram.GetSampleCount())
			if slices.Contains(words, "sum") {
				observed = m.Histogram.GetSampleSum()
			}
			values = append(values, m.Counter.GetValue()+m.Gauge.GetValue()+observed)
		}
	}
	return values
}

func (c *testCluster) getTotal(selector string) (total float64) {
	c.T.Helper()
	for _, value := range c.getValues(selector) {
		total += value
	}
	return total
}

// waitForTotals waits until each selector has series, with the given total.
func (c *testCluster) waitForTotals(want map[string]float64) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "the metrics", func() error {
		for selector, total := range want {
			if got := c.getValues(selector); len(got) == 0 || c.getTotal(selector) != total {
				return fmt.Errorf("%s is %v, want a total of %v", selector, got, total)
			}
		}
		return nil
	})
}

func (c *testCluster) waitForNoSeries(selector string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, selector+" to go", func() bool { return len(c.getValues(selector)) == 0 })
}
