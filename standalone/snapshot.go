package standalone

import (
	"context"

	"go.etcd.io/etcd/server/v3/etcdserver"

	"github.com/shardjob/shardjob/internal/backoff"
)

// maxApplyLag is the difference between the committed and the applied index above which etcd refuses all proposals.
const maxApplyLag = 5000

// repairAppliedIndex runs until ctx is done. etcd does not advance its applied index when it installs the leader's
// snapshot, but only at the next log entry. In an idle cluster the member would therefore refuse every write, including
// the one that completes its start. So it has a peer propose an entry that changes nothing.
func (m *member) repairAppliedIndex(ctx context.Context, etcd *etcdserver.EtcdServer) {
	for previous := etcd.AppliedIndex(); backoff.Sleep(ctx, joinInterval); previous = etcd.AppliedIndex() {
		if applied := etcd.AppliedIndex(); applied != previous || etcd.CommittedIndex() <= applied+maxApplyLag {
			continue
		}
		for _, peer := range etcd.Cluster().Members() {
			if peer.ID != etcd.MemberID() && !peer.IsLearner && m.proposeNoOp(ctx, peer.PeerURLs) == nil {
				break
			}
		}
	}
}

// proposeNoOp lists the alarms at endpoints, which is a read that goes through the log.
func (m *member) proposeNoOp(ctx context.Context, endpoints []string) error {
	client, err := m.newPeerClient(endpoints)
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	_, err = client.AlarmList(ctx)
	return err
}
