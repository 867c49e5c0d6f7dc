package ledger

import (
	"context"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ReadSuccesses returns the summary of a job's ledger, or nil if it has none.
func ReadSuccesses(ctx context.Context, reg *registry.Registry, job string) (*record.Successes, error) {
	found, _, err := reg.KV.Read(ctx, etcdkv.Key(SuccessesKey(reg, job)))
	if err != nil || len(found[0]) == 0 {
		return nil, err
	}
	return etcdkv.Decode[record.Successes](found[0][0])
}

// StoreSuccesses stores the summary of a job's ledger and reports true, unless origin has changed.
func StoreSuccesses(ctx context.Context, term *registry.Term, job string, origin registry.Origin, summary *record.Successes) (bool, error) {
	u := &etcdkv.Write{}
	u.Guard(etcdkv.ModifiedAt(term.Registry().ConfigKey(origin.Job, record.KeyActive), origin.Rev))
	u.Put(SuccessesKey(term.Registry(), job), record.Encode(summary))
	applied, _, err := term.Apply(ctx, u)
	return applied > 0, err
}

// SuccessesKey returns the key of the summary of a job's ledger.
func SuccessesKey(reg *registry.Registry, job string) string {
	return reg.ExecutionKey(job) + "successes"
}
