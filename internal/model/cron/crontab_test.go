package cron

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestFiresMatchCron(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		expr, zone, after string
		want              []string
	}{
		{"0 9 */100,1-7 * MON", "", "2027-01-01T00:00:00Z", []string{"01-04 09:00", "02-01 09:00", "03-01 09:00", "04-05 09:00"}},
		{"0 9 1-7 * */8", "", "2027-01-01T00:00:00Z", []string{"01-03 09:00", "02-07 09:00"}},
		{"*/30 1 * * *", "America/New_York", "2026-11-01T00:00:00Z", []string{"11-01 05:00", "11-01 05:30", "11-01 06:00", "11-01 06:30", "11-02 06:00"}},
		{"0-59/30 1 * * *", "America/New_York", "2026-11-01T00:00:00Z", []string{"11-01 05:00", "11-01 05:30", "11-02 06:00"}},
		{"*/30 2 * * *", "America/New_York", "2027-03-14T00:00:00Z", []string{"03-15 06:00"}},
		{"0-59/30 2 * * *", "America/New_York", "2027-03-14T00:00:00Z", []string{"03-14 07:00", "03-15 06:00"}},
		{`TZ="Asia/Tokyo" 0 9 * * *`, "", "2027-01-01T01:00:00Z", []string{"01-02 00:00"}},
		{`CRON_TZ='Asia/Tokyo' 0 9 * * *`, "Asia/Tokyo", "2027-01-01T01:00:00Z", []string{"01-02 00:00"}},
	} {
		schedule, err := Parse(test.expr, test.zone)
		if err != nil {
			t.Error(err)
			continue
		}
		var got []string
		for fire := schedule.Next(parseTime(t, test.after)); len(got) < len(test.want); fire = schedule.Next(fire) {
			got = append(got, fire.In(time.UTC).Format("01-02 15:04"))
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%q: got fires %q, want %q", test.expr, got, test.want)
		}
	}
}

func TestLongStepIsRejectedUnlessItCombinesDayFields(t *testing.T) {
	t.Parallel()
	for _, expr := range []string{"0 9 */45 * *", "0 9 * * */14", "0 */48 1 * MON", "0 9 1-31/45 * MON", "spring: 0 0 9 */45 * MON"} {
		_, err := Parse(expr, "")
		checkErrorContains(t, expr, err, "@every")
	}
}

func TestDescribeClockChange(t *testing.T) {
	t.Parallel()
	for expr, want := range map[string]string{
		"*/30 1 * * *":    "on 2027-11-07 it fires in both passes",
		"*/30 2 * * *":    "on 2027-03-14 it does not fire",
		"*/30 2 * * MON":  "",
		"*/30 9-17 * * *": "",
		"0-59/30 1 * * *": "",
		"*/30 * * * *":    "",
		"@every 1h":       "",
	} {
		got := mustParse(t, expr, "America/New_York").DescribeClockChange(parseTime(t, "2027-01-01T00:00:00Z"))
		if !strings.HasPrefix(got, want) || (got == "") != (want == "") {
			t.Errorf("%q: got %q, want %q", expr, got, want)
		}
	}
}

func TestFindDescendingRanges(t *testing.T) {
	t.Parallel()
	for expr, want := range map[string]string{
		"0 8 * * fri-mon":    "[FRI-MON] true",
		"0 8 * * SAT-SUN":    "[SAT-SUN] true",
		"0 22-2/2 * * *":     "[22-2/2] true",
		"0 12,22-2 * * *":    "[22-2] false",
		"0 8 1 * FRI-MON":    "[FRI-MON] false",
		"0 8 28-3 * FRI-MON": "[28-3 FRI-MON] true",
		"0 8 L-3 * 5-7":      "[] false",
		"@daily":             "[] false",
	} {
		if got := fmt.Sprint(FindDescendingRanges(expr)); got != want {
			t.Errorf("%q: got %s, want %s", expr, got, want)
		}
	}
}
