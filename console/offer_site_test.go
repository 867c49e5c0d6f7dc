//go:build unix

package console

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/shardjobtest"
)

// offerSite is one copy of an offerState.
type offerSite struct {
	*cluster.Cluster
	state offerState
	home  string
	site  *site

	// isFixed is set before a command runs. It makes failUntilFixed succeed.
	isFixed atomic.Bool
	// While isBlocking is set, handlers wait for gate.
	isBlocking atomic.Bool
	gate       cluster.Gate

	mu        sync.Mutex
	successes map[string]int // by job, fire time, item and count
}

func newOfferSite(t *testing.T, state offerState) *offerSite {
	s := &offerSite{Cluster: cluster.New(t), state: state, home: t.TempDir(), successes: map[string]int{}}
	s.gate = s.NewGate()
	state.build(s)
	return s
}

// getSite starts the console at its first call, so that its first snapshot has the whole state.
func (s *offerSite) getSite() *site {
	if s.site == nil {
		s.site = serveCluster(s.T, s.Cluster)
	}
	return s.site
}

func (s *offerSite) succeed(ctx context.Context, shard *shardjob.Shard) error {
	writeLog(ctx, shard, "output of item %d", shard.Item)
	if s.isBlocking.Load() {
		if err := s.gate.Wait(ctx, shard); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.successes[fmt.Sprint(shard.Job, " ", shard.FireTime, " ", shard.Item, "/", shard.Count)]++
	return nil
}

// failUntilFixed fails the last item.
func (s *offerSite) failUntilFixed(ctx context.Context, shard *shardjob.Shard) error {
	if shard.Item == shard.Count-1 && !s.isFixed.Load() {
		writeLog(ctx, shard, "output of item %d", shard.Item)
		return errors.New("the bank is closed")
	}
	return s.succeed(ctx, shard)
}

// countSuccesses counts the handlers that have succeeded.
func (s *offerSite) countSuccesses() (count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.successes {
		count += n
	}
	return count
}

// start runs the instance "a", without logs, and waits until it holds jobs.
func (s *offerSite) start(jobs ...shardjob.Job) *shardjobtest.Instance {
	return s.startWith(newConfig("a"), jobs...)
}

func (s *offerSite) startWith(config shardjob.Config, jobs ...shardjob.Job) *shardjobtest.Instance {
	instance := s.Start(config, jobs...)
	for _, job := range jobs {
		s.WaitForHolders(job.Name, config.InstanceID)
	}
	return instance
}

// startYearsAgo registers jobs years ago and stops, so that the next instance finds their yearly fires due.
func (s *offerSite) startYearsAgo(years int, register func() *shardjobtest.Instance) {
	s.ClockOffset.Store(int64(time.Until(time.Now().AddDate(-years, 0, 0))))
	s.RequireNoError(register().Stop())
	s.ClockOffset.Store(0)
}

// waitForFires waits until job has count fires in one of states.
func (s *offerSite) waitForFires(job string, count int, states ...admin.State) (fires []admin.Fire) {
	s.waitUntil(fmt.Sprint(count, " fires of ", job, " in ", states), func() bool {
		fires, _ = s.Admin.Fires(s.Ctx, job, admin.Query{States: states})
		return len(fires) >= count
	})
	return fires
}

func (s *offerSite) waitUntil(description string, condition func() bool) {
	s.T.Helper()
	testbed.WaitUntil(s.T, description, condition)
}

// refuseEdit puts value, and waits until it is refused.
func (s *offerSite) refuseEdit(key, value string) {
	s.PutConfig("job", key, value)
	s.WaitForJob("job", func(job admin.Job) bool {
		return job.State != admin.JobChanging && slices.ContainsFunc(job.Refused, func(r admin.Refusal) bool { return r.Key == key })
	})
}
