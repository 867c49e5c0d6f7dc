// Package monitoring has no code. Its directory holds a Grafana dashboard and Prometheus alert rules, with the tests
// that run them against a real cluster. docs/metrics.md explains both.
package monitoring
