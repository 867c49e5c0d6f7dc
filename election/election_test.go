package election_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

var errController = errors.New("the controller failed")

// testCandidate campaigns with itself as its only controller, which reports errController.
type testCandidate struct {
	session *registry.Session
	stop    func()

	mu       sync.Mutex
	term     *registry.Term // nil while Run is not running
	reported map[string]error
}

func startCandidate(t *testing.T, reg *registry.Registry, id string) *testCandidate {
	session, err := reg.Grant(t.Context(), id, time.Hour)
	if err != nil {
		t.Fatal(err)
	}
	c := &testCandidate{session: session, reported: map[string]error{}}
	env := election.Env{Session: session, Log: slog.New(slog.DiscardHandler), NewReporter: func(component string) func(error) {
		return func(err error) {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.reported[component] = err
		}
	}}
	c.stop = background.Start(t.Context(), func(ctx context.Context) { election.Campaign(ctx, env, c) })
	t.Cleanup(c.stop)
	synctest.Wait()
	return c
}

func (c *testCandidate) Run(ctx context.Context, env election.Env) {
	setTerm := func(term *registry.Term) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.term = term
	}
	setTerm(env.Term)
	defer setTerm(nil)
	env.NewReporter("controller")(errController)
	<-ctx.Done()
}

func (c *testCandidate) getState() (*registry.Term, error) {
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.term, c.reported["controller"]
}

func newRegistry(t *testing.T) *registry.Registry {
	reg, err := registry.New(memetcd.NewClient(t), "test", 0)
	if err != nil {
		t.Fatal(err)
	}
	return reg
}

func TestTheEndOfATermStopsAndFencesItsControllers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reg := newRegistry(t)
		first, second := startCandidate(t, reg, "first"), startCandidate(t, reg, "second")
		oldTerm, err := first.getState()
		if secondTerm, _ := second.getState(); oldTerm == nil || secondTerm != nil || !errors.Is(err, errController) {
			t.Fatalf("got terms %v and %v with error %v, want only the first candidate's controller to run", oldTerm, secondTerm, err)
		}

		if _, err := reg.KV.Etcd.Delete(t.Context(), fmt.Sprintf("%s%x", reg.Prefixes.Leader, first.session.Lease)); err != nil {
			t.Fatal(err)
		}
		if term, err := first.getState(); term != nil || err != nil {
			t.Errorf("the former leader has term %v and error %v, want neither", term, err)
		}
		newTerm, _ := second.getState()
		if newTerm == nil {
			t.Fatal("the second candidate's controller is not running")
		}

		for term, want := range map[*registry.Term]error{oldTerm: etcdkv.ErrFenced, newTerm: nil} {
			write := &etcdkv.Write{}
			write.Put(reg.Prefixes.Namespace+"key", "value")
			if _, _, err := term.Apply(t.Context(), write); !errors.Is(err, want) {
				t.Errorf("Apply returned %v, want %v", err, want)
			}
		}
	})
}

func TestTheEndOfASessionDoesNotResolveControllerErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leader := startCandidate(t, newRegistry(t), "leader")
		leader.stop()
		if term, err := leader.getState(); term != nil || !errors.Is(err, errController) {
			t.Errorf("got term %v and error %v, want no term and %v", term, err, errController)
		}
	})
}
