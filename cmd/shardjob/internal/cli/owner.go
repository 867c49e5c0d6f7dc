package cli

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
)

func (a *app) newOwnerCommand() *cobra.Command {
	var timeout time.Duration
	cmd := a.newJobCommand("owner JOB KEY", "Show the instance that holds the item of a key", func(ctx context.Context, client *admin.Client, args []string) error {
		job, key := args[0], args[1]
		if found, err := client.Job(ctx, job); err != nil { // a router accepts a job that is not registered yet
			return err
		} else if found.IsQueue() { // it partitions ids with another hash than a router
			return newQueueUsageError(job, `"shardjob status %s" lists the holders of its items`)
		}
		router, err := client.NewRouter(ctx, job)
		if err != nil {
			return err
		}
		defer router.Close()
		owner, isOwned := router.Lookup(key)
		if !isOwned {
			waitCtx, cancel := context.WithTimeout(ctx, timeout)
			defer cancel()
			if owner, err = router.Wait(waitCtx, key); err != nil {
				return cmp.Or(ctx.Err(), router.Health(), newExitError(exitNotFound, "key %q of job %q has no owner: its item is moving or not running, "+
					"or the job is not continuous and its instance has no --address", key, job))
			}
		}
		return a.out.printValue(owner, func() {
			a.out.printTable([][]string{
				{"ITEM", "INSTANCE", "TOKEN", "ADDRESS"},
				{strconv.Itoa(owner.Item), owner.Instance, strconv.FormatInt(owner.Token, 10), owner.Address},
			})
		})
	})
	addDurationFlag(cmd.Flags(), &timeout, "timeout", 0, "wait this long for the key to have an owner")
	return cmd
}
