package cron

import (
	"errors"
	"fmt"
	"regexp"
	"sort"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // Zones must load on hosts that have no zone files.
)

// A zone is a location with its offset transitions indexed for searching.
type zone struct {
	location *time.Location
	spans    []span // cover [0, horizon) without gaps
}

// A span is the Unix seconds [start, end), during which the zone has one offset. A wall time is a Unix time plus its
// span's offset: the local time, counted as if it were UTC.
type span struct {
	start, end, offset int64

	// firstNewWall is the first wall time that no earlier span covered. It is before the span's own first wall time
	// if the clock jumped forward, and after it if the clock was set back.
	firstNewWall int64
}

var (
	zoneCache sync.Map // name -> *zone

	// zoneNamePattern rejects names that only some hosts can load, such as "localtime" and "right/UTC", and
	// non-canonical paths, which would grow the cache without bound.
	zoneNamePattern = regexp.MustCompile(`^[A-Z][\w+-]*(/[A-Z][\w+-]*)*$`)
)

// LoadZone returns the location with an IANA name. The empty name is UTC.
func LoadZone(name string) (*time.Location, error) {
	z, err := loadZone(name)
	if err != nil {
		return nil, err
	}
	return z.location, nil
}

func loadZone(name string) (*zone, error) {
	name = strings.TrimSpace(name)
	if name == "" || strings.EqualFold(name, "UTC") {
		name = "UTC"
	}
	if z, ok := zoneCache.Load(name); ok {
		return z.(*zone), nil
	}
	if strings.EqualFold(name, "Local") {
		return nil, errors.New(`time zone "Local" depends on the host; use an IANA name such as "Europe/Berlin"`)
	}
	if zoneNamePattern.MatchString(name) {
		if location, err := time.LoadLocation(name); err == nil {
			z, _ := zoneCache.LoadOrStore(name, &zone{location, computeSpans(location)})
			return z.(*zone), nil
		}
	}
	return nil, fmt.Errorf(`time zone %.60q is unknown; use an IANA name such as "Europe/Berlin"`, name)
}

func computeSpans(location *time.Location) []span {
	var spans []span
	for start := int64(0); start < horizon; {
		t := time.Unix(start, 0).In(location)
		_, seconds := t.Zone()
		offset, end := int64(seconds), horizon
		if _, bound := t.ZoneBounds(); bound.After(t) {
			end = min(bound.Unix(), horizon)
		} else if !bound.IsZero() {
			// Beyond a zone's listed changes, ZoneBounds ends a leap year one day early.
			end = start + secondsPerDay
		}
		switch n := len(spans); {
		case n == 0:
			spans = append(spans, span{start, end, offset, start + offset})
		case spans[n-1].offset == offset:
			spans[n-1].end = end
		default:
			spans = append(spans, span{start, end, offset, start + spans[n-1].offset})
		}
		start = end
	}
	return spans
}

// spanIndex returns the index of the span that contains the Unix second t.
func (z *zone) spanIndex(t int64) int {
	return sort.Search(len(z.spans)-1, func(i int) bool { return z.spans[i].end > t })
}

// firstSecondAtWall returns the first Unix second whose wall time is at least wall.
func (z *zone) firstSecondAtWall(wall int64) int64 {
	for _, s := range z.spans[z.spanIndex(wall-secondsPerDay):] {
		if t := max(wall-s.offset, s.start); t < s.end {
			return t
		}
	}
	return horizon
}
