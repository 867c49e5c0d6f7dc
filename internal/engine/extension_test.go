package engine

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/registry"
)

// countingExtension counts the calls of its methods.
type countingExtension struct{ initCount, runCount int }

func (e *countingExtension) Init(host *Host) error {
	e.initCount++
	host.RegisterController(e)
	return nil
}

func (e *countingExtension) Run(ctx context.Context, _ election.Env) {
	e.runCount++
	<-ctx.Done()
}

func newTestHost(t *testing.T) *Host {
	reg, err := registry.New(clientv3.NewCtxClient(t.Context()), "test", 0)
	if err != nil {
		t.Fatal(err)
	}
	return New(Config{Registry: reg, Log: slog.New(slog.DiscardHandler)}).Host
}

func TestAnExtensionIsAttachedOnceAndItsControllerRunsInEachSession(t *testing.T) {
	host := newTestHost(t)
	host.env.Store(&election.Env{})
	synctest.Test(t, func(t *testing.T) {
		host.controllerAdded = make(chan struct{}, 1) // a bubble waits only for its own channels
		for sessionCount := 1; sessionCount <= 2; sessionCount++ {
			ctx, cancel := context.WithCancel(t.Context())
			go host.runControllers(ctx)
			synctest.Wait()
			got, err := Attach(host, &countingExtension{})
			synctest.Wait()
			if want := (countingExtension{initCount: 1, runCount: sessionCount}); err != nil || *got != want {
				t.Errorf("session %d: got %+v, %v; want %+v", sessionCount, *got, err, want)
			}
			cancel()
		}
	})
}

func TestAnExtensionWritesOnlyUnderItsOwnPrefix(t *testing.T) {
	host := newTestHost(t)
	prefix, write := host.RegisterPrefix("own/"), &etcdkv.Write{}
	write.Put(host.Registry.LedgerKey("job")+"page", "")
	if _, err := prefix.Apply(t.Context(), nil, "job", write); !strings.Contains(fmt.Sprint(err), "outside the extension's prefix") {
		t.Errorf("a write to the ledger returned %v, want a rejection", err)
	}
	for _, directory := range []string{"own/", "runs/", "permits/", "", "no-slash", "two/names/"} {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("RegisterPrefix(%q) did not panic", directory)
				}
			}()
			host.RegisterPrefix(directory)
		}()
	}
}
