package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/registry"
)

func (a *app) newPoolsCommand() *cobra.Command {
	return a.newEtcdCommand("pools", "List the pools, with their permits and waiting runs", func(ctx context.Context, client *admin.Client, _ []string) error {
		pools, err := client.Pools(ctx)
		if err != nil {
			return err
		}
		return a.out.printValue(pools, func() {
			rows := [][]string{{"NAME", "SIZE", "IN USE", "WAITING", "JOBS", "NOTE"}}
			for _, p := range pools {
				rows = append(rows, []string{
					p.Name, strconv.Itoa(p.Size), strconv.Itoa(p.InUse), strconv.Itoa(p.Waiting), truncateCell(strings.Join(p.Jobs, ",")), formatPoolNote(p),
				})
			}
			a.out.printTable(rows)
		})
	})
}

// formatPoolNote explains a size that differs from what an instance declares, and the edits that were refused.
func formatPoolNote(pool admin.Pool) string {
	notes := []string{textIf(pool.Overridden, "set by an operator")}
	if sizes := slices.Compact(slices.Sorted(maps.Values(pool.Declared))); len(sizes) == 0 {
		notes = append(notes, "no live instance declares it")
	} else if pool.Overridden || len(sizes) > 1 {
		notes = append(notes, fmt.Sprint("instances declare ", sizes))
	}
	for _, refusal := range pool.Refused {
		notes = append(notes, "refused edit: "+formatRefusal(refusal),
			textIf(refusal.InForce != "", fmt.Sprintf(`withdraw it with "shardjob pool %s %s"`, pool.Name, refusal.InForce)))
	}
	return joinNonEmpty("; ", notes...)
}

func (a *app) newPoolCommand() *cobra.Command {
	var reset bool
	cmd := a.newEtcdCommand("pool NAME [SIZE]", "Override a pool's size; the override survives restarts and deploys", func(ctx context.Context, client *admin.Client, args []string) error {
		name := args[0]
		if reset == (len(args) == 2) {
			return newExitError(exitUsage, `set either SIZE or --reset; "shardjob pools" shows the current size`)
		}
		if reset {
			return a.reportEdit(client.ResetPoolSize(ctx, name), "Pool %s has its declared size.", name)
		}
		size, err := registry.ParsePoolSize(args[1])
		if err != nil {
			return newExitError(exitUsage, "SIZE is %q; %w", args[1], err)
		}
		return a.reportEdit(client.SetPoolSize(ctx, name, size), "Pool %s has size %d, until \"shardjob pool %[1]s --reset\".", name, size)
	})
	cmd.Example = "  shardjob pool warehouse 5\n  shardjob pool warehouse --reset"
	cmd.Flags().BoolVar(&reset, "reset", false, "remove the override")
	cmd.ValidArgsFunction = a.completeNames(listPoolNames)
	return cmd
}

func listPoolNames(client *admin.Client, ctx context.Context) (names []string, err error) {
	pools, err := client.Pools(ctx)
	for _, pool := range pools {
		names = append(names, pool.Name)
	}
	return names, err
}
