package admin

import (
	"cmp"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// heartbeatMargin is the allowed delay of an instance's clock heartbeat.
const heartbeatMargin = 5 * time.Second

// getClockBounds returns the interval that contains the current time of every live instance, from
// the clocks in their live records. Both bounds are zero if no instance is live.
func getClockBounds(servers *registry.Servers) (earliest, latest record.Time) {
	maxAge := servers.GetHeartbeatInterval() + heartbeatMargin
	for _, instance := range servers.Instances {
		if instance.Clock != 0 && !instance.Skewed {
			earliest, latest = min(cmp.Or(earliest, instance.Clock), instance.Clock), max(latest, instance.Clock.Add(maxAge))
		}
	}
	return earliest, latest
}

// getClusterTime returns the caller's time, clamped to the bounds of the live instances' clocks.
func getClusterTime(servers *registry.Servers) record.Time {
	now := record.At(time.Now())
	earliest, latest := getClockBounds(servers)
	return min(max(now, earliest), cmp.Or(latest, now))
}
