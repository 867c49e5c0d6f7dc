package journal

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
)

// Attempt is one call of a handler.
type Attempt struct {
	Call
	Lease      *Lease
	Start, End time.Time // without a Status, End is the last time at which its process was alive
	Status     Status
	Cause      error   // of its context when it returned; not stored in a file
	Saved      int     // the counter of its last acknowledged checkpoint
	Records    []int64 // that it processed
}

// HasEnded reports whether the handler has returned.
func (a *Attempt) HasEnded() bool { return a.Status != "" }

func (a *Attempt) String() string {
	name := fmt.Sprintf("%s of %d", a.RunID, a.Count)
	if a.Timer != "" {
		name = fmt.Sprintf("%s, version %d of timer %q", a.RunID, a.Version, a.Timer)
	}
	return fmt.Sprintf("[%s, attempt %d, token %d, recovered %t, on %s from %s to %s, status %q, cause %v]", name, a.Number,
		a.Token, a.Recovered, cmp.Or(a.Lease.Process.Name, a.Instance), formatTime(a.Start), formatTime(a.End), a.Status, a.Cause)
}

func formatTime(t time.Time) string { return t.UTC().Format("15:04:05.000") }

// Attempts is a list of attempts, ordered by Start.
type Attempts []*Attempt

// Merge returns the attempts of all lists, ordered by Start.
func Merge(lists ...Attempts) Attempts {
	return slices.SortedStableFunc(slices.Values(slices.Concat(lists...)), compareStarts)
}

func compareStarts(a, b *Attempt) int { return a.Start.Compare(b.Start) }

func compareTokens(a, b *Attempt) int {
	return cmp.Or(cmp.Compare(a.Token, b.Token), compareStarts(a, b))
}

// HasStatus reports whether one of the attempts has status.
func (as Attempts) HasStatus(status Status) bool {
	return slices.ContainsFunc(as, func(a *Attempt) bool { return a.Status == status })
}

// Filter returns the attempts that match.
func (as Attempts) Filter(match func(*Attempt) bool) Attempts {
	return slices.DeleteFunc(slices.Clone(as), func(a *Attempt) bool { return !match(a) })
}

// ForJob returns the attempts of job.
func (as Attempts) ForJob(job string) Attempts {
	return as.Filter(func(a *Attempt) bool { return a.Job == job })
}

// FiredAfter returns the attempts whose fire time is after t.
func (as Attempts) FiredAfter(t time.Time) Attempts {
	return as.Filter(func(a *Attempt) bool { return a.Fire.After(t) })
}

// GroupByFire groups the scheduled attempts of one job by fire, oldest first.
func (as Attempts) GroupByFire() []Attempts {
	byFire := map[int64]Attempts{}
	for _, a := range as {
		if a.Request == "" {
			byFire[a.Fire.UnixMilli()] = append(byFire[a.Fire.UnixMilli()], a)
		}
	}
	var fires []Attempts
	for _, fire := range slices.Sorted(maps.Keys(byFire)) {
		fires = append(fires, byFire[fire])
	}
	return fires
}

// GetCompleteFires returns the scheduled fires of one job that have as many attempts as items.
func (as Attempts) GetCompleteFires() []Attempts {
	return slices.DeleteFunc(as.GroupByFire(), func(fire Attempts) bool { return len(fire) < fire[0].Count })
}

// GetHolders returns the instance of each item in the newest complete fire of one job, or nil.
func (as Attempts) GetHolders() map[int]string {
	fires := as.GetCompleteFires()
	if len(fires) == 0 {
		return nil
	}
	holders := map[int]string{}
	for _, a := range fires[len(fires)-1] {
		holders[a.Item] = a.Instance
	}
	return holders
}

// GetItemCounts returns the number of items that each instance ran in the newest complete fire of one job.
func (as Attempts) GetItemCounts() map[string]int {
	itemCounts := map[string]int{}
	for _, instance := range as.GetHolders() {
		itemCounts[instance]++
	}
	return itemCounts
}

// CheckNoOverlap checks that no two attempts of one job overlapped on an item or under different counts.
func (as Attempts) CheckNoOverlap() error {
	return as.CheckInferred(0, nil).Err(Overlap, CountsOverlap, StaleToken)
}

// CheckExactlyOnce checks the attempts of one job that had no fault and no skip: there are at least two scheduled fires,
// all but the newest are complete, and CheckEachItemOnce passes.
func (as Attempts) CheckExactlyOnce(period time.Duration) error {
	fires := as.GroupByFire()
	if len(fires) < 2 {
		return fmt.Errorf("got %d scheduled fires, want at least 2", len(fires))
	}
	return as.checkOnce(period, fires[len(fires)-2][0].Fire)
}

// CheckEachItemOnce checks the attempts of one job that had no fault and no skip: each item ran every scheduled fire
// from its first to its last once, without an overlap. With a zero period, the fires are those that any item ran.
func (as Attempts) CheckEachItemOnce(period time.Duration) error {
	return as.checkOnce(period, time.Time{})
}

// checkOnce derives a ledger with one result for each scheduled attempt, so that a repeat is a WrongResult.
func (as Attempts) checkOnce(period time.Duration, through time.Time) error {
	var ledger []admin.Run
	for _, a := range slices.Concat(as.GroupByFire()...) {
		if a.Recovered {
			return fmt.Errorf("%v is recovered, without a fault", a)
		}
		ledger = append(ledger, admin.Run{FireTime: a.Fire, Item: a.Item, Count: a.Count, State: admin.Succeeded})
	}
	history := as.inferHistory(period, ledger)
	history.Through = through
	return Check(history).Err(UnscheduledRun, LostRun, MissingResult, WrongResult, MixedCounts, Overlap, CountsOverlap, StaleToken)
}

// CheckInferred is Check for the attempts of one job whose settings, edits, requests and faults the test does not track.
// The job fires at multiples of period or, if that is zero, at the attempts' fire times. The caller selects the
// violations that apply with Report.Err.
func (as Attempts) CheckInferred(period time.Duration, ledger []admin.Run) *Report {
	return Check(as.inferHistory(period, ledger))
}

func (as Attempts) inferHistory(period time.Duration, ledger []admin.Run) *History {
	job := &JobHistory{Every: period, Ledger: ledger, isInferred: true}
	if len(as) > 0 {
		job.Name = as[0].Job
	}
	// All attempts count as the job's, so that a caller that omits ForJob gets violations rather than no check.
	renamed := make(Attempts, len(as))
	for i, a := range as {
		renamed[i] = new(*a)
		renamed[i].Job = job.Name
	}
	return &History{Jobs: []*JobHistory{job}, Processes: []*Process{{Attempts: renamed}}}
}
