package failover

import (
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// Clock compares an instance's wall clock with its monotonic clock and with its peers' clocks.
// It is not safe for concurrent use.
type Clock struct {
	now        func() time.Time
	origin     time.Time
	lastOffset time.Duration
	jumpSum    time.Duration // without gradual drift
}

// NewClock returns a Clock for the wall clock now.
func NewClock(now func() time.Time) *Clock {
	c := &Clock{now: now, origin: time.Now()}
	c.lastOffset = c.getOffset()
	return c
}

func (c *Clock) getOffset() time.Duration {
	return c.now().Round(0).Sub(c.origin.Round(0)) - time.Since(c.origin)
}

// DetectJump returns how far the wall clock has jumped since the last call, or zero for a small step.
func (c *Clock) DetectJump() time.Duration {
	offset := c.getOffset()
	jump := offset - c.lastOffset
	if c.lastOffset = offset; jump.Abs() < record.MaxSkew/2 {
		return 0
	}
	c.jumpSum += jump
	return jump
}

// HasJumped reports whether the sum of the wall clock's jumps exceeds record.MaxSkew.
func (c *Clock) HasJumped() bool { return c.jumpSum.Abs() > record.MaxSkew }

// CheckSkew compares the clock with the other instances'. It returns an error if any differs by more than
// record.MaxSkew. isSkewed is set if a majority agrees on another time, or if half do and only this clock has
// jumped.
func (c *Clock) CheckSkew(self string, servers *registry.Servers) (isSkewed bool, err error) {
	now := c.now().Round(0)
	voters := 1
	var skews []time.Duration
	noPeerJumped, caveat := true, ""
	for _, peer := range servers.Instances {
		if peer.ID == self || peer.Unreadable != nil {
			continue
		}
		voters++
		ahead := now.Sub(peer.Clock.Time().Add(time.Since(peer.ObservedAt)))
		tolerance := time.Duration(0)
		if peer.FromSnapshot { // its heartbeat may be one interval old
			tolerance = servers.GetHeartbeatInterval()
		}
		if ahead > record.MaxSkew+tolerance || ahead < -record.MaxSkew {
			skews = append(skews, ahead)
			noPeerJumped = noPeerJumped && !peer.Jumped
			if peer.FromSnapshot && ahead > 0 { // after an etcd outage, every heartbeat looks like this
				caveat = "; if they were only disconnected from etcd, this ends when they reconnect or their leases expire"
			}
		}
	}
	if len(skews) == 0 {
		return false, nil
	}
	slices.Sort(skews)
	median := skews[len(skews)/2]
	agreeCount := 0
	for _, ahead := range skews {
		if (ahead - median).Abs() <= record.MaxSkew {
			agreeCount++
		}
	}
	direction := "ahead of"
	if median < 0 {
		direction = "behind"
	}
	err = fmt.Errorf("this instance's clock is %v %s %d of the %d others", median.Abs().Round(time.Second), direction, len(skews), voters-1)
	if 2*agreeCount > voters || 2*agreeCount == voters && c.HasJumped() && noPeerJumped {
		return true, fmt.Errorf("%w, so it runs nothing until the clock is corrected%s", err, caveat)
	}
	if 2*(voters-len(skews)) > voters {
		return false, nil // the skewed instances report it
	}
	return false, fmt.Errorf("%w, and no majority shows which is correct%s", err, caveat)
}
