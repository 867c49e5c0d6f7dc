package retention

import (
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
)

// modelEtcd has live bytes of current keys, and 1 KiB of history for each revision.
type modelEtcd struct {
	live, oldest, rev int64
	compactions       int
}

const modelQuota = 64 << 20

// run drives a compactionPolicy for an hour of writes at rate revisions per second.
func (e *modelEtcd) run(t *testing.T, rate float64) {
	var m compactionPolicy
	for now := time.Unix(0, 1); now.Unix() < 3600; now = now.Add(m.getPollInterval()) {
		status := etcdkv.StorageStatus{InUse: e.live + (e.rev-e.oldest)<<10, Quota: modelQuota, Rev: e.rev}
		if status.InUse >= modelQuota {
			t.Fatalf("etcd is full after %d s", now.Unix())
		}
		if m.observe(status, now); m.isCompactionDue() {
			m.compactedRev, m.compacted = max(m.compactedRev, m.getTargetRevision()), true
			e.oldest, e.compactions = m.compactedRev, e.compactions+1
			if e.live < modelQuota/4 && (e.rev-e.oldest)<<10 < modelQuota/8 {
				t.Fatalf("only %d revisions were kept", e.rev-e.oldest)
			}
		}
		e.rev += int64(rate * m.getPollInterval().Seconds())
	}
}

func TestCompactionKeepsUpWithAnyRate(t *testing.T) {
	for _, rate := range []float64{100, 1000, 10_000} {
		(&modelEtcd{live: modelQuota / 8}).run(t, rate)
		(&modelEtcd{live: modelQuota * 5 / 8}).run(t, rate)
	}
}

func TestCompactionBacksOffWhenItFreesLittle(t *testing.T) {
	e := &modelEtcd{live: modelQuota * 5 / 8}
	if e.run(t, 1); e.compactions > 15 {
		t.Errorf("%d compactions in an hour", e.compactions)
	}
}
