package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// EtcdMember is a member of the etcd cluster, which all namespaces share.
type EtcdMember struct {
	ID uint64 `json:"id,string"`
	// Name is the ID in hexadecimal for a member that has never started.
	Name    string `json:"name"`
	PeerURL string `json:"peer_url"`
	Leader  bool   `json:"leader"`
	// Joining is set while it has no vote.
	Joining bool `json:"joining,omitzero"`
}

// ListEtcdMembers returns the members, sorted by name, as the one that responds knows them. That needs no quorum, and
// without one no member is the leader.
func ListEtcdMembers(ctx context.Context, etcd *clientv3.Client) ([]EtcdMember, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdkv.CallTimeout)
	defer cancel()
	list, err := etcd.MemberList(ctx, clientv3.WithSerializable())
	if err != nil {
		return nil, fmt.Errorf("listing etcd's members: %w", err)
	}
	status, err := pb.NewMaintenanceClient(etcd.ActiveConnection()).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		return nil, fmt.Errorf("reading etcd's status: %w", err)
	}
	members := make([]EtcdMember, len(list.Members))
	for i, m := range list.Members {
		members[i] = EtcdMember{m.ID, cmp.Or(m.Name, strconv.FormatUint(m.ID, 16)), strings.Join(m.PeerURLs, ","), m.ID == status.Leader, m.IsLearner}
	}
	slices.SortFunc(members, func(a, b EtcdMember) int { return strings.Compare(a.Name, b.Name) })
	return members, nil
}

// RemoveEtcdMember removes a member. etcd refuses that unless the others have had a quorum for 5 s, and an election
// can interrupt it, so it retries for 30 s.
//
// No transaction can include a removal, so the audit entry follows it, in the client's namespace. If the client is
// connected to that member, which then stops, the entry precedes the removal and has the detail "requested".
func (c *Client) RemoveEtcdMember(ctx context.Context, member EtcdMember) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	reg, write := c.registry(), &etcdkv.Write{}
	if err := registry.CheckReason(registry.GetReason(ctx)); err != nil {
		return err
	}
	list, err := reg.KV.Etcd.MemberList(ctx, clientv3.WithSerializable())
	if err != nil {
		return fmt.Errorf("listing etcd's members: %w", err)
	}
	if !slices.ContainsFunc(list.Members, func(m *pb.Member) bool { return m.ID == member.ID }) {
		return nil
	}
	entry := record.AuditEntry{Action: "member remove", Target: member.Name}
	isConnected := list.Header.MemberId == member.ID && len(list.Members) > 1 // etcd refuses to remove its only member
	if isConnected {
		entry.Detail = "requested"
	}
	retry := backoff.Retry{IsPermanent: func(err error) bool {
		etcdErr, _ := errors.AsType[rpctypes.EtcdError](err)
		return ctx.Err() != nil || etcdErr.Code() != codes.Unavailable && grpcstatus.Code(err) != codes.Unavailable && !errors.Is(err, context.DeadlineExceeded)
	}}
	storeEntry := func() error { // each attempt puts the same key
		if len(write.Ops) == 0 {
			entry, err := reg.NewCommandEntry(ctx, entry)
			if err != nil {
				return err
			}
			reg.AddAuditEntry(write, entry)
		}
		_, err := reg.KV.Txn(ctx, nil, write.Ops, nil)
		return err
	}
	if isConnected {
		err = retry.Do(ctx, storeEntry)
	}
	if err == nil {
		err = removeEtcdMember(ctx, reg.KV.Etcd, member.ID)
	}
	if err != nil {
		return fmt.Errorf("removing a member of etcd, which needs a quorum of the remaining ones: %w", err)
	}
	if !isConnected {
		if err := retry.Do(ctx, storeEntry); err != nil {
			return fmt.Errorf("member %q is removed, but its audit entry may not be stored: %w", member.Name, err)
		}
	}
	return nil
}

func removeEtcdMember(ctx context.Context, etcd *clientv3.Client, id uint64) error {
	for delay := (backoff.Backoff{}); ; {
		_, err := etcd.MemberRemove(ctx, id)
		if err == nil || errors.Is(err, rpctypes.ErrMemberNotFound) {
			return nil
		}
		if etcdErr, _ := errors.AsType[rpctypes.EtcdError](err); etcdErr.Code() != codes.Unavailable || !delay.Wait(ctx) {
			return err
		}
	}
}
