package registry

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// MaxDepartures is how many ended sessions a joining instance keeps.
const MaxDepartures = 100

// movesSuffix follows the key of a session in the key of its record.Moves.
const movesSuffix = "/moves"

func (r *Registry) sessionKey(instance string, lease int64) string {
	return r.Prefixes.Sessions + instance + "/" + strconv.FormatInt(lease, 16)
}

// StoredSession is the keys of one session under Prefixes.Sessions.
type StoredSession struct {
	Instance string
	Lease    int64
	// Record has a record.Session. Moves has a record.Moves, or is nil.
	Record, Moves *mvccpb.KeyValue
}

// GroupSessions returns the sessions in kvs, in the order in which they joined. It ignores those that joined after
// servers was read, whose state is unknown, and keys of any other form.
func (r *Registry) GroupSessions(kvs []*mvccpb.KeyValue, servers *Servers) (sessions []StoredSession) {
	byKey := make(map[string]*mvccpb.KeyValue, len(kvs))
	for _, kv := range kvs {
		byKey[string(kv.Key)] = kv
	}
	for key, kv := range byKey {
		instance, leaseText, _ := strings.Cut(strings.TrimPrefix(key, r.Prefixes.Sessions), "/")
		if lease, err := strconv.ParseInt(leaseText, 16, 64); err == nil && kv.CreateRevision <= servers.Rev {
			sessions = append(sessions, StoredSession{instance, lease, kv, byKey[key+movesSuffix]})
		}
	}
	slices.SortFunc(sessions, func(a, b StoredSession) int { return cmp.Compare(a.Record.CreateRevision, b.Record.CreateRevision) })
	return sessions
}

// IsLive reports whether the session's lease still has its live key in servers.
func (s StoredSession) IsLive(servers *Servers) bool {
	instance := servers.Instance(s.Instance)
	return instance != nil && instance.Lease == s.Lease
}

// buildSessionPut returns the write of the session's record, for the transaction that writes instance.
func (s *Session) buildSessionPut(instance *record.Instance) clientv3.Op {
	s.stored = record.Session{
		Host: instance.Host, PID: instance.PID, Started: instance.Started, Joined: s.stored.Joined,
		LastSeen: instance.Clock, Draining: instance.Draining,
	}
	return clientv3.OpPut(s.reg.sessionKey(s.ID, s.Lease), record.Encode(&s.stored))
}

// RecordEnd stores why the session has ended. It needs no lease.
func (s *Session) RecordEnd(ctx context.Context, now record.Time, cause record.EndCause, message string) error {
	ended := s.stored
	ended.LastSeen, ended.Cause, ended.Message = now, cause, record.TruncateText(message, record.MaxMessage)
	_, err := s.reg.KV.Txn(ctx, nil, []clientv3.Op{clientv3.OpPut(s.reg.sessionKey(s.ID, s.Lease), record.Encode(&ended))}, nil)
	return err
}

// TrimSessions deletes the ended sessions beyond the newest MaxDepartures. Only a join adds a session, so a call after
// each join bounds them.
func (r *Registry) TrimSessions(ctx context.Context, servers *Servers) error {
	kvs, err := r.KV.Collect(ctx, etcdkv.Prefix(r.Prefixes.Sessions), 0, clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	ended := slices.DeleteFunc(r.GroupSessions(kvs, servers), func(s StoredSession) bool { return s.IsLive(servers) })
	slices.SortFunc(ended, func(a, b StoredSession) int { return cmp.Compare(b.Record.ModRevision, a.Record.ModRevision) })
	var writes []*etcdkv.Write
	for _, session := range ended[min(len(ended), MaxDepartures):] {
		write := etcdkv.DeleteUnchanged(string(session.Record.Key), session.Record.ModRevision)
		write.Delete(string(session.Record.Key) + movesSuffix)
		writes = append(writes, write)
	}
	_, _, err = r.KV.Apply(ctx, nil, writes...)
	return err
}

// RecordMoves adds moves to the newest session of instance that is draining or has ended in servers. It does nothing
// if there is none, as for an instance of the first release. After an error the moves may have been added.
func (t *Term) RecordMoves(ctx context.Context, servers *Servers, instance string, moves []record.Move, now record.Time) error {
	for {
		found, _, err := t.reg.KV.Read(ctx, etcdkv.Prefix(t.reg.Prefixes.Sessions+instance+"/"))
		if err != nil {
			return err
		}
		sessions := slices.DeleteFunc(t.reg.GroupSessions(found[0], servers), func(s StoredSession) bool {
			return s.IsLive(servers) && !servers.Instance(instance).Draining
		})
		if len(sessions) == 0 {
			return nil
		}
		session, stored := sessions[len(sessions)-1], &record.Moves{First: now}
		if session.Moves != nil {
			if stored, err = etcdkv.Decode[record.Moves](session.Moves); err != nil {
				return err
			}
		}
		for _, move := range moves {
			stored.Add(move)
		}
		write, key := &etcdkv.Write{}, string(session.Record.Key)
		write.Guard(etcdkv.CreatedAt(key, session.Record.CreateRevision), etcdkv.ModifiedAt(key+movesSuffix, session.Moves.GetModRevision()))
		write.Put(key+movesSuffix, record.Encode(stored))
		if applied, _, err := t.Apply(ctx, write); err != nil || applied > 0 {
			return err
		}
	}
}
