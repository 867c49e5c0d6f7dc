package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/pflag"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

// findHostZone returns the IANA name of this machine's time zone.
func findHostZone() (string, error) {
	name, set := os.LookupEnv("TZ")
	if !set {
		var err error
		if name, err = os.Readlink("/etc/localtime"); errors.Is(err, os.ErrNotExist) {
			return "UTC", nil
		} else if err != nil {
			return "", errors.New("this machine's time zone has no IANA name; set one, such as --zone Europe/Berlin")
		}
	}
	if _, after, found := strings.Cut(name, "zoneinfo/"); found {
		name = after
	}
	zone, err := cron.LoadZone(strings.TrimPrefix(name, ":"))
	if err != nil {
		return "", fmt.Errorf("this machine's %w", err)
	}
	return zone.String(), nil
}

// timeCodec parses and formats the times of one command in one zone.
type timeCodec struct {
	zone *time.Location
	now  time.Time
}

// newTimeCodec uses the zone of --zone if that is set, and otherwise zone.
func (a *app) newTimeCodec(zone string) (*timeCodec, error) {
	var err error
	if strings.EqualFold(a.zone, "local") {
		zone, err = findHostZone()
	} else if a.zone != "" {
		zone = a.zone
	}
	location, zoneErr := cron.LoadZone(zone)
	if err = errors.Join(err, zoneErr); err != nil {
		return nil, exitError{err, exitUsage}
	}
	return &timeCodec{zone: location, now: time.Now()}, nil
}

// getJobZone returns the zone of a job's schedule, which may come from its cron expression. It is UTC for a damaged
// job, so that commands can still display it.
func getJobZone(job admin.Job) string {
	if job.Settings.Zone == "" {
		return timeline.ZoneName(job.Settings.Cron, "")
	}
	return textIf(job.State != admin.JobDamaged, job.Settings.Zone)
}

func (c *timeCodec) format(t time.Time) string { return formatTime(t, c.zone) }

// timeParser converts the text of a time flag.
type timeParser func(c *timeCodec, text string) (time.Time, error)

// parseFirstTime reads a date as the start of its day.
func parseFirstTime(c *timeCodec, text string) (time.Time, error) {
	span, err := human.ParseTime(text, c.zone, c.now)
	return span.First, err
}

// parseLastTime reads a date as the end of its day, and today's as now.
func parseLastTime(c *timeCodec, text string) (time.Time, error) {
	span, err := human.ParseTime(text, c.zone, c.now)
	if !span.First.After(c.now) && span.Last.After(c.now) {
		return c.now, err
	}
	return span.Last, err
}

// parseEndTime reads a date as the end of its day.
func parseEndTime(c *timeCodec, text string) (time.Time, error) {
	span, err := human.ParseTime(text, c.zone, c.now)
	return span.Last, err
}

// parsePastTime is like parseFirstTime, but reads a bare duration such as "2h" as that long ago.
func parsePastTime(c *timeCodec, text string) (time.Time, error) {
	if d, err := human.ParseDuration(text); err == nil {
		return c.now.Add(-d), nil
	}
	return parseFirstTime(c, text)
}

// timeFlag is a time that parseFlags stores in target, once the zone is known.
type timeFlag struct {
	target *time.Time
	parse  timeParser
	text   string
}

func (f *timeFlag) Set(text string) error {
	f.text = text
	return nil
}

func (f *timeFlag) String() string { return f.text }
func (f *timeFlag) Type() string   { return "string" }

// parseFlags parses each timeFlag in flags that is set or has a default.
func (c *timeCodec) parseFlags(flags *pflag.FlagSet) (errs error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if f, isTime := flag.Value.(*timeFlag); isTime && f.text != "" {
			var err error
			if *f.target, err = f.parse(c, f.text); err != nil {
				errs = errors.Join(errs, newExitError(exitUsage, "--%s: %w", flag.Name, err))
			}
		}
	})
	return errs
}

// addFireFlags adds the flags that select one fire.
func addFireFlags(flags *pflag.FlagSet, fireTime *time.Time, request *string) {
	flags.Var(&timeFlag{fireTime, parseFirstTime, ""}, "fire", "only the fire at this `time`")
	flags.StringVar(request, "request", "", "only the trigger or backfill with this `id`")
}

func addItemsFlag(flags *pflag.FlagSet, target *[]int) {
	flags.Func("items", "only this `list` of items, as 0,3,5-7", func(text string) error {
		items, err := record.ParseItems(text)
		if err == nil && len(items) == 0 {
			return errors.New("the list contains no item") // an empty list would select all items
		}
		*target = append(*target, items...)
		return err
	})
}

// parseChoice returns the element of choices that equals word after normalization.
func parseChoice[T ~string](word string, choices []T) (T, error) {
	i := slices.IndexFunc(choices, func(choice T) bool { return human.NormalizeKeyword(string(choice)) == human.NormalizeKeyword(word) })
	if i < 0 {
		return "", fmt.Errorf("%q is not one of %v", word, choices)
	}
	return choices[i], nil
}

func addStateFlag[T ~string](flags *pflag.FlagSet, target *[]T, states []T) {
	flags.Func("state", fmt.Sprint("only this `list` of states: ", states), func(text string) error {
		for word := range strings.SplitSeq(text, ",") {
			state, err := parseChoice(word, states)
			if err != nil {
				return err
			}
			*target = append(*target, state)
		}
		return nil
	})
}

// sizeFlag is a number of bytes, as "10MiB".
type sizeFlag int64

func (s *sizeFlag) Set(text string) error {
	size, err := humanize.ParseBytes(text)
	*s = sizeFlag(min(size, 1<<62))
	return err
}

func (s *sizeFlag) String() string { return fmt.Sprint(int64(*s)) }
func (s *sizeFlag) Type() string   { return "size" }

// durationFlag is a duration in the syntax of [human.ParseDuration].
type durationFlag time.Duration

func addDurationFlag(flags *pflag.FlagSet, target *time.Duration, name string, value time.Duration, usage string) {
	*target = value
	flags.Var((*durationFlag)(target), name, usage)
}

func (d *durationFlag) Set(text string) error {
	value, err := human.ParseDuration(text)
	*d = durationFlag(value)
	return err
}

func (d *durationFlag) String() string {
	if *d == 0 {
		return "0"
	}
	return time.Duration(*d).String()
}

func (d *durationFlag) Type() string { return "duration" }
