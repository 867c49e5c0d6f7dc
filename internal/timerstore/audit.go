package timerstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// newAuditEntry returns the entry of the command "timer <verb>", which consists of mutations. It has no payload.
func (s *Store) newAuditEntry(ctx context.Context, verb, detail string, mutations []*mutation) (record.AuditEntry, error) {
	entry := record.AuditEntry{Action: "timer " + verb, Job: s.Queue, Target: mutations[0].id, Detail: detail}
	if len(mutations) > 1 {
		entry.Target, entry.Detail = "", fmt.Sprintf("%d timers", len(mutations))
	}
	return s.Registry.NewCommandEntry(ctx, entry)
}

// describeSchedule returns the detail of the audit entry that sets t, or "" if the store's calls are not audited.
func (s *Store) describeSchedule(t Timer) string {
	switch {
	case s.Registry.Actor == nil:
		return ""
	case t.Cron == "":
		return "at " + record.At(t.At).String()
	}
	return strings.TrimSpace("cron " + t.Cron + " " + t.TimeZone)
}

// commitMutations is Commit for the writes of mutations, with their audit entries if the registry has an Actor. As in
// Registry.Commit, writes that only delete apply without entries while etcd is full.
func (s *Store) commitMutations(ctx context.Context, mutations []*mutation, writes []*etcdkv.Write) (applied []bool, err error) {
	var deletes []*etcdkv.Write
	if s.Registry.Actor != nil {
		deletes = etcdkv.CopyIfOnlyDeletes(writes)
		s.addAuditEntries(mutations, writes)
	}
	if applied, _, err = s.Commit(ctx, nil, writes); deletes == nil || !errors.Is(err, etcdkv.ErrNoSpace) {
		return applied, err
	}
	// etcd applies the write that crosses its quota. A guard then fails, and a retry would report an unknown timer.
	retried, _, retryErr := s.Commit(ctx, nil, deletes[len(applied):])
	if retryErr != nil || slices.Contains(retried, false) {
		return applied, err
	}
	return append(applied, retried...), nil
}

// addAuditEntries adds each call's unstored entry to its first write. Concurrent batches of one call put the same key.
func (s *Store) addAuditEntries(mutations []*mutation, writes []*etcdkv.Write) {
	hasEntry := map[*call]bool{}
	for i, m := range mutations {
		entry := m.call.auditEntry.Load()
		if m.hasAuditEntry = entry != nil && !hasEntry[m.call]; m.hasAuditEntry {
			hasEntry[m.call] = true
			s.Registry.AddAuditEntry(writes[i], *entry)
		}
	}
}
