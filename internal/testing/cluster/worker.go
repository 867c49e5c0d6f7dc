package cluster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/testing/journal"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// WorkerConfig configures a Worker.
type WorkerConfig struct {
	// ID is the instance id. Empty: the worker's Name.
	ID string
	// Slots is the instance's Config.MaxConcurrent, which journal.Check verifies.
	Slots int
	// Proxied puts a proxy between the worker and each etcd endpoint.
	Proxied bool
	// NewCommand returns the command that runs an instance with w.ID on w.Endpoints.
	NewCommand func(w *Worker) *exec.Cmd
	// ReadEvents returns the worker's journal so far. Nil: it has none.
	ReadEvents func(w *Worker) []journal.Event
}

// Worker is an instance in a child process. It remembers the signals that it was sent, for its journal.
type Worker struct {
	*testbed.Process
	// Name is unique in the cluster, even if a replacement has the same ID.
	Name, ID  string
	Slots     int
	Endpoints []string
	Proxies   []*testbed.Proxy
	// Killed is set by Kill, or by the test when it expects a crash. IsStopping is set by Drain, or by the test when it
	// stops the instance in another way.
	Killed     time.Time
	IsStopping bool

	cluster *Cluster
	config  WorkerConfig
	freezes []journal.Interval
}

// StartWorker starts a process, and does not wait until it has joined.
func (c *Cluster) StartWorker(config WorkerConfig) *Worker {
	c.T.Helper()
	name := fmt.Sprintf("w%03d", len(c.Workers))
	w := &Worker{Name: name, ID: cmp.Or(config.ID, name), Slots: config.Slots, cluster: c, config: config}
	for _, endpoint := range c.ClientConfig.Endpoints {
		if config.Proxied {
			proxy := testbed.NewProxy(c.T, endpoint)
			w.Proxies, endpoint = append(w.Proxies, proxy), proxy.Addr()
		}
		w.Endpoints = append(w.Endpoints, endpoint)
	}
	w.Process = testbed.StartProcess(c.T, config.NewCommand(w))
	c.Workers = append(c.Workers, w)
	return w
}

// FindWorker returns the newest worker with the instance id.
func (c *Cluster) FindWorker(id string) *Worker {
	c.T.Helper()
	for _, w := range slices.Backward(c.Workers) {
		if w.ID == id {
			return w
		}
	}
	c.T.Fatalf("no worker has the instance id %q", id)
	return nil
}

// ListLiveWorkers returns the workers that have not exited and are not stopping.
func (c *Cluster) ListLiveWorkers() []*Worker {
	return slices.DeleteFunc(slices.Clone(c.Workers), func(w *Worker) bool { return w.IsStopping || w.Exited() })
}

// StopWorkers drains the workers with the instance ids sequentially, and requires exit code 0.
func (c *Cluster) StopWorkers(ids ...string) {
	c.T.Helper()
	for _, id := range ids {
		w := c.FindWorker(id)
		w.Drain()
		if exitCode := w.Wait(); exitCode != 0 {
			c.T.Fatalf("worker %s has exit code %d, want 0", id, exitCode)
		}
	}
}

// Drain sends SIGTERM and does not wait.
func (w *Worker) Drain() {
	w.IsStopping = true
	w.Terminate()
}

// Kill sends SIGKILL and waits until the process has exited.
func (w *Worker) Kill() {
	w.cluster.T.Helper()
	w.Killed = time.Now()
	w.Process.Kill()
}

// Freeze sends SIGSTOP, and returns a function that sends SIGCONT.
func (w *Worker) Freeze() (thaw func()) {
	i := len(w.freezes)
	w.freezes = append(w.freezes, journal.Interval{From: time.Now()})
	w.Process.Freeze()
	return func() {
		w.Thaw()
		w.freezes[i].To = time.Now()
	}
}

// ReadJournal returns what the worker has recorded so far. It needs WorkerConfig.ReadEvents.
func (w *Worker) ReadJournal() *journal.Process {
	w.cluster.T.Helper()
	p := &journal.Process{Name: w.Name, Slots: w.Slots, Stalls: slices.Clone(w.freezes), Killed: w.Killed}
	w.cluster.RequireNoError(p.Replay(w.config.ReadEvents(w)))
	return p
}

// DecodeStdout decodes each complete line that the worker has printed as JSON.
func (w *Worker) DecodeStdout[T any]() (values []T) {
	w.cluster.T.Helper()
	for line := range strings.Lines(w.Stdout()) {
		if strings.HasSuffix(line, "\n") {
			var value T
			w.cluster.RequireNoError(json.Unmarshal([]byte(line), &value))
			values = append(values, value)
		}
	}
	return values
}
