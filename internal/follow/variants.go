package follow

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/background"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

const (
	// rolloutPeriod is how long an edited definition may run concurrently with the old one and still replace it.
	// Definitions that run together for longer are independent.
	rolloutPeriod = time.Hour
	// upgradePeriod is the same for a position without a definition.
	upgradePeriod = 30 * 24 * time.Hour
	// idleCheckCount is how many consecutive checks, a lease TTL apart, must find a replaced variant
	// without a process before it is deleted. A restart is shorter.
	idleCheckCount = 3
	// maxVariantAge is how long after its last use a variant is kept. The ledger waits for it for less.
	maxVariantAge = 35 * 24 * time.Hour
)

// runVariant follows under the variant that has the follower's Definition.
func (f *Follower) runVariant(stop, leased context.Context, session *registry.Session) {
	ctx, cancel := context.WithCancel(stop)
	defer cancel()
	defer context.AfterFunc(leased, cancel)()
	errorLog := errorlog.Reporter{Log: f.Log, Message: "cannot select the follower's position"}
	var variant *ledger.Variant
	err := backoff.Retry{Report: errorLog.Report}.Do(ctx, func() (err error) {
		variant, err = f.joinVariant(ctx, session)
		return err
	})
	if err != nil {
		return
	}
	f.Feed = f.Feed.WithName(variant.Name)
	defer background.Start(ctx, func(ctx context.Context) { f.removeReplacedVariant(ctx, variant, session.TTL) })()
	f.Run(stop, leased, session)
}

// joinVariant registers the session with its variant, and gives a new variant its first position.
func (f *Follower) joinVariant(ctx context.Context, session *registry.Session) (*ledger.Variant, error) {
	for {
		set, err := f.Feed.ReadVariants(ctx)
		if err != nil {
			return nil, err
		}
		variant := f.selectVariant(set)
		joined, err := set.Join(ctx, session, variant)
		if err != nil {
			return nil, err
		}
		if !joined {
			continue
		}
		if variant.Position == nil && variant.Source != "" {
			if err := f.Feed.WithName(variant.Name).CopyFrom(ctx, f.Feed.WithName(variant.Source), f.adjustCopiedPosition, f.Definition.Covers); err != nil {
				return nil, fmt.Errorf("copying the position of %q: %w", variant.Source, err)
			}
		}
		for _, other := range slices.Clone(set.Variants) {
			if other != variant && !other.Live && (other.Position == nil || time.Since(other.Position.Updated.Time()) > maxVariantAge) {
				if removed, _ := set.Remove(ctx, other); !removed {
					break // the set is outdated; the next join tries again
				}
			}
		}
		return variant, nil
	}
}

// selectVariant returns the variant for the follower's Definition, which it adds to set if necessary.
func (f *Follower) selectVariant(set *ledger.VariantSet) *ledger.Variant {
	if i := slices.IndexFunc(set.Variants, func(v *ledger.Variant) bool { return f.Definition.Equal(v.Definition) }); i >= 0 {
		return set.Variants[i]
	}
	variant := &ledger.Variant{FollowerVariant: record.FollowerVariant{Name: f.Feed.BaseName(), Definition: f.Definition}}
	if len(set.Variants) > 0 {
		source := slices.MinFunc(set.Variants, f.compareSources)
		replaces := f.replacesVariant(source)
		if replaces && !f.FromStart && (source.Definition == nil || !source.Live) {
			source.Definition, source.ReplacesUntil = f.Definition, 0
			return source
		}
		variant.Name += ledger.VariantSeparator + strings.ToLower(rand.Text()[:8])
		if replaces || !f.FromStart {
			variant.Source = source.Name
		}
		if period := rolloutPeriod; replaces {
			if source.Definition == nil {
				period = upgradePeriod
			}
			variant.ReplacesUntil = record.At(time.Now().Add(period))
		}
	}
	set.Variants = append(set.Variants, variant)
	return variant
}

// replacesVariant reports whether the follower's Definition is a new version of other's. A FromStart
// follower is a full copy of the ledger, so no other destination can replace it.
func (f *Follower) replacesVariant(other *ledger.Variant) bool {
	return other.Definition == nil || !f.FromStart && f.Definition.IsEditOf(other.Definition)
}

// compareSources orders variants by how likely each is the follower's previous version: first those
// that it replaces, then those without a process, then the most recently used.
func (f *Follower) compareSources(a, b *ledger.Variant) int {
	rank := func(v *ledger.Variant) (rank int) {
		if !f.replacesVariant(v) {
			rank += 2
		}
		if v.Live {
			rank++
		}
		return rank
	}
	updated := func(v *ledger.Variant) record.Time { return cmp.Or(v.Position, &record.Follower{}).Updated }
	return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(updated(b), updated(a)))
}

// adjustCopiedPosition rewinds the position of a FromStart follower, since its source may have written
// to other destinations. Only pages that were trimmed before the source read them count as a gap.
func (f *Follower) adjustCopiedPosition(position *record.Follower) {
	if f.FromStart {
		position.Rev, position.Began = 0, max(position.Began, position.Rev)
	}
}

// removeReplacedVariant deletes the variant that variant replaces once it has no process, so that the
// ledger stops waiting for it.
func (f *Follower) removeReplacedVariant(ctx context.Context, variant *ledger.Variant, interval time.Duration) {
	for idleChecks := 0; record.At(time.Now()) < variant.ReplacesUntil; {
		if set, err := f.Feed.ReadVariants(ctx); err == nil { // the Session reports that etcd is unreachable
			source := set.Find(variant.Source)
			if source == nil || !f.replacesVariant(source) {
				return
			}
			if idleChecks++; source.Live {
				idleChecks = 0
			} else if source.Definition == nil || idleChecks >= idleCheckCount {
				if removed, _ := set.Remove(ctx, source); removed {
					f.Log.Info("deleted the position of the follower's previous definition", "position", source.Name)
					return
				}
			}
		}
		if !backoff.Sleep(ctx, interval) {
			return
		}
	}
}

// Reserve stores a position at the start of the ledger if the follower has no variant, so that the
// ledger is kept while the follower's Definition is still unknown.
func Reserve(ctx context.Context, feed *ledger.Feed) error {
	set, err := feed.ReadVariants(ctx)
	if err == nil && len(set.Variants) == 0 {
		_, err = feed.Open(ctx, func(rev int64) record.Follower { return newPosition(rev, true, false) })
	}
	return err
}
