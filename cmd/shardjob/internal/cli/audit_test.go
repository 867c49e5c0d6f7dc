package cli

import (
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// unauditedCommands change nothing in etcd on an operator's behalf.
var unauditedCommands = strings.Split("run,check,crontab,schema,jobs,status,fires,runs,logs,workflow graph,workflow status,audit,instances,owner,pools,"+
	"namespaces,cron,dump,console,wait,silences,timers,timer get,timer logs,backup,member list,version", ",")

func TestEveryWritingCommandTakesAReason(t *testing.T) {
	var visit func(cmd *cobra.Command)
	visit = func(cmd *cobra.Command) {
		for _, child := range cmd.Commands() {
			visit(child)
		}
		name := strings.TrimPrefix(cmd.CommandPath(), "shardjob ")
		if hasReason := cmd.Flags().Lookup("reason") != nil; !cmd.HasSubCommands() && hasReason == slices.Contains(unauditedCommands, name) {
			t.Errorf("the command %q must either be passed to withAuditFlags or be in unauditedCommands", name)
		}
	}
	visit((&app{out: newOutput()}).newRootCommand())
}
