package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// ErrNoSilence means that no active silence has a pattern.
var ErrNoSilence = errors.New("no such silence")

// Silence drops the alerts of some jobs on every route.
type Silence struct {
	// Pattern identifies the silence. It is a job's name, or a pattern of [path.Match].
	Pattern string    `json:"pattern"`
	Start   time.Time `json:"start"`
	End     time.Time `json:"end"`
	// Actor and Reason are those of the call that set End.
	Actor  string `json:"actor,omitzero"`
	Reason string `json:"reason,omitzero"`
}

func newSilence(stored *record.Silence) Silence {
	return Silence{Pattern: stored.Pattern, Start: stored.Start.Time(), End: stored.End.Time(), Actor: stored.Actor, Reason: stored.Reason}
}

// Covers reports whether the pattern matches job or, if job is a step, its workflow.
func (s Silence) Covers(job *Job) bool { return record.MatchesJob(s.Pattern, job.Name, job.StepOf()) }

// Silences returns the active silences, sorted by pattern.
func (c *Client) Silences(ctx context.Context) ([]Silence, error) {
	stored, err := c.registry().ReadSilences(ctx)
	if err != nil {
		return nil, err
	}
	silences, now := []Silence{}, record.At(time.Now())
	for _, silence := range stored.List {
		if silence.End > now {
			silences = append(silences, newSilence(silence))
		}
	}
	return silences, nil
}

// Silence drops the alerts of the jobs that pattern names or matches, including those that routes have queued, for a
// duration from a second to 366 days. It returns [ErrNoJob] if pattern selects no job. If pattern is silenced
// already, the later end applies. A job that is still failing at the end gets its newest dropped alerts then.
func (c *Client) Silence(ctx context.Context, pattern string, duration time.Duration) (Silence, error) {
	if err := checkIncidentDuration(duration); err != nil {
		return Silence{}, err
	}
	_, servers, err := c.selectJobs(ctx, []string{pattern})
	if err != nil {
		return Silence{}, err
	}
	reg, now := c.registry(), getClusterTime(servers)
	for {
		stored, err := reg.ReadSilences(ctx)
		if err = cmp.Or(err, stored.Unreadable[pattern]); err != nil {
			return Silence{}, err
		}
		next := &record.Silence{Pattern: pattern, Start: now, End: now.Add(duration), Reason: registry.GetReason(ctx)}
		if reg.Actor != nil {
			next.Actor = record.TruncateText(reg.Actor.Name, record.MaxAuditText)
		}
		write, all := &etcdkv.Write{}, etcdkv.Prefix(reg.SilenceKey(""))
		write.Guard(etcdkv.UnchangedSince(all.From, all.To, stored.Rev))
		switch old := findSilence(stored, pattern); {
		case old != nil && old.End >= next.End:
			return newSilence(old), nil
		case old != nil && old.End > now:
			next.Format, next.Start = old.Format, old.Start
		case old == nil && len(stored.List) >= record.MaxSilences:
			oldest := slices.MinFunc(stored.List, func(a, b *record.Silence) int { return cmp.Compare(a.End, b.End) })
			if oldest.End > now {
				return Silence{}, fmt.Errorf("the namespace has %d active silences, which is the limit; end some, or use a wider pattern", record.MaxSilences)
			}
			write.Delete(reg.SilenceKey(oldest.Pattern))
		}
		write.Put(reg.SilenceKey(pattern), record.Encode(next))
		entry := record.AuditEntry{Action: "silence", Target: pattern, Detail: "until " + formatTime(next.End.Time())}
		if applied, _, err := reg.Commit(ctx, registry.Command{Write: write, Entry: entry}); err != nil {
			return Silence{}, err
		} else if applied > 0 {
			return newSilence(next), nil
		}
	}
}

// Unsilence ends the silence that has exactly this pattern, or returns [ErrNoSilence].
func (c *Client) Unsilence(ctx context.Context, pattern string) error {
	reg := c.registry()
	servers, err := reg.ReadServers(ctx)
	if err != nil {
		return err
	}
	for now := getClusterTime(servers); ; {
		stored, err := reg.ReadSilences(ctx)
		if err = cmp.Or(err, stored.Unreadable[pattern]); err != nil {
			return err
		}
		silence := findSilence(stored, pattern)
		if silence == nil || silence.End <= now {
			return fmt.Errorf("pattern %q: %w", record.TruncateText(pattern, record.MaxName), ErrNoSilence)
		}
		silence.End = now // the record stays, for routes that have yet to drop its alerts
		write := &etcdkv.Write{}
		write.Guard(etcdkv.ModifiedAt(reg.SilenceKey(pattern), silence.Rev))
		write.Put(reg.SilenceKey(pattern), record.Encode(silence))
		if applied, _, err := reg.Commit(ctx, registry.Command{Write: write, Entry: record.AuditEntry{Action: "unsilence", Target: pattern}}); applied > 0 || err != nil {
			return err
		}
	}
}

func findSilence(silences registry.Silences, pattern string) *record.Silence {
	if i := slices.IndexFunc(silences.List, func(silence *record.Silence) bool { return silence.Pattern == pattern }); i >= 0 {
		return silences.List[i]
	}
	return nil
}
