package cli

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/internal/model/cron"
)

func (a *app) newCronCommand() *cobra.Command {
	var count uint16
	var after time.Time
	cmd := newCommand("cron EXPR", "Explain a cron expression and list its next fires", func(cmd *cobra.Command, args []string) error {
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		schedule, err := cron.Parse(args[0], textIf(a.zone != "", c.zone.String()))
		if err != nil {
			return err
		}
		c.zone = schedule.Location()
		if err := c.parseFlags(cmd.Flags()); err != nil {
			return err
		}
		if effect := schedule.DescribeClockChange(after); effect != "" {
			a.out.printDiagnostic("note: %s", effect)
		}
		t, fires := schedule.Next(after.In(c.zone)), []time.Time{}
		for ; !t.IsZero() && len(fires) < int(count); t = schedule.Next(t) {
			fires = append(fires, t)
		}
		result := struct {
			Schedule string      `json:"schedule"`
			Zone     string      `json:"zone"`
			Next     []time.Time `json:"next"`
		}{schedule.Describe(), c.zone.String(), fires}
		return a.out.printValue(result, func() {
			a.out.printResult("It fires %s (%s).", result.Schedule, result.Zone)
			for _, fire := range fires {
				a.out.printResult("  %s  %v", c.format(fire), fire.Weekday())
			}
			if t.IsZero() {
				a.out.printResult("It has no more fires.")
			}
		})
	})
	cmd.Example = `  shardjob cron "30 2 * * MON-FRI" --zone Europe/Berlin`
	cmd.Flags().Uint16Var(&count, "next", 5, "number of fires to list")
	cmd.Flags().Var(&timeFlag{&after, parseFirstTime, "now"}, "after", "list the fires after this `time`")
	return cmd
}
