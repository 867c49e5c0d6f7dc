package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
)

func (a *app) newInstancesCommand() *cobra.Command {
	var isDepartedOnly bool
	cmd := a.newEtcdCommand("instances", "List the live instances and the recent departures", func(ctx context.Context, client *admin.Client, _ []string) error {
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		departures, err := client.Departures(ctx)
		if err != nil {
			return err
		}
		if isDepartedOnly {
			return a.out.printValue(departures, func() { a.printDepartures(c, departures) })
		}
		instances, err := client.Instances(ctx)
		if err != nil {
			return err
		}
		disabled, err := client.Disabled(ctx)
		if err != nil {
			return err
		}
		return a.out.printValue(instances, func() {
			rows := [][]string{{"ID", "HOST", "PID", "STATE", "JOBS", "ITEMS", "STARTED", "ADDRESS", "LABELS"}}
			for _, i := range instances {
				state := joinNonEmpty(",", textIf(i.Leader, "leader"), textIf(i.Draining, "draining"), textIf(i.Disabled, "disabled"),
					textIf(i.Skewed, "wrong clock"), textIf(len(i.Stuck) > 0, "stuck"), textIf(i.Unreadable != "", "unreadable"))
				var labels []string
				for _, name := range slices.Sorted(maps.Keys(i.Labels)) {
					labels = append(labels, name+"="+i.Labels[name])
				}
				rows = append(rows, []string{
					i.ID, i.Host, strconv.Itoa(i.PID), cmp.Or(state, "live"), strconv.Itoa(i.Jobs), strconv.Itoa(i.Items),
					c.format(i.Started.Truncate(time.Second)), i.Address, strings.Join(labels, ","),
				})
			}
			a.out.printTable(rows)
			if len(disabled) > 0 {
				a.out.printResult("\nOut of service: %s", strings.Join(disabled, ", "))
			}
			a.printRecentDepartures(c, departures)
		})
	})
	cmd.Flags().BoolVar(&isDepartedOnly, "departed", false, "list the last 100 departures instead")
	return cmd
}

// printRecentDepartures prints the newest of the last day's departures.
func (a *app) printRecentDepartures(c *timeCodec, departures []admin.Departure) {
	const maxRows, maxAge = 10, 24 * time.Hour
	recent := slices.DeleteFunc(slices.Clone(departures), func(d admin.Departure) bool { return time.Since(d.Time) > maxAge })
	if recent = recent[:min(len(recent), maxRows)]; len(recent) == 0 {
		return
	}
	a.out.printResult("")
	a.printDepartures(c, recent)
	if olderCount := len(departures) - len(recent); olderCount > 0 {
		a.out.printResult("Older departures: %d. \"shardjob instances --departed\" lists them.", olderCount)
	}
}

func (a *app) printDepartures(c *timeCodec, departures []admin.Departure) {
	rows := [][]string{{"DEPARTED", "HOST", "PID", "LAST SEEN", "CAUSE", "ITEMS"}}
	for _, d := range departures {
		cause := joinNonEmpty(", ", strings.ReplaceAll(string(d.Cause), "_", " "), textIf(d.Restarted, "restarted"), textIf(!d.Restarted && !d.Rejoined.IsZero(), "rejoined"))
		rows = append(rows, []string{d.ID, d.Host, strconv.Itoa(d.PID), c.format(d.Time.Truncate(time.Second)), cause, d.DescribeItems()})
	}
	a.out.printTable(rows)
}

func (a *app) newNamespacesCommand() *cobra.Command {
	return a.newEtcdCommand("namespaces", "List the namespaces in etcd", func(ctx context.Context, client *admin.Client, _ []string) error {
		names, err := client.Namespaces(ctx)
		if err != nil {
			return err
		}
		return a.out.printValue(append([]string{}, names...), func() {
			for _, name := range names {
				a.out.printResult("%s", name)
			}
		})
	})
}

// listLiveNames returns the IDs and the host names of the live instances.
func listLiveNames(client *admin.Client, ctx context.Context) ([]string, error) {
	instances, err := client.Instances(ctx)
	var names []string
	for _, instance := range instances {
		names = append(names, instance.ID, instance.Host)
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// checkNameListed returns an error with a suggestion unless list returns name. If name is a job, the error suggests
// jobCommand instead.
func checkNameListed(ctx context.Context, client *admin.Client, list func(*admin.Client, context.Context) ([]string, error), name, problem, jobCommand string) error {
	names, err := list(client, ctx)
	if err != nil || slices.Contains(names, name) {
		return err
	}
	hint := human.FormatSuggestion(name, names)
	if _, err := client.Job(ctx, name); err == nil {
		hint = fmt.Sprintf("; for the job, use \"shardjob %s %s\"", jobCommand, name)
	}
	return newExitError(exitNotFound, "%q is %s%s", name, problem, hint)
}

func (a *app) newDisableCommand() *cobra.Command {
	var force bool
	cmd := a.newEtcdCommand("disable INSTANCE|HOST", "Take an instance or a host out of service", func(ctx context.Context, client *admin.Client, args []string) error {
		if !force {
			if err := checkNameListed(ctx, client, listLiveNames, args[0], "not a live instance or host (--force disables it anyway)", "pause"); err != nil {
				return err
			}
		}
		return a.reportEdit(client.Disable(ctx, args[0]), "%s is out of service; its runs finish and its items move.", args[0])
	})
	cmd.Flags().BoolVar(&force, "force", false, "disable it even if it is not live")
	cmd.ValidArgsFunction = a.completeNames(listLiveNames)
	return cmd
}

func (a *app) newEnableCommand() *cobra.Command {
	cmd := a.newEtcdCommand("enable INSTANCE|HOST", "Put an instance or a host back in service", func(ctx context.Context, client *admin.Client, args []string) error {
		listKnownNames := func(client *admin.Client, ctx context.Context) ([]string, error) {
			disabled, err := client.Disabled(ctx)
			if err != nil {
				return nil, err
			}
			live, err := listLiveNames(client, ctx)
			return append(disabled, live...), err
		}
		if err := checkNameListed(ctx, client, listKnownNames, args[0], "neither disabled nor live", "resume"); err != nil {
			return err
		}
		if err := client.Enable(ctx, args[0]); err != nil {
			return err
		}
		instances, err := client.Instances(ctx)
		if err != nil {
			return err
		}
		// An instance can be disabled under its id and under its host name.
		for _, instance := range instances {
			otherName := instance.Host
			if strings.EqualFold(instance.Host, args[0]) {
				otherName = instance.ID
			} else if !strings.EqualFold(instance.ID, args[0]) {
				continue
			}
			if instance.Disabled {
				return a.out.printConfirmation("%s is enabled, but instance %s is still out of service; run \"shardjob enable %s\".", args[0], instance.ID, otherName)
			}
		}
		return a.out.printConfirmation("%s is in service.", args[0])
	})
	cmd.ValidArgsFunction = a.completeNames((*admin.Client).Disabled)
	return cmd
}

func (a *app) newShutdownCommand() *cobra.Command {
	cmd := a.newEtcdCommand("shutdown INSTANCE", "Drain and stop an instance", func(ctx context.Context, client *admin.Client, args []string) error {
		return a.reportEdit(client.Shutdown(ctx, args[0]), "%s has been requested to drain and stop.", args[0])
	})
	cmd.ValidArgsFunction = a.completeNames(listLiveNames)
	return cmd
}
