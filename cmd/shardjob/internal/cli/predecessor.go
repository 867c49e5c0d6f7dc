package cli

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/processlock"
	"github.com/shardjob/shardjob/registry"
)

const processDirectoryName = "processes"

// processIdentity distinguishes a runner from a later one with the same --instance-id.
type processIdentity struct {
	Namespace string `json:"namespace"`
	Instance  string `json:"instance"`
	Host      string `json:"host"`
	PID       int    `json:"pid"`
}

// replacePredecessors revokes the lease of each runner that has crashed on dataDirectory, as soon as its tasks have
// ended, so that its items need not wait for the lease to expire. hasOwnEtcd is set if no copy of the directory
// can share this runner's etcd.
func replacePredecessors(ctx context.Context, dataDirectory string, config shardjob.Config, hasOwnEtcd bool, log *slog.Logger) (stop func(), err error) {
	directory := filepath.Join(dataDirectory, processDirectoryName)
	predecessors := processlock.ListPredecessors[processIdentity](directory)
	release, err := processlock.Acquire(directory, processIdentity{config.Namespace, config.InstanceID, config.Host, os.Getpid()})
	if err != nil {
		return nil, err
	}
	startedAt := record.At(time.Now())
	stopWaiting := background.Start(ctx, func(ctx context.Context) {
		var waits sync.WaitGroup
		for _, predecessor := range predecessors {
			waits.Go(func() {
				if predecessor.WaitUntilEnded(ctx) != nil || predecessor.Owner.Instance == "" || predecessor.MayBeCopy && !hasOwnEtcd {
					return
				}
				retry := backoff.Retry{IsPermanent: func(err error) bool { return !isUnavailableError(err) }}
				if err := retry.Do(ctx, func() error { return revokeLease(ctx, config, predecessor.Owner, startedAt, log) }); err != nil && ctx.Err() == nil {
					log.Warn("cannot revoke the previous runner's lease; its items wait until that expires", "error", err)
				}
			})
		}
		waits.Wait()
	})
	return func() { stopWaiting(); release() }, nil
}

// revokeLease ignores an instance that has started since startedAt. In a container, that can be this process, with
// the identity of dead.
func revokeLease(ctx context.Context, config shardjob.Config, dead processIdentity, startedAt record.Time, log *slog.Logger) error {
	reg, err := registry.New(config.Etcd, dead.Namespace, config.MaxTxnOps)
	if err != nil {
		return err
	}
	response, err := reg.KV.Get(ctx, reg.LiveKey(dead.Instance))
	if err != nil || len(response.Kvs) == 0 {
		return err
	}
	live, err := etcdkv.Decode[record.Instance](response.Kvs[0])
	if err != nil || live.Host != dead.Host || live.PID != dead.PID || live.Started >= startedAt {
		return err
	}
	log.Info("the previous runner on this data directory has crashed; revoking its lease", "instance", dead.Instance)
	ctx, cancel := context.WithTimeout(ctx, etcdkv.CallTimeout)
	defer cancel()
	if _, err = config.Etcd.Revoke(ctx, clientv3.LeaseID(response.Kvs[0].Lease)); errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return nil
	}
	return err
}
