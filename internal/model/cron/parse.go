package cron

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// maxLength is large enough to list every second, minute, hour and day.
const maxLength = 1024

// A dialect determines what differs between cron implementations: the numbering of weekdays, and the meaning of
// restricting both day fields.
type dialect string

const (
	unspecifiedDialect dialect = ""
	crontabDialect     dialect = "crontab"
	quartzDialect      dialect = "quartz"
	springDialect      dialect = "spring"
	robfigDialect      dialect = "robfig"
)

var (
	// homoglyphReplacer normalizes the characters that word processors and input methods substitute.
	homoglyphReplacer = strings.NewReplacer("\u200b", "", "\ufeff", "", "–", "-", "—", "-", "−", "-", "，", ",", "？", "?", "＊", "*")

	zonePrefix        = regexp.MustCompile(`^(?i:CRON_TZ|TZ) ?= ?["'“‘]?([^\s"'”’]+)["'”’]? ?`)
	dialectPrefix     = regexp.MustCompile(`^([A-Za-z]+) ?: ?`)
	splitFieldPattern = regexp.MustCompile(`\S*(?:[,/-] | ,| - )\S*`)
	weekdayNumber     = regexp.MustCompile(`(?:^|[,-])\d`)
	wildcardStep      = regexp.MustCompile(`^\*/(\d+)`)

	shorthands = map[string]string{
		"@YEARLY":   "0 0 1 1 *",
		"@ANNUALLY": "0 0 1 1 *",
		"@MONTHLY":  "0 0 1 * *",
		"@WEEKLY":   "0 0 * * 0",
		"@DAILY":    "0 0 * * *",
		"@MIDNIGHT": "0 0 * * *",
		"@HOURLY":   "0 * * * *",
	}
)

// Parse parses a cron expression whose times are in an IANA zone. An empty zone means that of a TZ= or CRON_TZ=
// prefix, or else UTC. The syntax is in docs/cron.md.
func Parse(expr, zone string) (*Schedule, error) {
	if len(expr) > maxLength {
		return nil, fmt.Errorf("cron expression has %d bytes, more than the limit of %d", len(expr), maxLength)
	}
	text := strings.Trim(strings.Join(strings.Fields(homoglyphReplacer.Replace(expr)), " "), " \"'`“”‘’")
	prefixZone, text := cutPrefix(zonePrefix, text)
	prefixDialect, text := cutPrefix(dialectPrefix, text)
	if prefixZone == "" {
		prefixZone, text = cutPrefix(zonePrefix, text)
	}
	z, err := loadZone(cmp.Or(strings.TrimSpace(zone), prefixZone))
	if err != nil {
		return nil, err
	}
	if prefixZone != "" && !strings.EqualFold(prefixZone, z.location.String()) {
		return nil, fmt.Errorf("cron %q names the zone %q, but the time zone is %q; keep one of them", expr, prefixZone, zone)
	}
	r, err := parseRule(strings.ToUpper(text), dialect(strings.ToLower(prefixDialect)), z)
	if err != nil {
		return nil, fmt.Errorf("cron %q: %w", expr, err)
	}
	return &Schedule{rule: r, zone: z}, nil
}

func cutPrefix(prefix *regexp.Regexp, text string) (value, rest string) {
	if match := prefix.FindStringSubmatch(text); match != nil {
		return match[1], text[len(match[0]):]
	}
	return "", text
}

func parseRule(text string, d dialect, z *zone) (rule, error) {
	if length, ok := strings.CutPrefix(text, "@EVERY"); ok {
		return parseInterval(length)
	}
	if strings.HasPrefix(text, "@") {
		if text, d = shorthands[text], crontabDialect; text == "" {
			return nil, errors.New(`unknown shorthand; use @hourly, @daily, @weekly, @monthly, @yearly or an interval such as "@every 90s"`)
		}
	}
	if split := splitFieldPattern.FindString(text); split != "" {
		return nil, fmt.Errorf("a space splits the field at %q; write lists, ranges and steps without spaces", split)
	}
	fields := strings.Fields(text)
	d, err := selectDialect(d, len(fields))
	if err != nil {
		return nil, err
	}
	if d == crontabDialect {
		fields = append([]string{"0"}, fields...)
	}
	c, err := parseCalendar(fields, d)
	if err != nil {
		return nil, err
	}
	wildcardMinute := strings.HasPrefix(fields[1], "*")
	wildcardHour := strings.HasPrefix(fields[2], "*") || len(c.hours.values) == hourField.cycleLength()
	return &zonedRule{calendar: c, zone: z, fixedHour: !wildcardMinute && !wildcardHour, realTimeByMinute: wildcardMinute && !wildcardHour}, nil
}

func parseInterval(text string) (rule, error) {
	switch d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", ""))); {
	case err != nil:
		return nil, errors.New(`@every requires a duration in h, m, s or ms, such as "@every 90s" or "@every 48h"`)
	case d < time.Second:
		return nil, fmt.Errorf("interval %v is below the minimum of 1s", d)
	case d%time.Millisecond != 0:
		return nil, fmt.Errorf("interval %v is not whole milliseconds; write %v", d, d.Round(time.Millisecond))
	default:
		return interval(d.Milliseconds()), nil
	}
}

// selectDialect validates fieldCount. The result is unspecifiedDialect only for six fields.
func selectDialect(specified dialect, fieldCount int) (dialect, error) {
	if fieldCount < 5 || fieldCount > 7 {
		return "", fmt.Errorf("found %d fields; write 5 (minute hour day-of-month month day-of-week), 6 (second first) or 7 (year last)", fieldCount)
	}
	implied := map[int]dialect{5: crontabDialect, 6: unspecifiedDialect, 7: quartzDialect}[fieldCount]
	switch specified {
	case unspecifiedDialect, implied:
		return implied, nil
	case quartzDialect, springDialect, robfigDialect, crontabDialect:
		if fieldCount != 6 || specified == crontabDialect {
			return "", fmt.Errorf(`%d fields do not fit the prefix "%s:"; remove it`, fieldCount, specified)
		}
		return specified, nil
	default:
		return "", fmt.Errorf(`dialect %q is unknown; use "quartz:", "spring:", "robfig:" or "crontab:"`, specified)
	}
}

// parseCalendar parses six or seven fields.
func parseCalendar(fields []string, d dialect) (calendar, error) {
	var c calendar
	var err error
	parse := func(f field, text string) (set valueSet) {
		if err == nil {
			set, err = f.parseEntries(text, strings.Split(text, ","))
		}
		return set
	}
	c.seconds, c.minutes, c.hours = parse(secondField, fields[0]), parse(minuteField, fields[1]), parse(hourField, fields[2])
	if c.months = parse(monthField, fields[4]); err == nil {
		c.days, err = parseDays(fields[3], fields[5], d)
	}
	if len(fields) == 7 && fields[6] != "*" {
		c.years = parse(yearField, fields[6]).values
	}
	if err != nil {
		return c, err
	}
	if !c.computeBounds() {
		return c, fmt.Errorf("there is no date %s; check the day and month fields (L is the last day of a month)", c.describeDates())
	}
	return c, nil
}

// clampWildcardStep reduces the step of a leading "*/n" to the field's cycle, which selects the same
// single value.
func (f field) clampWildcardStep(text string) string {
	digits, rest := cutPrefix(wildcardStep, text)
	if step, err := strconv.Atoi(digits); err == nil && step > f.cycleLength() {
		return "*/" + strconv.Itoa(f.cycleLength()) + rest
	}
	return text
}

func parseDays(monthDays, weekdays string, d dialect) (dayFields, error) {
	bothSet := monthDays != "*" && monthDays != "?" && weekdays != "*" && weekdays != "?"
	if d == crontabDialect && bothSet {
		// In "*/100,1-7 * MON" the step is not an interval: its '*' makes cron require both day fields.
		monthDays, weekdays = monthDayField.clampWildcardStep(monthDays), crontabWeekdayField.clampWildcardStep(weekdays)
	}
	ofMonth, err := parseDayField(monthDayField, monthDays, parseSpecialMonthDay)
	if err != nil {
		return dayFields{}, err
	}
	ofWeek, err := parseWeekdays(weekdays, d)
	if err != nil {
		return dayFields{}, err
	}
	parsed := dayFields{ofMonth: ofMonth, ofWeek: ofWeek}
	if !bothSet {
		return parsed, nil
	}
	const both = "the day-of-month and day-of-week fields are both set"
	switch d {
	case crontabDialect:
		parsed.matchEither = monthDays[0] != '*' && weekdays[0] != '*'
	case robfigDialect:
		parsed.matchEither = monthDays != "*/1" && weekdays != "*/1"
	case quartzDialect:
		return dayFields{}, errors.New(both + ", which Quartz does not allow; write ? in one of them")
	case unspecifiedDialect:
		return dayFields{}, errors.New(both + `; write ? in one of them, or start with "spring:" for days that match both or "robfig:" for days that match either`)
	case springDialect: // a day must match both
	}
	return parsed, nil
}

func parseWeekdays(text string, d dialect) (dayField, error) {
	f := crontabWeekdayField
	switch d {
	case quartzDialect:
		f = quartzWeekdayField
	case springDialect:
		f = springWeekdayField
	}
	parsed, err := parseDayField(f, text, parseSpecialWeekday)
	if err != nil || d != unspecifiedDialect || !weekdayNumber.MatchString(text) {
		return parsed, err
	}
	describeInDialect := func(d dialect) string {
		read, err := parseWeekdays(text, d)
		if err != nil {
			return "no day"
		}
		return read.describeWeekdays()
	}
	return dayField{}, f.wrapError(text, fmt.Errorf(
		`with six fields this is %s in Quartz but %s in Spring and robfig/cron; write names such as MON-FRI, or start the expression with "quartz:" or "spring:"`,
		describeInDialect(quartzDialect), describeInDialect(springDialect)))
}
