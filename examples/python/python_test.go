// Package python_test runs the example of a Python job.
package python_test

import (
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task/shell"
)

func readFile(t *testing.T, path string) string {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// runScript runs one attempt of the job file's script, and returns the accounts that got a statement.
func runScript(t *testing.T, s *shardjob.Shard) (accounts []string) {
	_, script, _ := strings.Cut(readFile(t, "jobs.yaml"), "shell: ")
	var log strings.Builder
	s.SetLogger(slog.New(slog.NewTextHandler(&log, nil)))
	if err := (shell.Config{Script: script}).Handler()(t.Context(), s); err != nil {
		t.Fatalf("%v:\n%s", err, &log)
	}
	for _, match := range regexp.MustCompile(`statement for (\w+)`).FindAllStringSubmatch(log.String(), -1) {
		accounts = append(accounts, match[1])
	}
	return accounts
}

func TestItemsShareTheAccountsAndResume(t *testing.T) {
	testbed.RequireProgram(t, "python3")
	all := slices.Sorted(strings.FieldsSeq(readFile(t, "accounts.txt")))
	for item := range 3 {
		s := &shardjob.Shard{Job: "statements", Item: item, Count: 3, FireTime: time.Unix(1e9, 0)}
		want := slices.DeleteFunc(slices.Clone(all), func(account string) bool { return !s.Owns(account) })
		if got := runScript(t, s); !slices.Equal(got, want) || string(s.Output()) != strconv.Itoa(len(want)) {
			t.Errorf("item %d did %v with the output %q, and owns %v", item, got, s.Output(), want)
		}
		if err := s.SaveCheckpoint(t.Context(), []byte(want[0])); err != nil {
			t.Fatal(err)
		}
		if got := runScript(t, s); !slices.Equal(got, want[1:]) {
			t.Errorf("after %s, item %d did %v", want[0], item, got)
		}
		s.FireTime = s.FireTime.Add(time.Minute)
		if got := runScript(t, s); !slices.Equal(got, want) {
			t.Errorf("at the next fire, item %d did %v", item, got)
		}
	}
}
