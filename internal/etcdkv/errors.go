package etcdkv

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob/internal/starvation"
)

var (
	// ErrFenced means that a write was rejected because its writer is no longer the leader, or no longer live.
	ErrFenced = errors.New("the write is fenced: the writer's live key or election key no longer exists")
	// ErrRestored means that etcd's revision has decreased.
	ErrRestored = errors.New("etcd's revision went backwards, as it does when a snapshot is restored")
	// ErrDenied means that the etcd user may not read etcd's status, or may not compact.
	ErrDenied = errors.New("the etcd user lacks the role root")
	// ErrCompacted means that the requested revision has been compacted.
	ErrCompacted = rpctypes.ErrCompacted
	// ErrNoSpace means that etcd has reached its quota, and rejects the writes of all clients.
	ErrNoSpace = rpctypes.ErrNoSpace
)

// accessErrors are the errors that last until an operator changes etcd's users, roles or passwords.
var accessErrors = []error{rpctypes.ErrPermissionDenied, rpctypes.ErrAuthFailed, rpctypes.ErrUserEmpty, rpctypes.ErrUserNotFound}

// IsAccessDenied reports whether err means that etcd rejected the client's credentials or permissions.
func IsAccessDenied(err error) bool {
	return slices.ContainsFunc(accessErrors, func(target error) bool { return errors.Is(err, target) })
}

// parseAccessError returns the access error whose text ends err's, or else err. etcd sends the reason for which it
// cancels a watch as text only.
func parseAccessError(err error) error {
	if i := slices.IndexFunc(accessErrors, func(target error) bool { return strings.HasSuffix(err.Error(), target.Error()) }); i >= 0 {
		return accessErrors[i]
	}
	return err
}

// WrapError adds the cause and the fix to an etcd error. The result wraps err.
func (c *Client) WrapError(err error) error {
	switch {
	case err == nil:
		return nil
	case c.Etcd.Ctx().Err() != nil:
		return fmt.Errorf("the etcd client is closed; close it only after Run has returned: %w", err)
	case errors.Is(err, context.DeadlineExceeded):
		// Every timeout passes here. gRPC's reconnect backoff grows to two minutes, which would delay recovery from
		// a long outage by that much.
		if conn := c.Etcd.ActiveConnection(); conn != nil {
			conn.ResetConnectBackoff()
		}
		if starvation.IsDetected() {
			return fmt.Errorf("a request timed out because %w: %w", starvation.ErrStarved, err)
		}
		return fmt.Errorf("etcd at %s does not answer: %w", strings.Join(c.Etcd.Endpoints(), ","), err)
	case errors.Is(err, rpctypes.ErrNoSpace):
		return wrapNoSpace(err)
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		return fmt.Errorf("the etcd user lacks a permission on the prefix %s: %w", c.prefix, err)
	case errors.Is(err, rpctypes.ErrTooManyOps):
		return fmt.Errorf("etcd's --max-txn-ops is below %d; set Config.MaxTxnOps to match it: %w", c.MaxTxnOps, err)
	}
	return err
}

// WrapRPCError is WrapError for a direct gRPC call.
func (c *Client) WrapRPCError(err error) error {
	if s := status.Convert(err); s.Code() == codes.DeadlineExceeded {
		return c.WrapError(fmt.Errorf("%w (%s)", context.DeadlineExceeded, s.Message()))
	}
	return c.WrapError(rpctypes.Error(err))
}

func wrapNoSpace(err error) error {
	return fmt.Errorf("etcd is full; compact it, defragment it and disarm its alarm: %w", err)
}
