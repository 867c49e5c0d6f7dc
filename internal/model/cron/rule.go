package cron

// An interval fires at each of its multiples since the Unix epoch. It is in milliseconds.
type interval int64

func (d interval) first(t int64) (int64, bool) {
	fire := ceilDiv(t, int64(d)) * int64(d)
	return fire, fire < horizonMillis
}

func (d interval) last(t int64) (int64, bool) { return t - t%int64(d), true }

func (d interval) count(from, to int64) int64 {
	return ceilDiv(to, int64(d)) - ceilDiv(from, int64(d))
}

// A zonedRule converts the wall times of a calendar to instants, one span of its zone at a time.
type zonedRule struct {
	calendar
	zone *zone

	// fixedHour makes each wall time fire once, even if the clock skips or repeats it.
	fixedHour bool
	// realTimeByMinute is set if only a '*' in the minute field has cleared fixedHour.
	realTimeByMinute bool
}

// wallRange returns the wall times [lo, hi) that fire at the Unix seconds [from, to) of s. All wall times that a
// clock change skipped fire together at the start of s.
func (r *zonedRule) wallRange(s span, from, to int64) (lo, hi int64) {
	lo, hi = max(from, s.start)+s.offset, min(to, s.end)+s.offset
	if r.fixedHour && (from <= s.start || lo < s.firstNewWall) {
		lo = s.firstNewWall
	}
	return lo, hi
}

// toUnixMilli returns the Unix millisecond at which a wall time that belongs to s fires.
func (s span) toUnixMilli(wall int64) int64 { return max(wall-s.offset, s.start) * 1000 }

func (r *zonedRule) first(t int64) (int64, bool) {
	from := ceilDiv(t, 1000)
	for _, s := range r.zone.spans[r.zone.spanIndex(from):] {
		if s.firstNewWall > r.latest+secondsPerDay {
			break
		}
		if wall, ok := r.firstIn(r.wallRange(s, from, horizon)); ok {
			return s.toUnixMilli(wall), true
		}
	}
	return 0, false
}

func (r *zonedRule) last(t int64) (int64, bool) {
	through := t / 1000
	for i := r.zone.spanIndex(through); i >= 0; i-- {
		s := r.zone.spans[i]
		if wall, ok := r.lastIn(r.wallRange(s, 0, through+1)); ok {
			return s.toUnixMilli(wall), true
		}
	}
	return 0, false
}

func (r *zonedRule) count(from, to int64) int64 {
	from, to = ceilDiv(from, 1000), ceilDiv(to, 1000)
	var n int64
	for _, s := range r.zone.spans[r.zone.spanIndex(from):] {
		if max(from, s.start) >= to {
			break
		}
		lo, hi := r.wallRange(s, from, to)
		if startWall := s.start + s.offset; lo < startWall {
			n += min(r.countIn(lo, startWall+1), 1)
			lo = startWall + 1
		}
		n += r.countIn(lo, hi)
	}
	return n
}

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }
