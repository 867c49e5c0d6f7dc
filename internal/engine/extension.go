package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// Extension is the state and the logic of one job kind in one instance.
//
// The leader and the operator's client may be programs without the kind's code. So whatever they must do for a kind
// is driven by stored data: see [Host.RegisterExpiringPrefix], [record.AnnotationOwner], [record.AnnotationUpstream]
// and [record.IsChildRequest].
type Extension interface {
	// Init is called once, before or during Instance.Run. It registers with host, and must not contact etcd.
	Init(host *Host) error
}

// AnnotationOwnMiddleware marks a job whose handler applies the scheduler's middleware to its own units of work, and
// is not wrapped in it.
const AnnotationOwnMiddleware = "shardjob/own-middleware"

// JobCheck returns an error if a job must not be registered with settings. replace is as in [Jobs.Add].
type JobCheck func(name string, settings *record.Settings, replace bool) error

// Host is the interface of an instance to its extensions. It is safe for concurrent use.
type Host struct {
	*Config
	// Now reads the instance's wall clock, which a test can skew. Call it only during Instance.Run.
	Now  func() time.Time
	jobs *Jobs
	env  atomic.Pointer[election.Env]
	// holder is that of the current session, or nil.
	holder atomic.Pointer[holder]

	// configError is the argument of the last SetConfigError.
	configError atomic.Pointer[error]

	drainCtx    context.Context
	expireDrain context.CancelFunc

	attachMu   sync.Mutex
	extensions []Extension

	mu              sync.Mutex // guards the slices, which only grow
	prefixes        []string
	checks          []JobCheck
	controllers     []election.Controller
	controllerAdded wake.Signal
}

// Attach returns host's extension of type E. If there is none, it initializes and adds candidate.
func Attach[E Extension](host *Host, candidate E) (E, error) {
	host.attachMu.Lock()
	defer host.attachMu.Unlock()
	for _, attached := range host.extensions {
		if extension, ok := attached.(E); ok {
			return extension, nil
		}
	}
	err := candidate.Init(host)
	if err == nil {
		host.extensions = append(host.extensions, candidate)
	}
	return candidate, err
}

// Env returns the session and the config cache of the instance's latest lease. Its Term is fenced by that session.
// It is nil before the first session, and so never in a handler.
func (h *Host) Env() *election.Env { return h.env.Load() }

// RetainSession is for a handler whose work can outlive its return. Until release is called, a drain waits for that
// work as it does for a handler. The work must stop once guard is invalid or [Host.DrainExpired] is closed. guard is
// the caller's only if its lease is still valid after the call, and is nil between sessions.
func (h *Host) RetainSession() (guard *failover.Guard, release func()) {
	current := h.holder.Load()
	if current == nil {
		return nil, func() {}
	}
	current.retainCount.Add(1)
	return current.guard, func() {
		current.retainCount.Add(-1)
		current.inbox.signal.Send()
	}
}

// DrainExpired returns a channel that is closed when a drain cancels the instance's handlers, after its timeout or a
// Hurry.
func (h *Host) DrainExpired() <-chan struct{} { return h.drainCtx.Done() }

// RegisterController runs controller during each session, with [Host.Env]. It runs on every instance that has the
// extension, and not on the leader as such.
func (h *Host) RegisterController(controller election.Controller) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.controllers = append(h.controllers, controller)
	h.controllerAdded.Send()
}

// runControllers runs the controllers, including those that are registered later, until ctx is cancelled.
func (h *Host) runControllers(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for env, startedCount := *h.Env(), 0; ; {
		h.mu.Lock()
		for _, controller := range h.controllers[startedCount:] {
			running.Go(func() { controller.Run(ctx, env) })
		}
		startedCount = len(h.controllers)
		h.mu.Unlock()
		select {
		case <-h.controllerAdded:
		case <-ctx.Done():
			return
		}
	}
}

// RegisterJobCheck applies check to each later registration of a job, of any kind.
func (h *Host) RegisterJobCheck(check JobCheck) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.checks = append(h.checks, check)
}

// CheckJob returns the first error of the registered checks.
func (h *Host) CheckJob(name string, settings *record.Settings, replace bool) error {
	h.mu.Lock()
	checks := h.checks
	h.mu.Unlock()
	for _, check := range checks {
		if err := check(name, settings, replace); err != nil {
			return err
		}
	}
	return nil
}

// SetConfigError sets the error in the source of the instance's jobs, such as a job file. [Instance.Health] includes it
// until the next call. Nil clears it.
func (h *Host) SetConfigError(err error) { h.configError.Store(&err) }

func (h *Host) getConfigError() error { return *cmp.Or(h.configError.Load(), new(error)) }

// LookupSpec returns the encoded record.Spec with which this instance has registered a job, or "".
func (h *Host) LookupSpec(name string) string {
	if job := h.jobs.get(name); job != nil {
		return job.Spec
	}
	return ""
}

// Prefix is a directory that an extension owns under the registry.ExecutionKey of each job. Deleting the job deletes
// it; until then the extension must bound its size.
type Prefix struct {
	reg       *registry.Registry
	directory string
}

// RegisterPrefix reserves directory, which is one name and a slash. It panics if the directory has another owner.
func (h *Host) RegisterPrefix(directory string) Prefix {
	h.mu.Lock()
	defer h.mu.Unlock()
	if strings.IndexByte(directory, '/') != len(directory)-1 || !registry.IsExtensionDirectory(directory) || slices.Contains(h.prefixes, directory) {
		panic(fmt.Sprintf("engine: directory %q is in use, or is not one name and a slash", directory))
	}
	h.prefixes = append(h.prefixes, directory)
	return Prefix{h.Registry, directory}
}

func (p Prefix) getKey(job string) string { return p.reg.ExecutionKey(job) + p.directory }

// Apply commits writes to keys under job's directory, and returns how many passed their guards. It returns
// etcdkv.ErrFenced once session has ended or job is deleted, so that no key outlives the job.
func (p Prefix) Apply(ctx context.Context, session *registry.Session, job string, writes ...*etcdkv.Write) (int, error) {
	prefix := p.getKey(job)
	for _, write := range writes {
		for i := range write.Ops {
			if key := string(write.Ops[i].KeyBytes()); !strings.HasPrefix(key, prefix) {
				return 0, fmt.Errorf("key %q is outside the extension's prefix %q", key, prefix)
			}
		}
	}
	applied, _, err := p.reg.KV.Apply(ctx, []clientv3.Cmp{
		session.LiveGuard(), etcdkv.CreatedAt(p.reg.ConfigKey(job, record.KeyDeleted), 0),
		clientv3.Compare(clientv3.Version(p.reg.ConfigKey(job, record.KeyActive)), ">", 0),
	}, writes...)
	return applied, err
}

// ExpiringPrefix is a Prefix of record.Expiring values, which any leader trims.
type ExpiringPrefix struct{ prefix Prefix }

// RegisterExpiringPrefix is RegisterPrefix with the retention rule of record.Expiring.
func (h *Host) RegisterExpiringPrefix(directory string) ExpiringPrefix {
	return ExpiringPrefix{h.RegisterPrefix(directory)}
}

// GetOrCreate returns the time in job's record called name, which has no slash. If there is none, it stores now.
func (p ExpiringPrefix) GetOrCreate(ctx context.Context, session *registry.Session, job, name string, now record.Time) (record.Time, error) {
	key, write := p.prefix.getKey(job)+name, &etcdkv.Write{}
	write.Guard(etcdkv.CreatedAt(key, 0))
	write.Put(key, record.Encode(&record.Expiring{Since: now}))
	for {
		if applied, err := p.prefix.Apply(ctx, session, job, write); applied > 0 || err != nil {
			return now, err
		}
		resp, err := p.prefix.reg.KV.Get(ctx, key)
		if err != nil {
			return now, err
		}
		for _, kv := range resp.Kvs { // none if it was trimmed since the write
			stored, err := etcdkv.Decode[record.Expiring](kv)
			if err != nil {
				return now, err
			}
			return stored.Since, nil
		}
	}
}
