package retention

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

const (
	// defaultHistory is how many fires of each job the ledger keeps for a Config.History of zero.
	defaultHistory = 1000
	// settingsSyncInterval is how often the stored settings are updated while no instance joins or leaves.
	settingsSyncInterval = time.Minute
	// retentionGracePeriod is how long settings apply after the last instance with them has left.
	retentionGracePeriod = 24 * time.Hour
	// unpublishedGracePeriod is the same for instances that publish no settings, whose history is unlimited.
	unpublishedGracePeriod = time.Hour
)

// Settings is the retention settings that apply to a namespace.
type Settings struct {
	entries, stored []record.RetentionEntry
	storedRev       int64
}

// ReadSettings merges the stored settings with those of the live instances. Nothing expires if now
// is zero. If the record is unreadable, the error comes with settings that keep everything.
func ReadSettings(ctx context.Context, reg *registry.Registry, servers *registry.Servers, now record.Time) (Settings, error) {
	unlimited := Settings{entries: []record.RetentionEntry{{Retention: record.UnlimitedRetention}}}
	found, _, err := reg.KV.Read(ctx, etcdkv.Key(reg.Prefixes.Retention))
	if err != nil {
		return unlimited, err
	}
	var all Settings
	for _, kv := range found[0] {
		stored, err := etcdkv.Decode[record.Retentions](kv)
		if err != nil {
			return unlimited, err
		}
		all.stored, all.storedRev = stored.Entries, kv.ModRevision
	}
	for _, instance := range servers.Instances {
		all.add(record.RetentionEntry{Retention: *cmp.Or(instance.Retention, &record.UnlimitedRetention)})
	}
	for _, entry := range all.stored {
		if gracePeriod := retentionGracePeriod; entry.Expires == 0 && now != 0 {
			if entry.Retention == record.UnlimitedRetention {
				gracePeriod = unpublishedGracePeriod
			}
			entry.Expires = now.Add(gracePeriod)
		}
		if now == 0 || entry.Expires > now {
			all.add(entry)
		}
	}
	slices.SortFunc(all.entries, func(a, b record.RetentionEntry) int {
		return cmp.Or(cmp.Compare(a.History, b.History), cmp.Compare(a.HistoryAge, b.HistoryAge))
	})
	return all, nil
}

func (s *Settings) add(entry record.RetentionEntry) {
	if !slices.ContainsFunc(s.entries, func(e record.RetentionEntry) bool { return e.Retention == entry.Retention }) {
		s.entries = append(s.entries, entry)
	}
}

// Longest returns the largest History, with defaultHistory in place of zero, and the largest
// HistoryAge. Without any settings it returns record.UnlimitedRetention.
func (s Settings) Longest(defaultHistory int) (longest record.Retention) {
	for _, entry := range s.entries {
		longest.History = max(longest.History, cmp.Or(entry.History, defaultHistory))
		longest.HistoryAge = max(longest.HistoryAge, entry.HistoryAge)
	}
	return cmp.Or(longest, record.UnlimitedRetention)
}

// SyncSettings stores what ReadSettings returns, by compare-and-swap, if that differs from the record.
func SyncSettings(ctx context.Context, reg *registry.Registry, servers *registry.Servers, now record.Time) error {
	for {
		all, err := ReadSettings(ctx, reg, servers, now)
		if err != nil || slices.Equal(all.entries, all.stored) {
			return err
		}
		write := &etcdkv.Write{}
		write.Guard(etcdkv.ModifiedAt(reg.Prefixes.Retention, all.storedRev))
		write.Put(reg.Prefixes.Retention, record.Encode(&record.Retentions{Entries: all.entries}))
		if applied, _, err := reg.KV.Apply(ctx, nil, write); err != nil || applied > 0 {
			return err
		}
	}
}

// getTrustedTime returns the current time, or zero if this instance's clock is skewed.
func getTrustedTime(env election.Env) record.Time {
	if self := env.Cache.Servers().Instance(env.Session.ID); self == nil || self.Skewed {
		return 0
	}
	return env.Now()
}

// runSettingsSync stores the instances' retention settings, so that they apply through a restart.
func runSettingsSync(ctx context.Context, env election.Env) {
	report := env.NewReporter("storing the retention settings")
	var nextSync time.Time
	env.Cache.Reconcile(ctx, report, func(changes registry.Changes) (time.Duration, error) {
		if delay := time.Until(nextSync); !changes.Members && delay > 0 {
			return delay, nil
		}
		err := SyncSettings(ctx, env.Term.Registry(), env.Cache.Servers(), getTrustedTime(env))
		if nextSync = (time.Time{}); err == nil {
			nextSync = time.Now().Add(settingsSyncInterval)
		}
		return settingsSyncInterval, err
	})
}

// isCompactionDisabled reports whether a live instance has set NoCompaction.
func isCompactionDisabled(env election.Env) bool {
	return slices.ContainsFunc(env.Cache.Servers().Instances, func(i *registry.Instance) bool { return i.NoCompaction })
}
