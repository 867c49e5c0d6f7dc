package testbed

import (
	"bufio"
	"net/http"
	"strconv"
	"strings"
)

// ReadMetrics returns the member's Prometheus metrics, by name and labels. The cluster must not use TLS.
func (m *Member) ReadMetrics() map[string]float64 {
	t := m.cluster.t
	t.Helper()
	resp, err := http.Get("http://" + m.Endpoint + "/metrics")
	requireNoError(t, "read the metrics", err)
	defer resp.Body.Close()
	metrics := map[string]float64{}
	for lines := bufio.NewScanner(resp.Body); lines.Scan(); {
		name, value, _ := strings.Cut(lines.Text(), " ")
		metrics[name], _ = strconv.ParseFloat(value, 64) // comment lines do not parse
	}
	return metrics
}
