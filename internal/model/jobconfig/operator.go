package jobconfig

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/sharding"
)

// TrimValue strips the whitespace and quotes that shells and editors leave around an operator's value.
func TrimValue(value string) string {
	return strings.TrimFunc(value, func(c rune) bool {
		return unicode.IsSpace(c) || strings.ContainsRune("\"'`“”‘’\ufeff", c)
	})
}

// ParseBool parses an operator's boolean value.
func ParseBool(value string) (bool, error) {
	switch strings.ToLower(TrimValue(value)) {
	case "true", "1", "yes", "on":
		return true, nil
	case "false", "0", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("use true, 1, yes or on; or false, 0, no or off")
}

// ParseShards parses an operator's shard count.
func ParseShards(value string) (int, error) {
	shards, err := strconv.Atoi(TrimValue(value))
	if err != nil || shards < 1 || shards > record.MaxShards {
		return 0, fmt.Errorf("use a whole number from 1 to %d, in digits only", record.MaxShards)
	}
	return shards, nil
}

// applyKeys applies each valid key, and keeps the last valid value of each invalid one.
func applyKeys(in Input) (*record.Active, error) {
	next := &record.Active{InputDigest: ComputeInputDigest(in.Keys)}
	old := in.Active
	refuse := func(key string, err error) {
		if len(next.Refused) < maxRefusals {
			next.Refused = append(next.Refused, record.Refusal{
				Key: record.TruncateText(key, 100), Value: record.TruncateText(in.Keys[key], 200), Reason: record.TruncateText(err.Error(), record.MaxMessage),
			})
		}
	}
	spec, err := parseSpec(in.Keys[record.KeySpec])
	switch {
	case err == nil:
		next.Settings = spec.Settings
	case old == nil:
		return nil, fmt.Errorf("its spec cannot be used: %w", err)
	default:
		next.Settings = old.Settings
		next.Shards = cmp.Or(old.NextShards, old.Shards)
		refuse(record.KeySpec, fmt.Errorf("%w; delete the key, and an instance that has the job rewrites it", err))
	}
	for _, key := range slices.Sorted(maps.Keys(in.Keys)) {
		if key == record.KeySpec || key == record.KeyRenameWait {
			continue
		}
		if err := Apply(next, key, in.Keys[key]); err != nil {
			refuse(key, err)
			if old != nil {
				keepPreviousValue(next, old, key)
			}
		}
	}
	return next, nil
}

func parseSpec(text string) (*record.Spec, error) {
	spec, err := record.Decode[record.Spec]([]byte(text))
	if err != nil {
		return nil, err
	}
	return spec, Check(&spec.Settings)
}

// Apply sets the value of one operator key in a, or returns why it is invalid.
func Apply(a *record.Active, key, value string) error {
	if len(value) > record.MaxOperatorValue {
		return fmt.Errorf("it has %d bytes, and the limit is %d", len(value), record.MaxOperatorValue)
	}
	switch key {
	case record.KeyPaused:
		paused, err := ParseBool(value)
		a.Paused = paused
		return err
	case record.KeyDisabled:
		items, err := record.ParseItems(TrimValue(value))
		if len(items) > 0 && a.Modes().Broadcast {
			return &ConflictError{"Broadcast", "an item's index names another instance after each change of the instances; disable the instance instead"}
		}
		a.Disabled = items
		return err
	case record.KeyCron:
		if modes := a.Modes(); modes.Continuous {
			return &ConflictError{"Continuous", "a continuous job has no cron"}
		} else if modes.FixedDelay != 0 {
			return &ConflictError{"FixedDelay", "the end of each run schedules the next, and no cron does"}
		} else if a.StartOn() != "" {
			return &ConflictError{"StartOn", startOnConflictReason}
		}
		schedule := a.Schedule
		if schedule.Cron = TrimValue(value); schedule.Cron == "" {
			return errors.New("it is empty; delete the key to restore the code's schedule, or pause the job")
		}
		if _, err := timeline.Compile(schedule); err != nil {
			return err
		}
		a.Schedule = schedule
	case record.KeyShards:
		shards, err := ParseShards(value)
		if err != nil {
			return err
		}
		if err := checkResize(&a.Settings, shards); err != nil {
			return err
		}
		a.Shards = shards
	default:
		return errors.New("unknown key; operators can set paused, cron, shards, disabled and trigger")
	}
	a.Overridden = append(a.Overridden, key)
	return nil
}

// AnnotationFixedCount marks a job whose count operators cannot change; its value is the reason.
const AnnotationFixedCount = "shardjob/fixed-count"

func checkResize(s *record.Settings, shards int) error {
	if s.Modes().Broadcast {
		return &ConflictError{"Broadcast", "a broadcast job has one item for each instance, and no shards setting"}
	}
	if reason := s.Annotations[AnnotationFixedCount]; reason != "" && shards != s.Shards {
		return errors.New(reason)
	}
	return sharding.Placement{Strategy: s.Placement.Strategy}.Validate(shards)
}

// keepPreviousValue copies the last valid value of a key whose new value was refused.
func keepPreviousValue(next, old *record.Active, key string) {
	switch key {
	case record.KeyPaused:
		next.Paused = old.Paused
	case record.KeyDisabled:
		if next.Disabled = old.Disabled; next.Modes().Broadcast {
			next.Disabled = nil
		}
	case record.KeyCron, record.KeyShards:
		if !slices.Contains(old.Overridden, key) {
			return
		}
		value := old.Cron
		if key == record.KeyShards {
			value = fmt.Sprint(cmp.Or(old.NextShards, old.Shards))
		}
		_ = Apply(next, key, value) // if a new spec invalidates this too, the spec's value applies
	}
}
