package admin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// Pause stops a job's scheduled fires until Resume. Runs in progress finish, a fire due within 200 ms still starts,
// and triggers still run.
func (c *Client) Pause(ctx context.Context, job string) error {
	return c.Set(ctx, job, record.KeyPaused, "true")
}

// Resume ends a pause. The fires inside it are recorded as skipped and do not run later.
func (c *Client) Resume(ctx context.Context, job string) error {
	return c.Unset(ctx, job, record.KeyPaused)
}

// SetCron overrides the schedule in the job's code, through every restart and deploy.
func (c *Client) SetCron(ctx context.Context, job, cron string) error {
	return c.Set(ctx, job, record.KeyCron, cron)
}

// SetShards overrides the count in the job's code. The new count starts once the old one's runs have
// ended or yielded. It fails if the change would repeat checkpointed work or drop a timed trigger.
func (c *Client) SetShards(ctx context.Context, job string, shards int) error {
	return c.Set(ctx, job, record.KeyShards, strconv.Itoa(shards))
}

// Set writes one of a job's operator keys: "paused", "cron", "shards" or "disabled". Unlike a put with etcdctl, it
// rejects an invalid value and stores nothing.
func (c *Client) Set(ctx context.Context, job, key, value string) error {
	entry := record.AuditEntry{Action: "set", Detail: value}
	if isPaused, _ := jobconfig.ParseBool(value); key == record.KeyPaused && isPaused {
		entry = record.AuditEntry{Action: "pause"}
	}
	return c.editKey(ctx, job, key, entry, func(stored *registry.Job) (*string, error) {
		if key == record.KeyTrigger {
			return nil, errors.New("the key \"trigger\" is not a setting; trigger the job instead")
		}
		var candidate record.Active
		if stored.Active != nil {
			candidate.Settings = stored.Active.Settings
		}
		if err := jobconfig.Apply(&candidate, key, value); err != nil && key == record.KeyCron {
			return nil, err // err already quotes the expression
		} else if err != nil {
			return nil, fmt.Errorf("%s %q: %w", key, record.TruncateText(value, 100), err)
		}
		return &value, nil
	})
}

// Unset deletes an operator key, so that the code's value applies again. It also deletes a mistyped key, a "trigger"
// that no instance has consumed, and an unreadable "spec" or "active", which an instance then rewrites.
func (c *Client) Unset(ctx context.Context, job, key string) error {
	entry := record.AuditEntry{Action: "unset"}
	if key == record.KeyPaused {
		entry.Action = "resume"
	}
	return c.editKey(ctx, job, key, entry, func(stored *registry.Job) (*string, error) {
		_, exists := stored.Keys.Lookup(key)
		switch {
		case key == record.KeyActive && stored.Active == nil, key == record.KeySpec && isKeyRefused(stored, key):
		case key == record.KeyTrigger && stored.TriggerRev != 0:
		case key == record.KeyActive, key == record.KeySpec, key == record.KeyDeleted, key == record.KeyRenameWait:
			return nil, fmt.Errorf("%q is not an operator's key", key)
		case !exists && !slices.Contains([]string{record.KeyPaused, record.KeyCron, record.KeyShards, record.KeyDisabled}, key):
			return nil, fmt.Errorf("it has no key %q; operators can set paused, cron, shards and disabled", key)
		}
		return nil, nil
	})
}

func isKeyRefused(job *registry.Job, key string) bool {
	return job.Active == nil || slices.ContainsFunc(job.Active.Refused, func(r record.Refusal) bool { return r.Key == key })
}

// DisableItems pauses some of a job's items. Their fires and requests are recorded as skipped, but a
// workflow run waits for them.
func (c *Client) DisableItems(ctx context.Context, job string, items ...int) error {
	return c.editDisabled(ctx, job, "pause", items, func(disabled record.Items, count int) (record.Items, error) {
		if i := slices.IndexFunc(items, func(item int) bool { return item < 0 || item >= count }); i >= 0 {
			return nil, fmt.Errorf("it has no item %d; its items are 0 to %d", items[i], count-1)
		}
		return newItemSet(slices.Concat(disabled, items)), nil
	})
}

// EnableItems undoes DisableItems.
func (c *Client) EnableItems(ctx context.Context, job string, items ...int) error {
	enabled := newItemSet(items)
	return c.editDisabled(ctx, job, "resume", items, func(disabled record.Items, _ int) (record.Items, error) {
		return slices.DeleteFunc(slices.Clone(disabled), enabled.Has), nil
	})
}

func newItemSet(items []int) record.Items { return slices.Compact(slices.Sorted(slices.Values(items))) }

func (c *Client) editDisabled(ctx context.Context, job, action string, items []int, change func(record.Items, int) (record.Items, error)) error {
	entry := record.AuditEntry{Action: action, Detail: "items " + newItemSet(items).String()}
	return c.editKey(ctx, job, record.KeyDisabled, entry, func(stored *registry.Job) (*string, error) {
		if stored.Active == nil {
			return nil, ErrNoJob
		}
		disabled, err := record.ParseItems(jobconfig.TrimValue(stored.Keys.Get(record.KeyDisabled)))
		if err != nil {
			disabled = stored.Active.Disabled
		}
		if disabled, err = change(disabled, jobconfig.Preview(maps.Collect(stored.Keys.All), stored.Active).Shards); err != nil || len(disabled) == 0 {
			return nil, err
		}
		return new(disabled.String()), jobconfig.Apply(&record.Active{Settings: stored.Active.Settings}, record.KeyDisabled, disabled.String())
	})
}

// editKey sets key to getValue's result by compare-and-swap, or deletes it if the result is nil. It writes
// nothing if that would change nothing.
func (c *Client) editKey(ctx context.Context, job, key string, entry record.AuditEntry, getValue func(*registry.Job) (*string, error)) error {
	for {
		stored, _, err := c.reader().ReadJob(ctx, job)
		if err != nil {
			return err
		}
		if stored.Deleted() {
			return status.WrapJobError(job, fmt.Errorf("%w: it is being deleted", ErrNoJob))
		}
		text, err := getValue(stored)
		if err == nil && key == record.KeyShards && stored.Active != nil {
			err = c.checkCountChange(ctx, stored, text)
		}
		if err != nil {
			return status.WrapJobError(job, err)
		}
		if isUnchanged, err := c.isKeyUnchanged(ctx, stored, key, text); isUnchanged || err != nil {
			return status.WrapJobError(job, err)
		}
		if done, err := c.registry().Edit(ctx, stored, key, text, entry); done || err != nil {
			return status.WrapJobError(job, err)
		}
	}
}

// isKeyUnchanged reports whether writing value to key would have no effect. Nil deletes the key.
func (c *Client) isKeyUnchanged(ctx context.Context, job *registry.Job, key string, value *string) (bool, error) {
	current, exists := job.Keys.Lookup(key)
	switch {
	case key == record.KeyActive:
		return job.ActiveRev == 0, nil
	case key == record.KeyTrigger:
		return job.TriggerRev == 0, nil
	case value == nil:
		return !exists, nil
	case !exists || current != *value:
		return false, nil
	case key != record.KeyPaused:
		return true, nil
	}
	pause, err := c.reader().ReadPause(ctx, job) // a plain pause replaces an automatic or a timed one, and that of PauseAll
	return pause.Reason == nil && pause.Scope == nil, err
}

// checkCountChange returns why the job's instances would refuse value for the shards key. Nil deletes the key.
func (c *Client) checkCountChange(ctx context.Context, job *registry.Job, value *string) error {
	keys := maps.Collect(job.Keys.All)
	if delete(keys, record.KeyShards); value != nil {
		keys[record.KeyShards] = *value
	}
	lock, err := itemstore.ReadCountLock(ctx, c.registry(), job, keys)
	if shards := jobconfig.Preview(keys, job.Active).Shards; lock != nil && shards != lock.Shards {
		return fmt.Errorf("shards cannot change to %d: %s", shards, lock.Reason)
	}
	return err
}
