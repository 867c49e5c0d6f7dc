package monitoring_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/console"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestPromtoolPassesTheRules(t *testing.T) {
	t.Parallel()
	promtool := testbed.RequireProgram(t, "promtool")
	testbed.RunProcess(t, exec.Command(promtool, "check", "rules", "--lint-fatal", "alerts.yml"))
	testbed.RunProcess(t, exec.Command(promtool, "test", "rules", "alerts_test.yml"))
	tests, docs := readFile(t, "alerts_test.yml"), readFile(t, "../docs/metrics.md")
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readFile(t, "alerts.yml"), -1) {
		if !strings.Contains(tests, "alertname: "+alert[1]+"\n") || !strings.Contains(docs, "`"+alert[1]+"`") {
			t.Errorf("%s is not in the manual, or no test makes it fire", alert[1])
		}
	}
}

func TestPrometheusAlertsWhenAllInstancesAreDown(t *testing.T) {
	program := testbed.RequireProgram(t, "prometheus")
	c := newTestCluster(t)
	failing := newMixedJob()
	failing.Cron = cluster.EverySecond
	in := c.Start(shardjob.Config{LeaseTTL: cluster.ShortTTL}, failing,
		shardjob.Job{Name: "tick", Cron: cluster.EverySecond, Shards: 3, Handler: cluster.Succeed},
		shardjob.Job{Name: "yearly", Cron: "@yearly", Deadline: "1h", Handler: cluster.Succeed},
		shardjob.Job{Name: "paused", Cron: cluster.EverySecond, Handler: cluster.Succeed},
		shardjob.Job{Name: "manual", PauseAfterFailures: 1, Handler: cluster.Succeed})
	c.RequireNoError(c.Admin.Pause(t.Context(), "paused"))
	p := startPrometheus(t, program, c.registry, startConsole(c))

	rules := p.getRules()
	for _, q := range readDashboardQueries(t, c.Namespace) {
		testbed.WaitUntilNoError(t, "data for the dashboard", func() error { return p.checkQuery(q) })
		p.checkSelectors(q.Expr)
	}
	for _, expr := range rules {
		p.checkSelectors(expr)
	}
	p.checkExported()
	p.waitForJobs(rules["ShardjobLastFireFailed"], "mixed")
	p.waitForJobs(rules["ShardjobJobOverdue"])

	in.Crash()
	p.waitForJobs(rules["ShardjobNoInstances"], "")
	p.waitForJobs(rules["ShardjobItemsUnheld"], "manual", "mixed", "tick", "yearly")
	p.waitForJobs(rules["ShardjobJobOverdue"], "mixed", "tick")
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func startConsole(c *testCluster) *prometheus.Registry {
	web, err := console.New(console.Config{Etcd: c.Etcd, Namespaces: []string{c.Namespace}})
	c.RequireNoError(err)
	done := make(chan struct{})
	go func() { defer close(done); web.Run(c.T.Context()) }()
	c.T.Cleanup(func() { <-done })
	registry := prometheus.NewPedanticRegistry()
	c.RequireNoError(registry.Register(web.Collector()))
	return registry
}

// query is one of the dashboard's.
type query struct{ Expr, LegendFormat string }

// readDashboardQueries returns the queries of the panels and the variables, as Grafana would send them.
func readDashboardQueries(t *testing.T, namespace string) (queries []query) {
	var dashboard struct {
		Panels     []struct{ Targets []query }
		Templating struct {
			List []struct{ Type, Query string }
		}
	}
	text := strings.NewReplacer("$namespace", namespace, "$job_name", ".*", "$__rate_interval", "1m").Replace(readFile(t, "dashboard.json"))
	if err := json.Unmarshal([]byte(text), &dashboard); err != nil {
		t.Fatal(err)
	}
	for _, panel := range dashboard.Panels {
		queries = append(queries, panel.Targets...)
	}
	for _, variable := range dashboard.Templating.List {
		if parts := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).FindStringSubmatch(variable.Query); parts != nil {
			queries = append(queries, query{parts[1], "{{" + parts[2] + "}}"})
		} else if variable.Type == "query" {
			t.Errorf("the test cannot read the variable %q", variable.Query)
		}
	}
	if want := strings.Count(text, `"expr"`) + strings.Count(text, "label_values"); len(queries) != want || want == 0 {
		t.Fatalf("found %d of the dashboard's %d queries", len(queries), want)
	}
	return queries
}

// prometheusServer is a real Prometheus process.
type prometheusServer struct {
	t    *testing.T
	addr string
}

func startPrometheus(t *testing.T, program string, registries ...*prometheus.Registry) prometheusServer {
	var targets []string
	for _, registry := range registries {
		target := httptest.NewServer(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
		t.Cleanup(target.Close)
		targets = append(targets, target.Listener.Addr().String())
	}
	rules, err := filepath.Abs("alerts.yml")
	if err != nil {
		t.Fatal(err)
	}
	config := fmt.Sprintf(`global: {scrape_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: shardjob, honor_labels: true, static_configs: [{targets: ["%s"]}]}]
`, rules, strings.Join(targets, `", "`))
	p, dir := prometheusServer{t, testbed.ReserveAddr(t)}, t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	testbed.StartProcess(t, exec.Command(program,
		"--config.file="+filepath.Join(dir, "prometheus.yml"), "--storage.tsdb.path="+filepath.Join(dir, "data"), "--web.listen-address="+p.addr))
	testbed.WaitUntilNoError(t, "Prometheus to scrape", func() error {
		return p.checkQuery(query{Expr: fmt.Sprint("sum(up) == ", len(targets))})
	})
	return p
}

// responseData has the fields of the API responses that the test reads.
type responseData struct {
	Result []struct{ Metric map[string]string }
	Groups []struct {
		Rules []struct{ Name, Query string }
	}
}

func (p prometheusServer) get(path string) (responseData, error) {
	var result struct {
		Data  responseData
		Error string
	}
	ctx, cancel := context.WithTimeout(p.t.Context(), 10*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+p.addr+"/api/v1/"+path, nil)
	if err != nil {
		return result.Data, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return result.Data, err
	}
	defer response.Body.Close()
	if err = json.NewDecoder(response.Body).Decode(&result); err == nil && result.Error != "" {
		p.t.Fatalf("%s: %s", path, result.Error)
	}
	return result.Data, err
}

// queryLabels returns one label of each series of expr, sorted.
func (p prometheusServer) queryLabels(expr, label string) (values []string, err error) {
	result, err := p.get("query?query=" + url.QueryEscape(expr))
	for _, series := range result.Result {
		values = append(values, series.Metric[label])
	}
	slices.Sort(values)
	return values, err
}

// getRules returns each alert's expression, as Prometheus has parsed it.
func (p prometheusServer) getRules() map[string]string {
	result, err := p.get("rules")
	rules := map[string]string{}
	for _, group := range result.Groups {
		for _, rule := range group.Rules {
			rules[rule.Name] = rule.Query
		}
	}
	if want := strings.Count(readFile(p.t, "alerts.yml"), "- alert:"); err != nil || len(rules) != want {
		p.t.Fatalf("Prometheus has %d of %d rules: %v", len(rules), want, err)
	}
	return rules
}

var (
	legendLabel  = regexp.MustCompile(`\{\{(\w+)\}\}`)
	selector     = regexp.MustCompile(`(shardjob_\w+)(\{[^}]*\})?`)
	labelMatcher = regexp.MustCompile(`(\w+)=~?"([\w|]+)"`)
)

// checkQuery returns nil if q has data, with the labels that its legend names.
func (p prometheusServer) checkQuery(q query) error {
	if values, err := p.queryLabels(q.Expr, ""); len(values) == 0 {
		return cmp.Or(err, fmt.Errorf("%s has no data", q.Expr))
	}
	for _, label := range legendLabel.FindAllStringSubmatch(q.LegendFormat, -1) {
		if values, err := p.queryLabels(q.Expr, label[1]); err != nil || slices.Contains(values, "") {
			return cmp.Or(err, fmt.Errorf("%s lacks the label %s", q.Expr, label[1]))
		}
	}
	return nil
}

// checkSelectors makes sure that each metric in an expression exists, with each label value that it names.
func (p prometheusServer) checkSelectors(expr string) {
	for _, found := range selector.FindAllStringSubmatch(expr, -1) {
		expected := []string{found[0]}
		for _, matcher := range labelMatcher.FindAllStringSubmatch(found[2], -1) {
			for value := range strings.SplitSeq(matcher[2], "|") {
				expected = append(expected, fmt.Sprintf("%s{%s=%q}", found[1], matcher[1], value))
			}
		}
		for _, series := range expected {
			testbed.WaitUntilNoError(p.t, "a series of "+expr, func() error { return p.checkQuery(query{series, "{{namespace}}"}) })
		}
	}
}

// checkExported makes sure that each metric is documented, and has no label that is reserved or unbounded.
func (p prometheusServer) checkExported() {
	result, err := p.get("query?query=" + url.QueryEscape(`{__name__=~"shardjob_.*"}`))
	if err != nil || len(result.Result) == 0 {
		p.t.Fatalf("no series: %v", err)
	}
	docs, suffix := readFile(p.t, "../docs/metrics.md"), regexp.MustCompile(`_(bucket|sum|count)$`)
	allowed := []string{"__name__", "job", "instance", "le", "namespace", "instance_id", "job_name", "outcome", "reason", "state"}
	for _, series := range result.Result {
		if name := suffix.ReplaceAllString(series.Metric["__name__"], ""); !strings.Contains(docs, "`"+name+"`") {
			p.t.Fatalf("the manual lacks %s", name)
		}
		for label := range series.Metric {
			if !slices.Contains(allowed, label) || series.Metric["job"] != "shardjob" || !strings.HasPrefix(series.Metric["instance"], "127.0.0.1:") {
				p.t.Fatalf("%v has a label that it should not", series.Metric)
			}
		}
	}
}

// waitForJobs waits until expr has one series for each of jobs, and no other.
func (p prometheusServer) waitForJobs(expr string, jobs ...string) {
	p.t.Helper()
	testbed.WaitUntilNoError(p.t, "an alert's expression", func() error {
		got, err := p.queryLabels(expr, "job_name")
		if err == nil && !slices.Equal(got, jobs) {
			err = fmt.Errorf("%s matches the jobs %q, want %q", expr, got, jobs)
		}
		return err
	})
}
