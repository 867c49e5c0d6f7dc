package registry

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Actor is who sends the commands of a Registry.
type Actor struct {
	Name string
	// CertificateName is the common name of a client certificate that etcd has verified.
	CertificateName string

	etcdUser atomic.Pointer[string] // nil until etcd has been asked
}

type reasonKey struct{}

// WithReason returns a context whose commands record reason.
func WithReason(ctx context.Context, reason string) context.Context {
	return context.WithValue(ctx, reasonKey{}, reason)
}

// GetReason returns the argument of WithReason, or "".
func GetReason(ctx context.Context) string {
	reason, _ := ctx.Value(reasonKey{}).(string)
	return reason
}

// CheckReason returns an error if reason is too long.
func CheckReason(reason string) error {
	if len(reason) > record.MaxReason {
		return fmt.Errorf("the reason has %d bytes, and the limit is %d", len(reason), record.MaxReason)
	}
	return nil
}

type isRecordedKey struct{}

// WithSingleEntry returns the context for a command that takes several transactions. Commit then records only the
// first that applies.
func WithSingleEntry(ctx context.Context) context.Context {
	if ctx.Value(isRecordedKey{}) != nil {
		return ctx
	}
	return context.WithValue(ctx, isRecordedKey{}, new(atomic.Bool))
}

// Command is an operator's write. Of its Entry, the caller sets Action, Job, Target and Detail.
type Command struct {
	Write *etcdkv.Write
	Entry record.AuditEntry
}

// Commit is etcdkv.Client.Apply for commands. If the registry has an Actor, each write includes its audit entry, so
// both are stored or neither is. The exception is commands that only delete while etcd is full: they apply without
// entries, since they may be needed to free space.
func (r *Registry) Commit(ctx context.Context, commands ...Command) (applied int, rev int64, err error) {
	isRecorded, _ := ctx.Value(isRecordedKey{}).(*atomic.Bool)
	isAudited := r.Actor != nil && (isRecorded == nil || !isRecorded.Load())
	writes := make([]*etcdkv.Write, len(commands))
	for i, command := range commands {
		writes[i] = command.Write
	}
	var deletes []*etcdkv.Write
	if isAudited {
		deletes = etcdkv.CopyIfOnlyDeletes(writes)
		for _, command := range commands {
			entry, err := r.NewCommandEntry(ctx, command.Entry)
			if err != nil {
				return 0, 0, err
			}
			r.AddAuditEntry(command.Write, entry)
		}
	}
	applied, rev, err = r.applyWrites(ctx, writes)
	if deletes != nil && errors.Is(err, etcdkv.ErrNoSpace) {
		return r.applyWrites(ctx, deletes) // the guards reject those that have applied, as after a concurrent command
	}
	if applied > 0 && isAudited {
		if isRecorded != nil {
			isRecorded.Store(true)
		}
		if err == nil {
			r.TrimAuditLogIfDue(ctx, applied)
		}
	}
	return applied, rev, err
}

// applyWrites sends a single write as a flat transaction, which costs etcd less.
func (r *Registry) applyWrites(ctx context.Context, writes []*etcdkv.Write) (applied int, rev int64, err error) {
	if len(writes) != 1 || max(len(writes[0].Guards), len(writes[0].Ops)) > r.KV.MaxTxnOps {
		return r.KV.Apply(ctx, nil, writes...)
	}
	resp, err := r.KV.Txn(ctx, writes[0].Guards, writes[0].Ops, nil)
	if err != nil || !resp.Succeeded {
		return 0, 0, err
	}
	return 1, resp.Header.Revision, nil
}

// NewCommandEntry completes entry with the registry's Actor, which must be set, and the reason of ctx. It is for a
// command that cannot use Commit, and calls AddAuditEntry itself.
func (r *Registry) NewCommandEntry(ctx context.Context, entry record.AuditEntry) (_ record.AuditEntry, err error) {
	entry.Source, entry.Actor, entry.Reason = record.SourceCommand, r.Actor.Name, GetReason(ctx)
	if err = CheckReason(entry.Reason); err == nil {
		entry.EtcdUser, err = r.getEtcdUser(ctx)
	}
	assignAuditID(&entry)
	return entry, err
}

// getEtcdUser returns the name under which etcd authenticates the client, or "".
func (r *Registry) getEtcdUser(ctx context.Context) (string, error) {
	etcd := r.KV.Etcd
	if etcd.Username == "" {
		return r.Actor.CertificateName, nil
	}
	if cached := r.Actor.etcdUser.Load(); cached != nil {
		return *cached, nil
	}
	// With authentication disabled, etcd accepts any user name.
	ctx, cancel := context.WithTimeout(ctx, etcdkv.CallTimeout)
	defer cancel()
	user := r.Actor.CertificateName
	switch resp, err := etcd.AuthStatus(ctx); {
	case err == nil && resp.Enabled, etcdkv.IsAccessDenied(err):
		user = etcd.Username
	case status.Code(err) == codes.Unimplemented: // etcd 3.4
		if _, err := etcd.Authenticate(ctx, etcd.Username, etcd.Password); err == nil {
			user = etcd.Username
		}
	case err != nil:
		return "", r.KV.WrapError(err)
	}
	r.Actor.etcdUser.Store(&user)
	return user, nil
}
