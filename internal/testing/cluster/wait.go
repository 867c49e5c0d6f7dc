package cluster

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// SendTrigger triggers job. Unlike Trigger, it does not wait for the outcome.
func (c *Cluster) SendTrigger(job string, options admin.TriggerOptions) admin.Request {
	c.T.Helper()
	return c.Must(c.Admin.Trigger(c.T.Context(), job, options))
}

// WaitForOutcome returns the outcome of request, whatever its state.
func (c *Cluster) WaitForOutcome(request admin.Request) admin.Outcome {
	c.T.Helper()
	ctx, cancel := context.WithTimeout(c.T.Context(), callTimeout)
	defer cancel()
	return c.Must(c.Admin.Wait(ctx, request.Job, request.ID))
}

// RequireOutcome returns the outcome of request, and fails the test unless its state is want.
func (c *Cluster) RequireOutcome(request admin.Request, want admin.State) admin.Outcome {
	c.T.Helper()
	outcome := c.WaitForOutcome(request)
	if outcome.State != want {
		c.T.Fatalf("got the outcome %+v, want state %s", outcome, want)
	}
	return outcome
}

// WaitForJob waits until job is stored and condition is true for it, and returns it.
func (c *Cluster) WaitForJob(job string, condition func(admin.Job) bool) (stored admin.Job) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "the state of job "+job, func() (err error) {
		if stored, err = c.Admin.Job(c.T.Context(), job); err == nil && !condition(stored) {
			err = fmt.Errorf("got %+v", stored)
		}
		return err
	})
	return stored
}

// WaitForInstance waits until the instance id is live and condition is true for it.
func (c *Cluster) WaitForInstance(id string, condition func(admin.Instance) bool) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "the state of instance "+id, func() error {
		instances, err := c.Admin.Instances(c.T.Context())
		if err == nil && !slices.ContainsFunc(instances, func(in admin.Instance) bool { return in.ID == id && condition(in) }) {
			err = fmt.Errorf("got %+v", instances)
		}
		return err
	})
}

// WaitForHolders waits until every item of job is held by its assigned instance, and the holders are exactly ids.
func (c *Cluster) WaitForHolders(job string, ids ...string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, fmt.Sprintf("%s to be held by %v", job, ids), func() bool {
		holders := map[string]bool{}
		for _, item := range c.Must(c.Admin.Items(c.T.Context(), job)) {
			if item.Holder != item.Assigned {
				return false
			}
			holders[item.Holder] = true
		}
		return slices.Equal(slices.Sorted(maps.Keys(holders)), slices.Sorted(slices.Values(ids)))
	})
}

// WaitForRuns waits until query matches at least n runs of job, and returns them.
func (c *Cluster) WaitForRuns(job string, query admin.Query, n int) (runs []admin.Run) {
	c.T.Helper()
	testbed.WaitUntil(c.T, fmt.Sprintf("%d runs of %s that match %+v", n, job, query), func() bool {
		runs = c.Must(c.Admin.Runs(c.T.Context(), job, query))
		return len(runs) >= n
	})
	return runs
}

// ReadLedger returns every run of job.
func (c *Cluster) ReadLedger(job string) (runs []admin.Run) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, "a read of the ledger of "+job, func() (err error) {
		// T.Context has ended if this is a cleanup, and a long ledger takes longer than RetryCall allows.
		ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
		defer cancel()
		runs, err = c.Admin.Runs(ctx, job, admin.Query{Limit: math.MaxInt32})
		return err
	})
	return runs
}

// WaitForFollower waits until the namespace's follower name has stored a position.
func (c *Cluster) WaitForFollower(name string) {
	c.T.Helper()
	testbed.WaitUntil(c.T, "the position of follower "+name, func() bool { return c.GetKeys("followers/"+name).Count > 0 })
}

// WaitForError waits until check, such as Scheduler.Health, returns an error that contains all substrings.
func (c *Cluster) WaitForError(check func() error, substrings ...string) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, fmt.Sprintf("an error with %q", substrings), func() error {
		err := check()
		if err == nil || slices.ContainsFunc(substrings, func(s string) bool { return !strings.Contains(err.Error(), s) }) {
			return fmt.Errorf("got %q", fmt.Sprint(err))
		}
		return nil
	})
}

// WaitForAttempts waits until at least n attempts of job have started, and returns them. An empty job matches all.
func (c *Cluster) WaitForAttempts(job string, n int) journal.Attempts {
	c.T.Helper()
	return c.WaitForMatches(fmt.Sprintf("%d attempts of %q", n, job), n, func(a *journal.Attempt) bool { return job == "" || a.Job == job })
}

// WaitForMatches waits until at least n attempts match, and returns them.
func (c *Cluster) WaitForMatches(description string, n int, match func(*journal.Attempt) bool) (matches journal.Attempts) {
	c.T.Helper()
	testbed.WaitUntil(c.T, description, func() bool {
		matches = c.Attempts().Filter(match)
		return len(matches) >= n
	})
	return matches
}

// WaitForFires waits until all items have started n scheduled fires of job that are in the future now.
func (c *Cluster) WaitForFires(job string, n int) {
	c.T.Helper()
	now := c.Now()
	testbed.WaitUntil(c.T, fmt.Sprintf("%d more fires of %s", n, job), func() bool {
		return len(c.Attempts().ForJob(job).FiredAfter(now).GetCompleteFires()) >= n
	})
}

// WaitForItemCounts waits for a future fire of job in which each instance runs the number of items in want. It returns
// the instance of each item.
func (c *Cluster) WaitForItemCounts(job string, want map[string]int) (holders map[int]string) {
	c.T.Helper()
	now := c.Now()
	testbed.WaitUntilNoError(c.T, "the distribution of the items of "+job, func() error {
		attempts := c.Attempts().ForJob(job).FiredAfter(now)
		if got := attempts.GetItemCounts(); !maps.Equal(got, want) {
			return fmt.Errorf("got the item counts %v, want %v", got, want)
		}
		holders = attempts.GetHolders()
		return nil
	})
	return holders
}
