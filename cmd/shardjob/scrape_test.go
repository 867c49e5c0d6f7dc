//go:build unix

package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestTheDocumentedScrapeConfigWorksWithAToken(t *testing.T) {
	t.Parallel()
	prometheus := testbed.RequireProgram(t, "prometheus")
	term := newTerminal(t, append(newClusterEnv(t), "SHARDJOB_HTTP_TOKEN_FILE=token")...)
	term.writeFile("token", "a-token-of-over-16-characters\n")
	term.writeFile("jobs.yaml", "jobs: [{name: a, shell: 'true'}]")
	runnerAddress, consoleAddress, prometheusAddress := testbed.ReserveAddr(t), testbed.ReserveAddr(t), testbed.ReserveAddr(t)
	term.startRunner("jobs.yaml", "--listen", runnerAddress)
	term.startProcess("console", "--listen", consoleAddress)

	manual, err := os.ReadFile("../../docs/metrics.md")
	if err != nil {
		t.Fatal(err)
	}
	rules, err := filepath.Abs("../../monitoring/alerts.yml")
	if err != nil {
		t.Fatal(err)
	}
	config := regexp.MustCompile("```yaml\n([^`]*scrape_configs[^`]*)```").FindSubmatch(manual)[1]
	term.writeFile("prometheus.yml", "global: {scrape_interval: 1s}\n"+strings.NewReplacer(
		"billing-1:8080", runnerAddress, "billing-2:8080", runnerAddress, "console:8080", consoleAddress,
		"alerts.yml", rules, "/etc/prometheus/shardjob-token", filepath.Join(term.home, "token"),
	).Replace(string(config)))
	testbed.StartProcess(t, exec.Command(prometheus, "--config.file="+filepath.Join(term.home, "prometheus.yml"),
		"--storage.tsdb.path="+t.TempDir(), "--web.listen-address="+prometheusAddress))

	testbed.WaitUntilNoError(t, "series from both targets", func() error {
		response, err := http.Get("http://" + prometheusAddress + "/api/v1/query?query=" + url.QueryEscape(`count by (instance) ({__name__=~"shardjob_.+"})`))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		var body struct{ Data struct{ Result []struct{} } }
		if err := json.NewDecoder(response.Body).Decode(&body); err != nil || len(body.Data.Result) == 2 {
			return err
		}
		return fmt.Errorf("got series from %d targets, want 2", len(body.Data.Result))
	})
}
