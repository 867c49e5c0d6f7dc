package standalone

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/shardjob/shardjob/internal/backoff"
)

// sizeCheckInterval is the interval between checks of the database size. A check reads only in-memory counters.
const sizeCheckInterval = 250 * time.Millisecond

// storageMaintainer compacts, defragments and clears the NOSPACE alarm when history grows faster than periodic
// compaction removes it.
type storageMaintainer struct {
	etcd       *etcdserver.EtcdServer
	quotaBytes int64
	log        *slog.Logger

	baselineSize int64 // the database size after the last defragmentation
	fullRevision int64 // the revision at which live data filled the quota; 0 if it does not
}

func (m *storageMaintainer) run(ctx context.Context) {
	for delay := sizeCheckInterval; backoff.Sleep(ctx, delay); {
		delay = sizeCheckInterval
		if !m.needsReclaim() {
			continue
		}
		startTime := time.Now()
		err := m.reclaimSpace(ctx)
		// Defragmentation blocks every request, so limit it to 20% of the time.
		delay = max(delay, 4*time.Since(startTime))
		if err != nil && ctx.Err() == nil {
			m.log.Error("standalone etcd could not reclaim space; retrying", "error", err)
			delay = max(delay, 10*time.Second)
		}
	}
}

func (m *storageMaintainer) needsReclaim() bool {
	if m.hasNoSpaceAlarm() {
		// Once live data fills the quota, only a delete frees space, so wait for a new revision.
		return m.etcd.KV().Rev() != m.fullRevision
	}
	// Reclaim before writes are rejected, once 75% of the space above baselineSize is used.
	return m.etcd.Backend().Size() > m.baselineSize+(m.quotaBytes-m.baselineSize)*3/4
}

func (m *storageMaintainer) hasNoSpaceAlarm() bool {
	return slices.ContainsFunc(m.etcd.Alarms(), func(a *pb.AlarmMember) bool {
		return a.Alarm == pb.AlarmType_NOSPACE
	})
}

func (m *storageMaintainer) reclaimSpace(ctx context.Context) error {
	before, revision := m.etcd.Backend().Size(), m.etcd.KV().Rev()
	_, err := m.etcd.Compact(ctx, &pb.CompactionRequest{Revision: revision, Physical: true})
	if err != nil && !errors.Is(err, mvcc.ErrCompacted) {
		return fmt.Errorf("compact: %w", err)
	}
	if err := m.etcd.Defragment(); err != nil {
		return fmt.Errorf("defragment: %w", err)
	}
	size := m.etcd.Backend().Size()
	m.baselineSize = size
	log := m.log.With("bytes_before", before, "bytes", size, "quota_bytes", m.quotaBytes)

	switch {
	case !m.hasNoSpaceAlarm():
		log.Info("standalone etcd approached its quota; compacted and defragmented")
	case size > m.quotaBytes-m.quotaBytes/10:
		// Clearing the alarm would admit only a few writes before it is raised again.
		if m.fullRevision == 0 {
			log.Error("standalone etcd is full of live data and rejects writes; delete keys or raise the quota")
		}
		m.fullRevision = revision
	default:
		// Any member's alarm stops all writes, and a dead member cannot clear its own. A live one that is still full
		// raises it again.
		for _, alarm := range m.etcd.Alarms() {
			if alarm.Alarm != pb.AlarmType_NOSPACE {
				continue
			}
			if _, err := m.etcd.Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, Alarm: alarm.Alarm, MemberID: alarm.MemberID}); err != nil {
				return fmt.Errorf("clear the alarm: %w", err)
			}
		}
		m.fullRevision = 0
		log.Warn("standalone etcd exceeded its quota; compacted, defragmented and cleared the NOSPACE alarm")
	}
	return nil
}
