package fanoutstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// A fan-out stores no more data above maxUsagePercent of etcd's quota. The leader compacts at 50%.
	maxUsagePercent = 70
	// The data of a job's idle fan-outs may use 1/budgetDivisor of etcd's quota.
	budgetDivisor = 8
	// trimBatchSize is how far the number of states may exceed its limit, so that most fires only count them.
	trimBatchSize = 32
)

// ErrQuota means that etcd is too full for more data of a fan-out.
var ErrQuota = errors.New("etcd is too full for the fan-out")

// CheckSpace returns etcd's quota, and an error that wraps ErrQuota unless addedBytes fit. If the etcd user may not
// read etcd's size, ownBytes replaces it.
func (s Store) CheckSpace(ctx context.Context, ownBytes, addedBytes int64) (quota int64, err error) {
	status, err := s.KV.GetStorageStatus(ctx)
	if errors.Is(err, etcdkv.ErrDenied) {
		// The ledger and the data of idle fan-outs can each use their budget.
		status.Quota = s.KV.FallbackQuota()
		status.InUse = ownBytes + 2*status.Quota/budgetDivisor
	} else if err != nil {
		return 0, err
	}
	if (status.InUse+addedBytes)*100 > status.Quota*maxUsagePercent {
		err := fmt.Errorf("%w: it would use %d of its %d bytes, and the limit is %d%%; use smaller tasks and results, compact etcd, or raise its --quota-backend-bytes",
			ErrQuota, status.InUse+addedBytes, status.Quota, maxUsagePercent)
		return status.Quota, err
	}
	return status.Quota, nil
}

// EvictData deletes the data of the job's fan-outs that have no claim, until the rest is within the job's share of
// quota. It starts with the earliest deadline, and takes unfinished fan-outs last. It retains the data of current.
func (s Store) EvictData(ctx context.Context, session *registry.Session, current ID, quota int64) error {
	type candidate struct {
		record.Expiration
		name     string
		state    *State
		stateRev int64
	}
	var candidates []*candidate
	excessBytes, prefix := -quota/budgetDivisor, s.ExpirationKey(s.Job, "")
	_, err := s.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		name := strings.TrimPrefix(string(kv.Key), prefix)
		if expiration, err := etcdkv.Decode[record.Expiration](kv); err == nil && name != current.formatName() {
			candidates, excessBytes = append(candidates, &candidate{Expiration: *expiration, name: name}), excessBytes+expiration.Bytes
		}
	})
	if err != nil || excessBytes <= 0 {
		return err
	}
	fetches := make([]etcdkv.Fetch, len(candidates))
	for i, c := range candidates {
		fetches[i] = etcdkv.Fetch{Key: s.statesKey() + c.name, Found: func(kv *mvccpb.KeyValue) {
			if state, err := etcdkv.Decode[State](kv); err == nil {
				c.state, c.stateRev = state, kv.ModRevision
			}
		}}
	}
	if err := s.KV.Fetch(ctx, fetches); err != nil {
		return err
	}
	slices.SortFunc(candidates, func(a, b *candidate) int { return cmp.Compare(a.Deadline, b.Deadline) })
	candidates = slices.DeleteFunc(candidates, func(c *candidate) bool {
		isActive := c.state == nil || len(c.state.Claims) > 0
		if isActive {
			excessBytes -= c.Bytes
		}
		return isActive
	})
	var writes []*etcdkv.Write
	for _, isFinal := range []bool{true, false} {
		for _, c := range candidates {
			if excessBytes > 0 && c.state.Phase.IsFinal() == isFinal {
				keys, write := s.GetKeys(c.state.ID), &etcdkv.Write{}
				write.Guard(etcdkv.ModifiedAt(keys.State, c.stateRev))
				keys.DeleteData(write)
				writes, excessBytes = append(writes, write), excessBytes-c.Bytes
			}
		}
	}
	_, err = s.Apply(ctx, session, writes...)
	return err
}

// TrimStates deletes the least recently changed states of the job beyond limit, with their data, and records them in
// the TrimWatermark. It retains a state that has claims and data, and one that is unreadable.
func (s Store) TrimStates(ctx context.Context, session *registry.Session, limit int) error {
	response, err := s.KV.Get(ctx, s.statesKey(), clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil || response.Count < int64(limit+trimBatchSize) {
		return err
	}
	kvs, _, err := s.KV.Read(ctx, etcdkv.Prefix(s.statesKey()), etcdkv.Key(s.watermarkKey()), etcdkv.Prefix(s.ExpirationKey(s.Job, "")))
	if err != nil {
		return err
	}
	watermark, watermarkRev, err := decodeWatermark(kvs[1])
	if err != nil {
		return err
	}
	requests, err := s.ReadOpenRequests(ctx, s.Job)
	if err != nil {
		return err
	}
	openRequests := map[int64]record.Time{}
	for _, request := range requests {
		openRequests[request.Rev] = watermark.OpenRequests[request.Rev]
	}
	hasData := map[string]bool{}
	for _, kv := range kvs[2] {
		hasData[string(kv.Key)] = true
	}
	states, write := kvs[0], &etcdkv.Write{}
	slices.SortFunc(states, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.ModRevision, b.ModRevision) })
	var deletes []*etcdkv.Write
	for _, kv := range states[:max(0, len(states)-limit)] {
		state, err := etcdkv.Decode[State](kv)
		if err != nil {
			continue
		}
		keys := s.GetKeys(state.ID)
		if len(state.Claims) > 0 && hasData[keys.Expiration] {
			continue
		}
		if state.Request == "" {
			watermark.ScheduledThrough = max(watermark.ScheduledThrough, state.Fire)
		}
		watermark.CreatedThrough = max(watermark.CreatedThrough, state.RequestCreated)
		if through, isOpen := openRequests[state.Start.RequestRev]; isOpen {
			openRequests[state.Start.RequestRev] = max(through, state.Fire)
		}
		deletion := etcdkv.DeleteUnchanged(keys.State, kv.ModRevision)
		keys.DeleteData(deletion)
		deletes = append(deletes, deletion)
	}
	watermark.OpenRequests = map[int64]record.Time{}
	for rev, through := range openRequests {
		if through != 0 {
			watermark.OpenRequests[rev] = through
		}
	}
	// The watermark is stored first, so it covers each deleted state whatever fails.
	write.Guard(etcdkv.ModifiedAt(s.watermarkKey(), watermarkRev))
	write.Put(s.watermarkKey(), record.Encode(&watermark))
	if rev, err := s.Apply(ctx, session, write); err != nil || rev == 0 {
		return err
	}
	_, err = s.Apply(ctx, session, deletes...)
	return err
}

// Covers reports whether the state of id may have been trimmed. restartRev is the revision of the request that starts
// id afresh, or zero. requestCreated is the creation time of id.Request, or zero if that is unknown.
func (w *TrimWatermark) Covers(id ID, restartRev int64, requestCreated record.Time) bool {
	switch {
	case restartRev != 0:
		through, isTrimmed := w.OpenRequests[restartRev]
		return isTrimmed && id.Fire <= through
	case id.Request == "":
		return id.Fire <= w.ScheduledThrough
	}
	return w.CreatedThrough != 0 && requestCreated <= w.CreatedThrough
}
