package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func postIncrement(ctx context.Context, address, key string) (state counterState, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+"/counters/"+key, nil)
	if err != nil {
		return state, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return state, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		return state, fmt.Errorf("%s: %s (%w)", response.Status, body, err)
	}
	err = json.Unmarshal(body, &state)
	return state, err
}

// trafficChecker increments keys sequentially through one process, and checks each response against the last.
type trafficChecker struct {
	t       *testing.T
	address string

	mu       sync.Mutex
	last     map[string]counterState
	failures map[string]int64 // since the key's last response; each may have been applied
}

func (c *trafficChecker) sendRound(ctx context.Context) {
	for index := range 100 {
		key := "tenant-" + strconv.Itoa(index)
		state, err := postIncrement(ctx, c.address, key)
		c.mu.Lock()
		last, minValue := c.last[key], int64(1)
		if state.Token == last.Token && state.Run == last.Run {
			minValue = last.Value + 1
		}
		if err != nil {
			c.failures[key]++
		} else {
			if state.Token < last.Token || state.Value < minValue || state.Value > minValue+c.failures[key] {
				c.t.Errorf("%s: the response %+v follows %+v and %d failed requests", key, state, last, c.failures[key])
			}
			c.last[key], c.failures[key] = state, 0
		}
		c.mu.Unlock()
	}
}

func (c *trafficChecker) waitForInstances(ids ...string) {
	testbed.WaitUntilNoError(c.t, "responses from the expected instances", func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		keyCounts, matchCount := map[string]int{}, 0
		for _, state := range c.last {
			keyCounts[state.Instance]++
		}
		for _, id := range ids {
			if matchCount += keyCounts[id]; keyCounts[id] == 0 {
				return fmt.Errorf("%s has served no key: %v", id, keyCounts)
			}
		}
		if matchCount != 100 {
			return fmt.Errorf("the keys by instance are %v, expected only %v", keyCounts, ids)
		}
		return nil
	})
}

func TestEachKeyHasOneCounterThroughJoinsDrainsAndCrashes(t *testing.T) {
	c := cluster.New(t)
	program := testbed.BuildProgram(t, "github.com/shardjob/shardjob/examples/counter")
	startWorker := func(id string) (address string) {
		address = testbed.ReserveAddr(t)
		c.StartWorker(cluster.WorkerConfig{ID: id, NewCommand: func(w *cluster.Worker) *exec.Cmd {
			return exec.Command(program, "-endpoints", w.Endpoints[0], "-namespace", c.Admin.Namespace(), "-id", id, "-listen", address, "-lease", "3s")
		}})
		return address
	}
	traffic := &trafficChecker{t: t, address: startWorker("a"), last: map[string]counterState{}, failures: map[string]int64{}}
	c.Must(c.Must(c.Admin.NewRouter(c.Ctx, jobName)).Wait(c.Ctx, "tenant-0"))
	c.RunInBackground(func(ctx context.Context) error {
		for ctx.Err() == nil {
			traffic.sendRound(ctx)
			backoff.Sleep(ctx, 100*time.Millisecond)
		}
		return nil
	})
	traffic.waitForInstances("a")

	startWorker("b")
	startWorker("c")
	traffic.waitForInstances("a", "b", "c")
	c.FindWorker("b").Kill()
	traffic.waitForInstances("a", "c")
	c.StopWorkers("c")
	traffic.waitForInstances("a")
}
