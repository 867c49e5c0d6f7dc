package retention

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/dates"
	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// The ledger and outcomes of a namespace may use 1/budgetDivisor of etcd's quota.
	budgetDivisor = 8
	// A job keeps outcomesPerFire outcomes for each fire of its history, and at least minOutcomes.
	outcomesPerFire, minOutcomes = 10, 10_000

	// deadlineCheckPeriod is how long after a fire's deadline its results are retained for the alert routes.
	deadlineCheckPeriod = 2 * time.Minute

	// The interval between passes is minPassInterval, plus a delay for each key that a pass lists.
	minPassInterval, maxPassInterval = time.Second, 2 * time.Minute
	busyDelayPerKey                  = 200 * time.Microsecond
	idleDelayPerKey                  = 2 * time.Millisecond
)

// trimmer is the state of one term's passes over execution/.
type trimmer struct {
	election.Env
	gauge       *storageGauge
	scanner     *inventoryScanner
	lastResults map[string]*lastResults
	summaryRevs map[string]int64 // the revision of each job's summary
	losses      lossTracker
	// retention is the longest of any instance at the last pass.
	retention record.Retention

	rev        int64 // of the last pass
	lastPassAt time.Time
}

// runTrimmer bounds the keys under execution/. Each pass lists them all, so the interval between passes grows with
// the key count and shrinks with the growth rate.
func runTrimmer(ctx context.Context, env election.Env, gauge *storageGauge) {
	report := env.NewReporter("trimming the ledger")
	t := &trimmer{Env: env, gauge: gauge, scanner: &inventoryScanner{reg: env.Term.Registry()}}
	var retry backoff.Backoff
	for delay := maxPassInterval; ; { // the first storage status starts the first pass
		select {
		case <-ctx.Done():
			return
		case <-gauge.grown:
		case <-time.After(env.Term.Registry().KV.ScaleInterval(delay)):
			if gauge.isUnchangedSince(t.rev) && time.Since(t.lastPassAt) < min(t.retention.HistoryAge.D()/4, maxPassInterval) {
				continue
			}
		}
		var err error
		if delay, err = t.runPass(ctx); err == nil {
			retry.Reset()
		} else {
			delay, t.lastPassAt = max(minPassInterval, retry.Next()), time.Time{}
		}
		if ctx.Err() == nil && !errors.Is(err, etcdkv.ErrCompacted) { // a compaction removed the revision of the list
			report(err)
		}
	}
}

// runPass returns the delay until the next pass.
func (t *trimmer) runPass(ctx context.Context) (time.Duration, error) {
	began, budget := time.Now(), t.gauge.getBudget()
	inventory, err := t.scanner.ScanKeys(ctx)
	if err != nil {
		return 0, err
	}
	now := getTrustedTime(t.Env)
	// After an error only the budget applies. runSettingsSync reports it.
	settings, _ := ReadSettings(ctx, t.Term.Registry(), t.Cache.Servers(), now)
	t.retention = settings.Longest(defaultHistory)
	t.selectEvictions(inventory, budget, now)
	if err := t.retainLastResults(ctx, inventory); err != nil {
		return 0, err
	}
	// The first two steps put keys, which fails on a full etcd. The deletes must still run.
	err = errors.Join(t.summarize(ctx, inventory), t.recordLosses(ctx, inventory), deleteEvicted(ctx, t.Term, inventory), t.scanner.Sweep(ctx, t.Term, inventory, t.Cache),
		t.scanner.deleteExpiredData(ctx, t.Term, inventory, now))

	delay := 2*minPassInterval + time.Duration(inventory.Keys)*idleDelayPerKey
	if grown := getBytesWrittenAfter(inventory, t.rev); grown > 0 {
		delay = minPassInterval + time.Duration(inventory.Keys)*busyDelayPerKey
		if !t.lastPassAt.IsZero() { // run again before a quarter of the budget has been added
			seconds := began.Sub(t.lastPassAt).Seconds() * float64(budget/4) / float64(grown)
			delay = min(delay, time.Duration(min(seconds, maxPassInterval.Seconds())*float64(time.Second))-time.Since(began))
		}
	}
	t.rev, t.lastPassAt = inventory.Rev, began
	return min(max(delay, minPassInterval/4), maxPassInterval), err
}

// getBytesWrittenAfter returns the size of all keys that were written after rev.
func getBytesWrittenAfter(inventory *keyInventory, rev int64) (bytes int64) {
	for _, job := range inventory.Jobs {
		for _, collection := range job.Collections() {
			for _, key := range collection.Keys {
				if key.Rev > rev {
					bytes += key.Bytes
				}
			}
		}
	}
	return bytes
}

// selectEvictions marks the keys to delete. If now is zero, no age limit applies.
func (t *trimmer) selectEvictions(inventory *keyInventory, budget int64, now record.Time) {
	before := max(now.Add(-t.retention.HistoryAge.D()), 0)
	var ledgers, records []*evictionQueue
	unread := getFirstUnreadRevision(inventory.Followers, now)
	for _, jobKeys := range inventory.Jobs {
		job, _ := t.Cache.Job(jobKeys.Name)
		retainFromRevision := min(unread, getFirstUnreadRevision(jobKeys.Followers, now))
		if i := slices.IndexFunc(job.Requests, func(r *record.Request) bool { return r.NotBefore <= now }); i >= 0 {
			retainFromRevision = min(retainFromRevision, job.Requests[i].Rev)
		}
		ledger := newEvictionQueue(&jobKeys.Ledger, min(retainFromRevision, findFirstRevisionBeforeDeadline(job.Active, &jobKeys.Ledger, now)))
		ledgers = append(ledgers, ledger)
		fires := t.retention.History
		if job.Active != nil { // without it the count is unknown, and only the budget applies
			if job.Active.History > 0 {
				fires = job.Active.History
			}
			ledger.limitPages(fires, t.getItemCount(jobKeys.Name), before)
		}
		for _, collection := range jobKeys.Records {
			p := newEvictionQueue(collection, maxRevision)
			p.limitRecords(getOutcomeLimit(max(fires, t.retention.History)), before)
			records = append(records, p)
		}
	}
	enforceBudget(ledgers, records, budget)
}

// findFirstRevisionBeforeDeadline returns the first revision of pages that can have a result whose deadline has yet to be
// checked. A check takes a trimmed result for a success.
func findFirstRevisionBeforeDeadline(active *record.Active, pages *keyCollection, now record.Time) int64 {
	first := int64(maxRevision)
	if active == nil || active.Deadline() == "" {
		return first
	}
	deadline, err := dates.ParseDeadline(active.Deadline(), "")
	if err != nil { // it is never checked
		return first
	}
	for _, page := range pages.Keys {
		if page.At.Add(deadline.MaxDelay()+deadlineCheckPeriod) > now {
			first = min(first, page.Rev)
		}
	}
	return first
}

func getOutcomeLimit(fires int) int {
	return max(outcomesPerFire*min(fires, math.MaxInt/outcomesPerFire), minOutcomes)
}

// getItemCount returns a job's running count, or 1 if that is unknown.
func (t *trimmer) getItemCount(name string) int {
	if job, _ := t.Cache.Job(name); job.Active != nil {
		return job.Active.Counts[0].Shards
	}
	return 1
}
