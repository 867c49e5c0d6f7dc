package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/dependency"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// findStartRequests returns, by index in plan.Jobs[jobIndex].Fires, the IDs of the start-on requests that have run or
// are running a fire in place of the backfill, as after an operator's rerun of the upstream fire. Only the start for
// the latest success of upstream counts. It returns none for a job that follows other planned fires too, since those
// may have run after the start.
func (c *Client) findStartRequests(ctx context.Context, plan *dependency.Plan, progress *dependency.Progress, jobIndex int, upstream string) (map[int]string, error) {
	job, reg := plan.Jobs[jobIndex], c.registry()
	if upstream == "" || jobIndex == 0 || len(job.Inputs) != 1 || job.Inputs[0].Job >= jobIndex {
		return nil, nil
	}
	input, inputStates := plan.Jobs[job.Inputs[0].Job], progress.Jobs[job.Inputs[0].Job]
	actives, err := reg.ReadActives(ctx, []string{upstream})
	if err != nil || actives[upstream] == nil || !input.Runs(cmp.Or(actives[upstream].Owner(), upstream)) {
		return nil, err
	}
	successRequests, err := c.readSuccessRequests(ctx, upstream)
	if err != nil {
		return nil, err
	}
	requests := map[int]string{}
	for i, fire := range job.Fires {
		inputIndex, isPlanned := slices.BinarySearch(input.Fires, fire)
		if progress.Jobs[jobIndex][i].HasOutcome() || !isPlanned || inputStates[inputIndex] != dependency.FireSucceeded {
			continue
		}
		successRequest, hasSuccess := successRequests[fire]
		if !hasSuccess {
			continue
		}
		id := record.DeriveStartOnRequestID(upstream, fire, successRequest)
		switch request, outcome, err := reg.ReadRequest(ctx, job.Name, id); {
		case errors.Is(err, ErrNoRequest) || etcdkv.IsDecodeError(err):
		case err != nil:
			return nil, err
		case request.Created > progress.Created && (outcome == nil || outcome.State != record.Skipped):
			requests[i] = id
		}
	}
	return requests, nil
}

// readSuccessRequests returns, by fire time, the request of the last successful result in job's ledger.
func (c *Client) readSuccessRequests(ctx context.Context, job string) (map[record.Time]string, error) {
	reg := c.registry()
	kvs, err := reg.KV.Collect(ctx, etcdkv.Prefix(reg.LedgerKey(job)), 0)
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(kvs, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.ModRevision, b.ModRevision) })
	requests := map[record.Time]string{}
	for _, kv := range kvs {
		page, err := etcdkv.Decode[record.Page](kv)
		if err != nil {
			return nil, nil // the page may have any fire's latest success
		}
		for _, entry := range page.Entries {
			if entry.State == record.Succeeded {
				requests[entry.Fire] = entry.Request
			}
		}
	}
	return requests, nil
}
