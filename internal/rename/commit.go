package rename

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

// carriedKeys is the operator keys that move to the new name.
var carriedKeys = []string{record.KeyPaused, record.KeyCron, record.KeyShards, record.KeyDisabled, record.KeyTrigger}

// config is the keys under config/<job>/, by name.
type config map[string]*mvccpb.KeyValue

func newConfig(prefix string, kvs []*mvccpb.KeyValue) config {
	byName := config{}
	for _, kv := range kvs {
		byName[string(kv.Key[len(prefix):])] = kv
	}
	return byName
}

// commit ends the rename, unless a key of the old name was written after emptyRev. It returns its revision.
func (m *mover) commit(ctx context.Context, emptyRev int64) (int64, error) {
	reg, write := m.reg, &etcdkv.Write{}
	sourcePrefix, targetPrefix, execution := reg.ConfigKey(m.From, ""), reg.ConfigKey(m.To, ""), reg.ExecutionKey(m.From)
	found, readRev, err := reg.KV.Read(ctx, etcdkv.Prefix(sourcePrefix), etcdkv.Prefix(targetPrefix), etcdkv.Prefix(execution))
	if err != nil {
		return 0, err
	}
	source, target := newConfig(sourcePrefix, found[0]), newConfig(targetPrefix, found[1])
	if source[record.KeyDeleted] != nil || target[record.KeyDeleted] != nil {
		return 0, errChanged
	}
	write.Guard(etcdkv.UnchangedSince(execution, etcdkv.PrefixEnd(execution), emptyRev),
		etcdkv.UnchangedSince(sourcePrefix, etcdkv.PrefixEnd(sourcePrefix), emptyRev), etcdkv.UnchangedSince(targetPrefix, etcdkv.PrefixEnd(targetPrefix), readRev))

	active := m.buildActive(string(target[record.KeySpec].GetValue()))
	write.Put(reg.ConfigKey(m.To, record.KeyActive), record.Encode(active))
	// Of two pauses, as after "pause --all --for 1h" during the deploy, the one without an end applies.
	isPaused, _ := jobconfig.ParseBool(string(source[record.KeyPaused].GetValue()))
	if isPaused && !slices.ContainsFunc(found[2], func(kv *mvccpb.KeyValue) bool { return string(kv.Key) == reg.PauseScopeKey(m.From) }) {
		delete(target, record.KeyPaused)
	}
	m.addDeclaredPause(write, source, target)
	if err := m.moveOperatorKeys(ctx, write, source, target); err != nil {
		return 0, err
	}
	for _, kv := range found[2] {
		key, value := string(kv.Key), kv.Value
		switch {
		case kv.Lease != 0 || strings.HasPrefix(key, execution+boundariesDirectory), key == reg.StartOnKey(m.From) && !m.KeepsStartOn:
			continue
		case key == reg.StartOnKey(m.From):
			value = rewrite(value, func(state *record.StartOnState) { state.Upstream = active.StartOn() })
		case key == ledger.SuccessesKey(reg, m.From):
			value = rewrite(value, func(summary *record.Successes) { summary.Rev = readRev })
		case target[record.KeyPaused] != nil: // the other keys describe the old name's pause
			continue
		}
		write.Put(reg.ExecutionKey(m.To)+key[len(execution):], string(value))
	}
	if err := m.moveStartOnPosition(ctx, write, active.StartOn()); err != nil {
		return 0, err
	}
	for _, prefix := range reg.ListStatePrefixes(m.From) {
		write.Delete(prefix, clientv3.WithPrefix())
	}

	ended := *m.Rename
	ended.Ended, ended.Active = m.Now(), nil
	write.Put(reg.ConfigKey(m.From, record.KeyActive), record.Encode(&ended))
	page := record.Encode(&record.Page{Instance: m.Session.ID, Epoch: active.Counts[0].Epoch, Count: active.Counts[0].Shards, RenamedFrom: m.From})
	write.Put(reg.LedgerKey(m.To)+record.FormatPageName(ended.Ended.Time(), 0, readRev, 0, len(page)), page)
	reg.AddAuditEntry(write, record.AuditEntry{Source: record.SourceInstance, Actor: m.Session.ID, Action: "rename", Job: m.To, Detail: "from " + m.From})
	return m.apply(ctx, write)
}

// buildActive returns the first Active of the new name. It has the old schedule and counts, which the config reconciler
// changes as for any deploy before anything runs. It has the annotations of spec, which name other jobs by their new
// names, and its selector, which the leader applies at once.
func (m *mover) buildActive(spec string) *record.Active {
	active := *m.Active
	if settings := decodeSettings(spec); settings.Shards != 0 {
		active.Annotations, active.Placement.Selector = settings.Annotations, settings.Placement.Selector
	}
	active.Annotate(record.AnnotationRenamedFrom, m.From)
	active.SetMembership(m.Active.GetMembership())
	active.InputDigest = ""
	return &active
}

// addDeclaredPause adds a pause to write and to target, if the new name's spec is the job's first that declares one.
// The config reconciler does that only for a spec that it stores itself.
func (m *mover) addDeclaredPause(write *etcdkv.Write, source, target config) {
	keys := map[string]string{record.KeySpec: string(source[record.KeySpec].GetValue())}
	if paused := cmp.Or(target[record.KeyPaused], source[record.KeyPaused]); paused != nil {
		keys[record.KeyPaused] = string(paused.Value)
	}
	if jobconfig.NeedsDeclaredPause(string(target[record.KeySpec].GetValue()), keys, m.Active) {
		target[record.KeyPaused] = &mvccpb.KeyValue{}
		m.reg.PutDeclaredPause(write, m.To, m.Session.ID)
	}
}

// moveOperatorKeys adds the move of the old name's operator keys to write. A key that an operator has written under the
// new name takes precedence.
func (m *mover) moveOperatorKeys(ctx context.Context, write *etcdkv.Write, source, target config) error {
	lastEdits, err := m.reg.ReadLastEdits(ctx, m.From)
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(source)) {
		kv := source[name]
		if name == record.KeyActive {
			continue
		}
		if write.Delete(string(kv.Key)); !slices.Contains(carriedKeys, name) {
			continue
		}
		write.Guard(etcdkv.ModifiedAt(string(kv.Key), kv.ModRevision))
		if restoration := &m.Session.Restoration; name == record.KeyTrigger && kv.ModRevision <= restoration.Rev {
			// Only the key's revision shows that the source of a backup may have run it.
			request := &record.Request{Kind: record.KindTrigger, Created: m.Now(), Fire: m.Now(), WhilePaused: m.Active.Paused, MayRepeat: true}
			if err := registry.SetRequestEpoch(request, m.Active); err != nil {
				return err
			}
			write.Put(m.reg.RequestKey(m.To, fmt.Sprint("key-", kv.ModRevision+restoration.TokenOffset)), record.Encode(request))
		} else if target[name] == nil {
			write.Put(m.reg.ConfigKey(m.To, name), string(kv.Value))
			if entry := lastEdits[name]; entry != nil {
				write.Put(m.reg.LastEditKey(m.reg.ConfigKey(m.To, name)), record.Encode(entry))
			}
		}
	}
	return nil
}

// moveStartOnPosition adds to write the move of the job's position in its upstream job's ledger. That job can be in the
// middle of its own rename, so the position can be under either of its names.
func (m *mover) moveStartOnPosition(ctx context.Context, write *etcdkv.Write, newUpstream string) error {
	oldUpstream := m.Active.StartOn()
	if oldUpstream == "" {
		return nil
	}
	resolved, err := m.reg.ResolveName(ctx, oldUpstream)
	if err != nil {
		return err
	}
	for _, upstream := range slices.Compact(slices.Sorted(slices.Values([]string{oldUpstream, resolved, newUpstream}))) {
		key := m.reg.StartOnPositionKey(upstream, m.From)
		found, _, err := m.reg.KV.Read(ctx, etcdkv.Key(key))
		if err != nil {
			return err
		}
		if len(found[0]) == 0 {
			write.Guard(etcdkv.ModifiedAt(key, 0))
			continue
		}
		write.Guard(etcdkv.ModifiedAt(key, found[0][0].ModRevision))
		if write.Delete(key); m.KeepsStartOn {
			write.Put(m.reg.StartOnPositionKey(upstream, m.To), string(found[0][0].Value))
		}
	}
	return nil
}
