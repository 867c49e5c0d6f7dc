package etcdkv

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

const (
	// DefaultQuota is etcd's default for --quota-backend-bytes.
	DefaultQuota = 2 << 30
	// minQuotaBytes detects a quota in the wrong unit.
	minQuotaBytes = 1 << 20

	// compactTimeout is long because etcd responds only after it has freed the space.
	compactTimeout = time.Minute
)

// StorageStatus is the size of etcd's database, for all namespaces and other clients.
type StorageStatus struct {
	// Size is the bytes in the database file, which is what the quota limits. Only defragmenting
	// lowers it.
	Size int64 `json:"size"`
	// InUse is the part of Size that holds keys and their history. Compacting lowers it.
	InUse int64 `json:"in_use"`
	// Quota is the one that etcd reports. Where it reports none, as before 3.6, Quota is the configured one
	// or, with QuotaAssumed set, DefaultQuota.
	Quota        int64 `json:"quota"`
	QuotaAssumed bool  `json:"quota_assumed,omitzero"`
	// Alarms names the cluster's alarms, such as "NOSPACE".
	Alarms []string `json:"alarms,omitempty"`
	// Rev is etcd's revision.
	Rev int64 `json:"revision"`
}

// Full reports whether etcd has raised its NOSPACE alarm.
func (s StorageStatus) Full() bool { return slices.Contains(s.Alarms, pb.AlarmType_NOSPACE.String()) }

// FullError returns an error that wraps ErrNoSpace if etcd is full, and nil otherwise.
func (s StorageStatus) FullError() error {
	if !s.Full() {
		return nil
	}
	return wrapNoSpace(ErrNoSpace)
}

// SetQuota sets the quota that applies where etcd reports none. Zero means DefaultQuota. Call it before any other method.
func (c *Client) SetQuota(quotaBytes int64) error {
	if quotaBytes != 0 && quotaBytes < minQuotaBytes {
		return fmt.Errorf("EtcdQuotaBytes is %d; use etcd's --quota-backend-bytes, at least %d (1 MiB), or 0 for 2 GiB", quotaBytes, minQuotaBytes)
	}
	c.quotaBytes = quotaBytes
	return nil
}

// FallbackQuota returns the quota that applies where etcd reports none, or does not allow reading its status.
func (c *Client) FallbackQuota() int64 { return cmp.Or(c.quotaBytes, DefaultQuota) }

// GetStorageStatus reads the status of one of the client's endpoints.
func (c *Client) GetStorageStatus(ctx context.Context) (StorageStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	status, err := c.getStatus(ctx)
	if err != nil {
		return StorageStatus{}, c.wrapMaintenanceError(err)
	}
	storage := StorageStatus{Size: status.DbSize, InUse: status.DbSizeInUse, Quota: status.DbSizeQuota, Rev: status.Header.GetRevision()}
	if storage.Quota <= 0 {
		storage.Quota, storage.QuotaAssumed = c.FallbackQuota(), c.quotaBytes == 0
	}
	for _, alarm := range []pb.AlarmType{pb.AlarmType_NOSPACE, pb.AlarmType_CORRUPT} {
		if slices.ContainsFunc(status.Errors, func(text string) bool { return strings.Contains(text, alarm.String()) }) {
			storage.Alarms = append(storage.Alarms, alarm.String())
		}
	}
	return storage, nil
}

// getStatus uses the client's connection, which skips unreachable members. clientv3's Status would dial and
// authenticate for each call.
func (c *Client) getStatus(ctx context.Context) (*pb.StatusResponse, error) {
	conn := c.Etcd.ActiveConnection()
	if conn == nil { // the client calls a server in this process
		status, err := c.Etcd.Status(ctx, "")
		return (*pb.StatusResponse)(status), err
	}
	status, err := pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{}, grpc.WaitForReady(true))
	return status, clientv3.ContextError(ctx, err)
}

// wrapMaintenanceError is WrapError for calls that need a role, not a key permission.
func (c *Client) wrapMaintenanceError(err error) error {
	// Some of these calls return the auth store's error, which has the same text but no gRPC code.
	if err != nil && strings.HasSuffix(err.Error(), "permission denied") {
		return ErrDenied
	}
	return c.WrapError(err)
}

// Compact discards the history of all etcd keys before rev, and returns once the space is free.
func (c *Client) Compact(ctx context.Context, rev int64) error {
	ctx, cancel := context.WithTimeout(ctx, compactTimeout)
	defer cancel()
	_, err := c.Etcd.Compact(ctx, rev, clientv3.WithCompactPhysical())
	return c.wrapMaintenanceError(err)
}
