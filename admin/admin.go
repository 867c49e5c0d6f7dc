// Package admin reads a namespace's state and sends it commands, without running any job.
//
// Every call has a timeout: if etcd does not respond within a few seconds, the error names its address. Only the
// methods that are documented to block wait longer.
//
// Each method that changes something stores an [AuditEntry] in the same transaction; see [WithReason].
package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// Errors to test for with errors.Is.
var (
	// ErrNoJob means that no instance has registered a job, or that it was deleted.
	ErrNoJob = registry.ErrNoJob
	// ErrNoRequest means that a request is not open and has no outcome.
	ErrNoRequest = registry.ErrNoRequest
	// ErrTooManyRequests means that a job has as many open requests as it may.
	ErrTooManyRequests = registry.ErrTooManyRequests
	// ErrContinuous means that a trigger, rerun or backfill was refused because the job is continuous.
	ErrContinuous = registry.ErrContinuous
	// ErrNoInstance means that no live instance has an id.
	ErrNoInstance = errors.New("no such instance")
	// ErrNoFire means that a fire has not started, or has been trimmed.
	ErrNoFire = errors.New("the ledger has no such fire")
	// ErrUnreadable means that pages of a job's ledger cannot be decoded, so the result may be incomplete. It is
	// returned with the readable data, and its text names the keys.
	ErrUnreadable = status.ErrUnreadable
)

// Config names a namespace.
type Config struct {
	// Etcd is the client to use. The caller owns it.
	Etcd *clientv3.Client
	// Namespace is required.
	Namespace string
	// MaxTxnOps and EtcdQuotaBytes are as in shardjob.Config.
	MaxTxnOps      int
	EtcdQuotaBytes int64
	// Actor is who the audit log names for the client's commands. Nothing verifies it. Empty: the process's user@host.
	Actor string
	// CertificateName is the common name of the client certificate that etcd verifies, if Etcd has one. The audit log
	// names it as the etcd user. A user with a password is detected, and takes precedence.
	CertificateName string
}

// Client operates one namespace. It is safe for concurrent use, and has nothing to close.
type Client status.Reader

func (c *Client) reader() *status.Reader       { return (*status.Reader)(c) }
func (c *Client) registry() *registry.Registry { return c.reader().Registry() }

// New returns a client. It does not contact etcd.
func New(config Config) (*Client, error) {
	reg, err := registry.New(config.Etcd, config.Namespace, config.MaxTxnOps)
	if err == nil {
		err = reg.KV.SetQuota(config.EtcdQuotaBytes)
	}
	if err != nil {
		return nil, fmt.Errorf("admin: %w", err)
	}
	reg.Actor = &registry.Actor{Name: cmp.Or(config.Actor, getDefaultActor()), CertificateName: config.CertificateName}
	return (*Client)(status.NewReader(reg)), nil
}

// Namespace returns the client's namespace.
func (c *Client) Namespace() string { return c.registry().Namespace() }

// Namespaces lists all namespaces in the client's etcd. It needs the right to read /shardjob/.
func (c *Client) Namespaces(ctx context.Context) ([]string, error) {
	return c.registry().Namespaces(ctx)
}

// Dump passes each key and value of a job, of the instances and of the election to visit, for a bug
// report. Parameters, checkpoints and error text are among them.
func (c *Client) Dump(ctx context.Context, job string, visit func(key, value string)) error {
	if _, _, err := c.reader().ReadJob(ctx, job); err != nil {
		return err
	}
	rev, err := c.registry().Dump(ctx, job, visit)
	if err != nil {
		return err
	}
	return itemstore.DumpBatches(ctx, c.registry(), job, rev, visit)
}
