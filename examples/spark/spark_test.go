// Package spark_test runs the example of a Spark job.
package spark_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task/shell"
)

func TestTotalsAreForTheDayBeforeTheFire(t *testing.T) {
	submit := testbed.RequireProgram(t, "spark-submit")
	testbed.RequireProgram(t, "java")
	file, err := os.ReadFile("jobs.yaml")
	if err != nil {
		t.Fatal(err)
	}
	_, script, _ := strings.Cut(string(file), "shell: >-")
	config := shell.Config{Script: strings.Join(strings.Fields(script), " "),
		Env: map[string]string{
			"PATH":              filepath.Dir(submit) + ":" + os.Getenv("PATH"), // the Python that has pyspark
			"SPARK_LOCAL_IP":    "127.0.0.1",
			"SPARK_LOCAL_DIRS":  t.TempDir(),
			"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC", // starts sooner
		}}
	s, log := &shardjob.Shard{Job: "totals", Count: 1, FireTime: time.Date(2027, 3, 4, 3, 0, 0, 0, time.UTC)}, testbed.NewLog(t)
	s.SetLogger(log.Logger)
	if err := config.Handler()(t.Context(), s); err != nil {
		t.Fatal(err)
	}
	if got := string(s.Output()); got != `{"acme": 1000, "globex": 700}` {
		t.Errorf("got %s", got)
	}
}
