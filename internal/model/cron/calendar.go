package cron

import (
	"math/bits"
	"slices"
	"time"
)

// A valueSet holds numbers as a sorted list, and those below 64 also as a bitmask.
type valueSet struct {
	values []int
	bits   uint64
}

func (s *valueSet) has(v int) bool { return s.bits>>uint(v)&1 != 0 }

// countBelow returns the number of members that are less than v.
func (s *valueSet) countBelow(v int) int { return bits.OnesCount64(s.bits & (1<<uint(v) - 1)) }

// timesOfDay is the set of matching times of day. Indexing them in order reduces each search to arithmetic.
type timesOfDay struct{ hours, minutes, seconds valueSet }

func (c *timesOfDay) countPerDay() int {
	return len(c.hours.values) * len(c.minutes.values) * len(c.seconds.values)
}

// countBefore returns the number of matching times before the given second of the day.
func (c *timesOfDay) countBefore(second int) int {
	h, m, s := second/3600, second/60%60, second%60
	n := c.hours.countBelow(h) * len(c.minutes.values) * len(c.seconds.values)
	if c.hours.has(h) {
		n += c.minutes.countBelow(m) * len(c.seconds.values)
		if c.minutes.has(m) {
			n += c.seconds.countBelow(s)
		}
	}
	return n
}

// secondAt returns the second of the day of the matching time with index n.
func (c *timesOfDay) secondAt(n int) int {
	i, seconds, minutes := uint32(n), uint32(len(c.seconds.values)), uint32(len(c.minutes.values))
	return c.hours.values[i/seconds/minutes]*3600 + c.minutes.values[i/seconds%minutes]*60 + c.seconds.values[i%seconds]
}

// A calendar is the set of wall times that an expression matches. It is independent of time zones.
type calendar struct {
	timesOfDay
	days   dayFields
	months valueSet
	years  []int // sorted; nil means all

	// dayBits has bit d set if day d matches. It is indexed by month length minus 28, and first weekday.
	dayBits [4][7]uint32
	// earliest and latest are the first and the last wall time that match.
	earliest, latest int64
}

// computeBounds fills in the derived fields, and reports whether any wall time matches.
func (c *calendar) computeBounds() bool {
	for extra := range c.dayBits {
		for weekday := range c.dayBits[extra] {
			c.dayBits[extra][weekday] = c.days.matchMonth(monthLayout{28 + extra, weekday})
		}
	}
	c.earliest, c.latest = 0, horizon-1
	earliest, ok := c.firstIn(0, horizon)
	c.latest, _ = c.lastIn(0, horizon)
	c.earliest = earliest
	return ok
}

// A month is one month of one year, as wall times [start, end).
type month struct {
	start, end int64
	days       uint32 // bit d is set if day d matches
}

// monthAt returns the month that contains wall, which must not be negative.
func (c *calendar) monthAt(wall int64) month {
	year, name, day := time.Unix(wall, 0).UTC().Date()
	length := [...]int64{31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31}[name-1]
	if name == time.February && year%4 == 0 && (year%100 != 0 || year%400 == 0) {
		length++
	}
	firstDay := wall/secondsPerDay - int64(day-1)
	m := month{start: firstDay * secondsPerDay, end: (firstDay + length) * secondsPerDay}
	if _, listed := slices.BinarySearch(c.years, year); (listed || c.years == nil) && c.months.has(int(name)) {
		m.days = c.dayBits[length-28][(firstDay+int64(time.Thursday))%7]
	}
	return m
}

// splitWallTime returns the day of the month and the second of the day for wall.
func (m month) splitWallTime(wall int64) (day uint, second int) {
	return uint((wall-m.start)/secondsPerDay) + 1, int(wall % secondsPerDay)
}

func (m month) toWallTime(day uint, second int) int64 {
	return m.start + int64(day-1)*secondsPerDay + int64(second)
}

func (m month) has(day uint) bool { return m.days>>day&1 != 0 }

// firstIn returns the first match in [lo, hi).
func (c *calendar) firstIn(lo, hi int64) (int64, bool) {
	for lo, hi = max(lo, c.earliest), min(hi, c.latest+1); lo < hi; {
		m := c.monthAt(lo)
		day, second := m.splitWallTime(lo)
		if n := c.countBefore(second); m.has(day) && n < c.countPerDay() {
			wall := m.toWallTime(day, c.secondAt(n))
			return wall, wall < hi
		}
		if later := m.days &^ (2<<day - 1); later != 0 {
			wall := m.toWallTime(uint(bits.TrailingZeros32(later)), c.secondAt(0))
			return wall, wall < hi
		}
		lo = m.end
	}
	return 0, false
}

// lastIn returns the last match in [lo, hi).
func (c *calendar) lastIn(lo, hi int64) (int64, bool) {
	for lo, hi = max(lo, c.earliest), min(hi, c.latest+1); lo < hi; {
		m := c.monthAt(hi - 1)
		day, second := m.splitWallTime(hi - 1)
		if n := c.countBefore(second + 1); m.has(day) && n > 0 {
			wall := m.toWallTime(day, c.secondAt(n-1))
			return wall, wall >= lo
		}
		if earlier := m.days & (1<<day - 1); earlier != 0 {
			wall := m.toWallTime(uint(bits.Len32(earlier)-1), c.secondAt(c.countPerDay()-1))
			return wall, wall >= lo
		}
		hi = m.start
	}
	return 0, false
}

// countIn returns the number of matches in [lo, hi).
func (c *calendar) countIn(lo, hi int64) int64 {
	var n int64
	for lo, hi = max(lo, c.earliest), min(hi, c.latest+1); lo < hi; {
		m := c.monthAt(lo)
		n += c.countSinceMonthStart(m, min(hi, m.end)) - c.countSinceMonthStart(m, lo)
		lo = m.end
	}
	return n
}

// countSinceMonthStart returns the number of matches in [m.start, wall).
func (c *calendar) countSinceMonthStart(m month, wall int64) int64 {
	day, second := m.splitWallTime(wall)
	n := bits.OnesCount32(m.days&(1<<day-1)) * c.countPerDay()
	if m.has(day) {
		n += c.countBefore(second)
	}
	return int64(n)
}
