package record

import (
	"strconv"
	"time"
)

// The annotations that store Modes.
const (
	annotationContinuous         = "shardjob/continuous"
	annotationBroadcast          = "shardjob/broadcast"
	annotationFixedDelay         = "shardjob/fixed-delay"
	annotationOverlap            = "shardjob/overlap"
	annotationMaxOverlap         = "shardjob/max-overlap"
	annotationPool               = "shardjob/pool"
	annotationPauseAfterFailures = "shardjob/pause-after-failures"
)

// CapabilityModes is required by a job that has Modes or the load strategy.
const CapabilityModes = "modes"

// Overlap policies. The empty string means OverlapWait.
const (
	OverlapWait   = "wait"
	OverlapCancel = "cancel"
	OverlapAllow  = "allow"
)

// DefaultMaxOverlap is the Modes.MaxOverlap of a job with OverlapAllow that sets none.
const DefaultMaxOverlap = 10

// Modes is the settings that are stored as annotations. shardjob.Job explains the fields.
type Modes struct {
	Continuous bool
	Broadcast  bool
	FixedDelay time.Duration
	// Overlap is empty for OverlapWait, and MaxOverlap is nonzero exactly for OverlapAllow.
	Overlap            string
	MaxOverlap         int
	Pool               string
	PauseAfterFailures int
}

// HasSingleItemFires reports whether each item schedules its own runs, so that no two items share a fire.
func (m Modes) HasSingleItemFires() bool { return m.Continuous || m.FixedDelay != 0 }

// Modes parses the modes in the annotations. An unparsable number is -1, which jobconfig.Check refuses.
func (s *Settings) Modes() Modes {
	if len(s.Annotations) == 0 {
		return Modes{}
	}
	return Modes{
		Continuous: s.Annotations[annotationContinuous] == "true", Broadcast: s.Annotations[annotationBroadcast] == "true",
		FixedDelay: parseNumber(s.Annotations[annotationFixedDelay], time.ParseDuration),
		Overlap:    s.Annotations[annotationOverlap], MaxOverlap: parseNumber(s.Annotations[annotationMaxOverlap], strconv.Atoi),
		Pool: s.Annotations[annotationPool], PauseAfterFailures: parseNumber(s.Annotations[annotationPauseAfterFailures], strconv.Atoi),
	}
}

func parseNumber[N int | time.Duration](text string, parse func(string) (N, error)) N {
	if text == "" {
		return 0
	}
	number, err := parse(text)
	if err != nil {
		return -1
	}
	return number
}

// SetModes adds the annotations of the nonzero fields of m, and the capability that they need.
func (s *Settings) SetModes(m Modes) {
	if m.Overlap == OverlapWait {
		m.Overlap = ""
	}
	if m.Overlap == OverlapAllow && m.MaxOverlap == 0 {
		m.MaxOverlap = DefaultMaxOverlap
	}
	if m == (Modes{}) {
		return
	}
	annotate := func(key string, isSet bool, value string) {
		if isSet {
			s.Annotate(key, value)
		}
	}
	annotate(annotationContinuous, m.Continuous, "true")
	annotate(annotationBroadcast, m.Broadcast, "true")
	annotate(annotationFixedDelay, m.FixedDelay != 0, m.FixedDelay.String())
	annotate(annotationOverlap, m.Overlap != "", m.Overlap)
	annotate(annotationMaxOverlap, m.MaxOverlap != 0, strconv.Itoa(m.MaxOverlap))
	annotate(annotationPool, m.Pool != "", m.Pool)
	annotate(annotationPauseAfterFailures, m.PauseAfterFailures != 0, strconv.Itoa(m.PauseAfterFailures))
	s.RequireCapability(CapabilityModes)
}
