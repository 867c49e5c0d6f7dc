//go:build unix

package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/admin"
)

func TestTasksGetFireDateAndTimeZone(t *testing.T) {
	requests := make(chan string, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		requests <- r.Header.Get("Shardjob-Fire-Date") + " " + r.Header.Get("Shardjob-Time-Zone")
	}))
	t.Cleanup(server.Close)
	term, _ := startClusterRunner(t, fmt.Sprintf(`
jobs: [{name: script, time_zone: Asia/Shanghai, shell: 'printf "%%s" "$SHARDJOB_FIRE_DATE $SHARDJOB_TIME_ZONE" >date'}]
workflows:
  - {name: outer, time_zone: Asia/Shanghai, steps: [{name: call, workflow: inner}]}
  - {name: inner, steps: [{name: request, http: %q}]}`, server.URL))
	for _, job := range []string{"script", "outer"} {
		term.requireSuccess("trigger", job, "--fire-time", "2026-03-04T17:00:00Z", "--wait")
	}
	const want = "2026-03-05 Asia/Shanghai"
	if variables, headers := term.readFile("date"), <-requests; variables != want || headers != want {
		t.Errorf("got variables %q and headers %q, want %q", variables, headers, want)
	}
}

func TestTriggerRefusesParameterThatTaskCannotReceive(t *testing.T) {
	term, _ := startClusterRunner(t, `
jobs: [{name: script, shell: "true"}]
workflows:
  - {name: outer, steps: [{name: call, workflow: inner}]}
  - {name: inner, steps: [{name: request, http: "http://example.invalid"}]}`)
	term.requireExitCode(1, "trigger", "outer", "--parameter", strings.Repeat("x", 5000)).requireOutput("in a header", "4096")
	largest := strings.Repeat("x", 128<<10-len("SHARDJOB_PARAMETER=")-1)
	term.requireSuccess("trigger", "script", "--parameter", largest, "--wait")
	term.requireExitCode(1, "trigger", "script", "--parameter", largest+"x").requireOutput("SHARDJOB_PARAMETER")
}

func TestEnableReportsWhetherInstanceIsInService(t *testing.T) {
	term, _ := startClusterRunner(t, `jobs: [{name: script, shell: "true"}]`)
	instance := decodeJSON[[]admin.Instance](term.requireSuccess("instances", "--json"))[0]
	term.requireSuccess("disable", instance.ID)
	term.requireSuccess("enable", instance.ID).requireOutput(instance.ID + " is in service")
	term.requireSuccess("disable", instance.Host)
	term.requireSuccess("enable", instance.ID).requireOutput("still out of service", "shardjob enable "+instance.Host)
	term.requireSuccess("enable", instance.Host).requireOutput(instance.Host + " is in service")
}
