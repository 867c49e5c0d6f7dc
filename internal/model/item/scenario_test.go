package item

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

var update = flag.Bool("update", false, "rewrite the scenarios' expected output")

// TestScenarios runs each file in testdata. Lines that start with ">" are commands, those with "#" are comments, and
// the rest is the expected output. Times are relative to the job's creation.
func TestScenarios(t *testing.T) {
	paths, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no scenarios: %v", err)
	}
	for _, path := range paths {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".txt"), func(t *testing.T) {
			t.Parallel()
			expected, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			if got := runScenario(t, string(expected)); *update {
				if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
					t.Fatal(err)
				}
			} else if got != string(expected) {
				t.Errorf("got\n%s\nwant\n%s", got, expected)
			}
		})
	}
}

func runScenario(t *testing.T, script string) string {
	var log strings.Builder
	var d *testDriver
	for line := range strings.Lines(script) {
		command, isCommand := strings.CutPrefix(strings.TrimSpace(line), "> ")
		if isCommand || line[0] == '#' || line[0] == '\n' {
			log.WriteString(line)
		}
		if verb, rest, _ := strings.Cut(command, " "); isCommand && verb == "job" {
			d = newTestDriver(t, rest)
			if d.log = &log; d.env.Timeline.Modes().HasSingleItemFires() {
				d.immediateResult = nil // the first run starts at once, before a "handlers" command could apply
			}
			d.acquire()
			d.stepUntilIdle()
		} else if isCommand {
			d.runCommand(verb, rest)
			d.stepUntilIdle()
		}
	}
	return log.String()
}

// resultsByName has no entry for "slow": such handlers run until a "return" command.
var resultsByName = map[string]*AttemptResult{
	"nil": {}, "error": {Status: Errored}, "permanent": {Status: Errored, Permanent: true}, "timeout": {Status: TimedOut},
	"later": {Status: Errored, RetryAfter: 7 * time.Second}, "yield": {Status: Yielded}, "skip": {Status: Skipped},
	"unstarted": {Status: Unstarted},
}

func (d *testDriver) runCommand(verb, rest string) {
	switch verb {
	case "wait":
		d.advanceTime(d.parseDuration(rest))
	case "jump": // a clock jump
		d.now = d.now.Add(d.parseDuration(rest))
		d.mergeConfig()
	case "set":
		key, value, _ := strings.Cut(rest, " ")
		d.setKey(key, value)
	case "deploy":
		d.setSpec(rest)
	case "next-count":
		d.startNextCount()
	case "restart":
		d.machine.Restart(d.running[0])
	case "return-newest":
		d.finishHandler(len(d.running)-1, *resultsByName[rest])
	case "member": // "local" or "absent"
		d.env.GetMember = func(int) (string, bool) { return "a", rest == "local" }
	case "begin-drain":
		d.env.Draining, d.assigned = true, false
	case "request":
		d.submit(d.parseRequest(strings.Fields(rest)))
	case "handlers":
		d.immediateResult = resultsByName[rest]
	case "return":
		d.finishOldest(*resultsByName[rest])
	case "save":
		d.machine.SaveCheckpoint(d.running[0], &record.Checkpoint{Data: []byte(rest), Fire: d.running[0].Fire, Request: d.running[0].Request})
	case "waiting":
		d.machine.Wait(d.running[0], rest)
	case "crash":
		d.machine = nil
	case "acquire":
		d.acquire()
	case "unassign":
		d.assigned = false
	case "fence":
		d.env.Cancel = Fence
	case "drain":
		d.env.Cancel = Drain
	case "refuse":
		d.rejectNextGuardedWrite = true
	case "requests":
		d.requestsLag = rest == "lag"
	case "limit":
		d.env.Limited = true
	case "admit":
		d.machine.Admit(d.queued[len(d.queued)-1])
	case "reject":
		d.machine.Reject(d.queued[len(d.queued)-1])
	case "checkpoint":
		d.logf("checkpoint %q", d.machine.Checkpoint().Data)
	case "drained":
		d.logf("%v", d.env.Timeline.Drained(&d.stored.Item))
	default:
		d.tb.Fatalf("unknown command %q", verb)
	}
}

func (d *testDriver) parseDuration(text string) time.Duration {
	duration, err := time.ParseDuration(text)
	if err != nil {
		d.tb.Fatal(err)
	}
	return duration
}

// parseRequest reads a kind, an id and settings such as fire=-5s.
func (d *testDriver) parseRequest(fields []string) record.Request {
	request := record.Request{Kind: record.Kind(fields[0]), ID: fields[1], Schedule: d.env.Active.Schedule}
	if request.Kind == record.KindTrigger {
		request.Fire = d.now
	}
	times := map[string]*record.Time{"fire": &request.Fire, "through": &request.Through, "at": &request.NotBefore}
	numbers := map[string]*int{"parallel": &request.Parallel, "priority": &request.Priority}
	for _, field := range fields[2:] {
		var err error
		switch name, value, _ := strings.Cut(field, "="); {
		case times[name] != nil:
			*times[name] = midnight.Add(d.parseDuration(value))
		case numbers[name] != nil:
			*numbers[name], err = strconv.Atoi(value)
		case name == "of":
			request.Of = value
		default:
			err = fmt.Errorf("unknown setting %q", name)
		}
		if err != nil {
			d.tb.Fatal(err)
		}
	}
	return request
}
