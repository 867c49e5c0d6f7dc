// Package cron parses cron expressions and finds their fire times.
//
// A Schedule is a rule, which yields instants, minus its blocked periods. All searches use Unix times, so they do
// not allocate.
package cron

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"
	"time"
)

// Rules fire only in these years, which makes every search finite.
const (
	firstYear = 1970
	lastYear  = 2399
)

const (
	secondsPerDay = 24 * 60 * 60

	// horizon is the end of lastYear in Unix seconds.
	horizon       int64 = 13_569_465_600
	horizonMillis       = horizon * 1000

	maxExclusions = 10_000
)

// A rule yields fire times in Unix milliseconds. Arguments lie in [0, horizonMillis].
type rule interface {
	// first returns the earliest fire at or after t.
	first(t int64) (int64, bool)
	// last returns the newest fire at or before t.
	last(t int64) (int64, bool)
	// count returns the number of fires in [from, to).
	count(from, to int64) int64
	describe() string
}

// A period is the Unix milliseconds [from, to).
type period struct{ from, to int64 }

// Schedule is a set of fire times. It is immutable and safe for concurrent use.
type Schedule struct {
	rule    rule
	zone    *zone
	blocked []period // sorted and disjoint
}

// Location returns the zone in which the expression and the excluded dates are interpreted.
func (s *Schedule) Location() *time.Location { return s.zone.location }

// Describe returns the expression in English, without the zone and the limits set by Within.
func (s *Schedule) Describe() string { return s.rule.describe() }

// Next returns the first fire strictly after t, in t's location. The zero time means never.
func (s *Schedule) Next(t time.Time) time.Time {
	for from := clampUnixMilli(t) + 1; from < horizonMillis; {
		fire, ok := s.rule.first(from)
		if !ok {
			break
		}
		block, ok := s.blockAt(fire)
		if !ok {
			return time.UnixMilli(fire).In(t.Location())
		}
		from = block.to
	}
	return time.Time{}
}

// Prev returns the newest fire at or before t, in t's location. The zero time means none.
func (s *Schedule) Prev(t time.Time) time.Time {
	for through := clampUnixMilli(t); through >= 0; {
		fire, ok := s.rule.last(through)
		if !ok {
			break
		}
		block, ok := s.blockAt(fire)
		if !ok {
			return time.UnixMilli(fire).In(t.Location())
		}
		through = block.from - 1
	}
	return time.Time{}
}

// Count returns the number of fires in (after, through]. Its cost grows with the months in
// between, not with the fires.
func (s *Schedule) Count(after, through time.Time) int64 {
	from, to := clampUnixMilli(after)+1, clampUnixMilli(through)+1
	var n int64
	for _, block := range s.blockedAfter(from) {
		if block.from >= to {
			break
		}
		if from < block.from {
			n += s.rule.count(from, block.from)
		}
		from = block.to
	}
	if from < to {
		n += s.rule.count(from, to)
	}
	return n
}

// Within returns a copy limited to fires in [start, end] that are not on an excluded date. A zero
// start or end is open. An exclusion is a date such as "2027-12-25" or an inclusive range such as
// "2027-12-24..2027-12-26", in the schedule's zone.
func (s *Schedule) Within(start, end time.Time, exclude []string) (*Schedule, error) {
	if !end.IsZero() && end.Before(start) {
		return nil, fmt.Errorf("end %s is before start %s", end.Format(time.RFC3339Nano), start.Format(time.RFC3339Nano))
	}
	if len(exclude) > maxExclusions {
		return nil, fmt.Errorf("%d excluded dates are more than the limit of %d; use ranges", len(exclude), maxExclusions)
	}
	blocked := slices.Clone(s.blocked)
	if !start.IsZero() {
		blocked = append(blocked, period{0, clampUnixMilli(start.Add(-time.Nanosecond)) + 1})
	}
	if !end.IsZero() {
		blocked = append(blocked, period{clampUnixMilli(end) + 1, horizonMillis})
	}
	for _, dates := range exclude {
		block, err := parseExclusion(dates, s.zone)
		if err != nil {
			return nil, err
		}
		blocked = append(blocked, block)
	}
	return &Schedule{rule: s.rule, zone: s.zone, blocked: mergePeriods(blocked)}, nil
}

// blockedAfter returns the blocked periods that end after t.
func (s *Schedule) blockedAfter(t int64) []period {
	return s.blocked[sort.Search(len(s.blocked), func(i int) bool { return s.blocked[i].to > t }):]
}

func (s *Schedule) blockAt(t int64) (period, bool) {
	if rest := s.blockedAfter(t); len(rest) > 0 && rest[0].from <= t {
		return rest[0], true
	}
	return period{}, false
}

// clampUnixMilli rounds t down to a Unix millisecond in [-1, horizonMillis).
func clampUnixMilli(t time.Time) int64 {
	switch seconds := t.Unix(); {
	case seconds < 0:
		return -1
	case seconds >= horizon:
		return horizonMillis - 1
	default:
		return t.UnixMilli()
	}
}

func parseExclusion(dates string, z *zone) (period, error) {
	first, last, isRange := strings.Cut(dates, "..")
	if !isRange {
		last = first
	}
	const layout = "2006-1-2"
	from, fromErr := time.Parse(layout, strings.TrimSpace(first))
	through, throughErr := time.Parse(layout, strings.TrimSpace(last))
	if fromErr != nil || throughErr != nil {
		return period{}, fmt.Errorf(`excluded date %.60q is not a date; write "2027-12-25", or "2027-12-24..2027-12-26" for a range`, dates)
	}
	if through.Before(from) {
		return period{}, fmt.Errorf("excluded range %.60q ends before it starts; put the earlier date first", dates)
	}
	return period{z.firstSecondAtWall(from.Unix()) * 1000, z.firstSecondAtWall(through.Unix()+secondsPerDay) * 1000}, nil
}

// mergePeriods sorts periods in place and joins those that overlap or are adjacent.
func mergePeriods(periods []period) []period {
	slices.SortFunc(periods, func(a, b period) int { return cmp.Compare(a.from, b.from) })
	merged := periods[:0]
	for _, p := range periods {
		if n := len(merged); n > 0 && p.from <= merged[n-1].to {
			merged[n-1].to = max(merged[n-1].to, p.to)
		} else {
			merged = append(merged, p)
		}
	}
	return merged
}
