//go:build unix

package console

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/admin"
)

// offerEffect is what a command must do.
type offerEffect struct {
	isReadOnly bool
	// endsOpenRuns lets the blocked handlers return once the command has started.
	endsOpenRuns bool
	// isServer is set for a command that does not exit.
	isServer bool
	// isExpectedExit accepts an exit code other than 0, which reports an outcome and not an error.
	isExpectedExit func(o offer, code int) bool
	// check is polled until it returns nil.
	check func(s *offerSite, result offerResult) error
}

type offerResult struct {
	offer
	output             string
	successCountBefore int
}

// offerEffects is by prefix of the description. The longest one applies.
var offerEffects = map[string]offerEffect{
	"Show its settings":   expectOutput("job"),
	"Show its items":      expectOutput("ITEM"),
	"Show its steps":      expectOutput("STEP"),
	"Show its record":     expectOutput(`"host"`),
	"Show etcd's size":    expectOutput("DB SIZE"),
	"Print its keys":      expectOutput("config/job/paused"),
	"Print its output":    expectOutput("output of item"),
	"Print that fire's":   expectOutput("output of item"),
	"List its timers":     expectOutput("pending"),
	"List its failed":     expectOutput("the bank is closed"),
	"List etcd's members": expectOutput("started"),
	"List the departures": expectOutput("\nb "),
	"List the silences":   expectOutput("j*"),
	"List these entries":  expectOutput("silence"),
	"List the instances": {isReadOnly: true, check: func(s *offerSite, r offerResult) error {
		hasInstance := len(s.Must(s.Admin.Instances(s.Ctx))) > 0
		return check(!hasInstance || strings.Contains(r.output, "\na ") || strings.Contains(r.output, "live/a\n"), r.output)
	}},
	"List its older fires": {isReadOnly: true, check: func(s *offerSite, r offerResult) error {
		hasFire := len(s.Must(s.Admin.Fires(s.Ctx, "job", admin.Query{}))) > 0
		return check(!hasFire || strings.Contains(r.output, "FIRE") || strings.Contains(r.output, "/execution/"), r.output)
	}},

	"shardjob run": {isServer: true, check: func(s *offerSite, _ offerResult) error {
		job, err := s.Admin.Job(s.Ctx, "job")
		return errors.Join(err, check(job.Instances == 1, job))
	}},
	"Run it now":               {endsOpenRuns: true, check: checkNewSuccess},
	"Run the whole fire again": {check: checkNewSuccess},
	"Rerun its failed fire":    {check: checkNewSuccess},

	"Rerun what did not succeed":    {endsOpenRuns: true, check: checkCompletion},
	"Run the fire as a new request": {check: checkCompletion},
	"Backfill the skipped fires":    {check: checkCompletion},
	"Wait for the ":                 {endsOpenRuns: true, check: checkCompletion},
	"Continue it":                   {endsOpenRuns: true, check: checkCompletion},

	"Stop ":                {check: checkStop},
	"Restart its handlers": {check: checkStop},

	"Pause":                      expectJob(func(job admin.Job) bool { return job.Paused }),
	"Resume":                     expectJob(func(job admin.Job) bool { return !job.Paused }),
	"Undo the pause of all jobs": expectJob(func(job admin.Job) bool { return !job.Paused }),
	"Enable its disabled items":  expectJob(func(job admin.Job) bool { return len(job.Disabled) == 0 }),
	"Change its schedule":        expectJob(func(job admin.Job) bool { return slices.Contains(job.Overridden, "cron") && len(job.Refused) == 0 }),
	"Change its count":           expectJob(func(job admin.Job) bool { return slices.Contains(job.Overridden, "shards") && len(job.Refused) == 0 }),
	"Restore the code's cron":    expectJob(func(job admin.Job) bool { return job.Settings.Cron == yearly }),
	"Restore the code's shards":  expectJob(func(job admin.Job) bool { return job.Settings.Shards == 2 }),
	"Keep the count":             expectJob(func(job admin.Job) bool { return job.Count == 2 && len(job.Refused) == 0 }),
	"Remove the refused edit": expectJob(func(job admin.Job) bool {
		return len(job.Refused) == 0 && job.Paused && job.Settings.Cron == "0 0 2 2 *" && job.Settings.Shards == 3 && slices.Equal(job.Disabled, []int{1})
	}),

	"Pause it":  expectTimer(func(t admin.Timer, _ error) bool { return t.State == admin.TimerPaused }),
	"Resume it": expectTimer(func(t admin.Timer, _ error) bool { return t.State == admin.TimerPending }),
	"Delete it": {
		isExpectedExit: func(o offer, code int) bool { return o.listWords()[4] == "failed" && code == 6 }, // its handler has run
		check:          expectTimer(func(_ admin.Timer, err error) bool { return errors.Is(err, admin.ErrNoTimer) }).check,
	},

	"Take it out of service": {check: func(s *offerSite, _ offerResult) error { return checkDisabled(s, "a", "b") }},
	"Put b back in service":  {check: func(s *offerSite, _ offerResult) error { return checkDisabled(s) }},
	"Drain and stop it": {check: func(s *offerSite, _ offerResult) error {
		instances := s.Must(s.Admin.Instances(s.Ctx))
		return check(len(instances) == 0, instances)
	}},
	"Resize the pool":           expectPoolSize(5),
	"Restore its declared size": expectPoolSize(3),
	"End the silence": {check: func(s *offerSite, _ offerResult) error {
		silences := s.Must(s.Admin.Silences(s.Ctx))
		return check(len(silences) == 0, silences)
	}},
}

func check[T any](isExpected bool, actual T) error {
	if isExpected {
		return nil
	}
	return fmt.Errorf("unexpected: %+v", actual)
}

func expectOutput(part string) offerEffect {
	return offerEffect{isReadOnly: true, check: func(_ *offerSite, r offerResult) error { return checkContainsAll(r.output, []string{part}) }}
}

// expectJob is for a command that edits the job that it names.
func expectJob(isExpected func(admin.Job) bool) offerEffect {
	return offerEffect{check: func(s *offerSite, _ offerResult) error {
		job := s.Must(s.Admin.Job(s.Ctx, "job"))
		return check(isExpected(job), job)
	}}
}

func expectTimer(isExpected func(admin.Timer, error) bool) offerEffect {
	return offerEffect{check: func(s *offerSite, r offerResult) error {
		t, err := s.Admin.Timer(s.Ctx, "job", r.listWords()[4])
		return check(isExpected(t, err), t)
	}}
}

func expectPoolSize(size int) offerEffect {
	return offerEffect{check: func(s *offerSite, _ offerResult) error {
		pools := s.Must(s.Admin.Pools(s.Ctx))
		return check(pools[0].Size == size && len(pools[0].Refused) == 0, pools)
	}}
}

func checkDisabled(s *offerSite, names ...string) error {
	disabled := s.Must(s.Admin.Disabled(s.Ctx))
	return check(slices.Equal(disabled, names), disabled)
}

func checkNewSuccess(s *offerSite, r offerResult) error {
	return check(s.countSuccesses() > r.successCountBefore, "no handler has succeeded since")
}

// checkCompletion requires that the missing work is done, that no work was done twice, and that the pages then show no
// problem and offer no way to repeat it.
func checkCompletion(s *offerSite, r offerResult) error {
	for _, job := range s.Must(s.Admin.Jobs(s.Ctx)) {
		if len(job.Requests) > 0 {
			return fmt.Errorf("job %q has the open requests %v", job.Name, job.Requests)
		}
	}
	_, body := s.getSite().get("api/jobs")
	err := errors.Join(checkNewSuccess(s, r), checkContainsAll(body, []string{`"troubled":0`}))
	for _, o := range s.crawl() {
		if o.description == r.description || strings.HasPrefix(o.description, "Rerun") || strings.HasPrefix(o.description, "Backfill") {
			err = errors.Join(err, fmt.Errorf("%s still offers %s", o.path, o.line))
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for run, count := range s.successes {
		if count > 1 {
			s.T.Fatalf("%s has succeeded %d times", run, count)
		}
	}
	return err
}

func checkStop(s *offerSite, _ offerResult) error {
	for _, name := range s.Must(s.Admin.JobNames(s.Ctx)) {
		if len(s.Must(s.Admin.Runs(s.Ctx, name, admin.Query{States: []admin.State{admin.Stopped}}))) > 0 {
			return nil
		}
	}
	return errors.New("no run was stopped")
}
