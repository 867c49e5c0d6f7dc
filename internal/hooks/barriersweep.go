package hooks

import (
	"context"
	"fmt"
	"math"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// spareBarriers is how many barriers may accumulate between two sweeps.
const spareBarriers = 16

// sweepBarriers deletes the barriers that no item of the job can reach again. Of the scheduled fires after an item's
// cursor, only the newest backlog can still run.
func sweepBarriers(ctx context.Context, reg *registry.Registry, job string, count record.ShardEpoch, backlog int) error {
	// Barriers are listed first, so the later reads include the run of each.
	var names []string
	prefix := barriersKey(reg, job)
	listed, err := reg.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) { names = append(names, string(kv.Key[len(prefix):])) }, clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	open, passed, err := readBarriersInUse(ctx, reg, job, count)
	if err != nil {
		return err
	}
	var writes []*etcdkv.Write
	backlog += spareBarriers // an item may have selected a fire that it has not stored yet
	for _, name := range slices.Backward(names) {
		var requestRev int64
		var fire record.Time
		if _, err := fmt.Sscanf(name, "%d/%d", &requestRev, &fire); err != nil {
			continue
		}
		through, isOpen := passed[requestRev]
		if requestRev == 0 {
			backlog--
		}
		if !open[name] && (!isOpen || fire <= through || requestRev == 0 && backlog < 0) {
			write := &etcdkv.Write{}
			write.Guard(clientv3.Compare(clientv3.ModRevision(prefix+name), "<", listed+1))
			write.Delete(prefix + name)
			writes = append(writes, write)
		}
	}
	_, _, err = reg.KV.Apply(ctx, nil, writes...)
	return err
}

// readBarriersInUse returns the barriers of open runs and, by request revision (zero for the schedule), the newest
// fire that all items have passed.
func readBarriersInUse(ctx context.Context, reg *registry.Registry, job string, count record.ShardEpoch) (open map[string]bool, passed map[int64]record.Time, err error) {
	requests, _, err := reg.KV.Read(ctx, etcdkv.Prefix(reg.RequestKey(job, "")))
	if err != nil {
		return nil, nil, err
	}
	open, passed = map[string]bool{}, map[int64]record.Time{0: math.MaxInt64}
	for _, kv := range requests[0] {
		passed[kv.CreateRevision] = 0
		request, err := etcdkv.Decode[record.Request](kv)
		if err != nil || request.Kind != record.KindBackfill {
			continue
		}
		request.ID, request.Rev = string(kv.Key[len(reg.RequestKey(job, "")):]), kv.CreateRevision
		parts, err := reg.ReadParts(ctx, job, request)
		if err != nil {
			return nil, nil, err
		}
		passed[request.Rev] = getMinCursor(request, parts)
	}
	// Runs are read last, so an open run that is older than its part's cursor is included.
	items, _, err := itemstore.Read(ctx, reg, itemstore.Query{Job: job, Count: count})
	if err != nil {
		return nil, nil, err
	}
	for _, it := range items[0] {
		passed[0] = min(passed[0], it.Cursor)
		for _, run := range it.Open {
			open[formatBarrierName(run.RequestRev, run.Fire)] = true
		}
	}
	return open, passed, nil
}

func getMinCursor(request *record.Request, parts map[int]*record.Part) record.Time {
	if len(parts) < request.Total() {
		return 0
	}
	cursor := request.Through
	for _, part := range parts {
		cursor = min(cursor, part.Cursor)
	}
	return cursor
}
