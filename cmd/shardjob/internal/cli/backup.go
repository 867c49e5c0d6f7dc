package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/atomicfile"
	"github.com/shardjob/shardjob/internal/backup"
	"github.com/shardjob/shardjob/standalone"
)

func (a *app) newBackupCommand() *cobra.Command {
	return a.newEtcdCommand("backup FILE", "Copy the namespace to a file while it runs", func(ctx context.Context, client *admin.Client, args []string) (err error) {
		if info, err := os.Stat(args[0]); err == nil && !isBackupFile(args[0], info) {
			return newExitError(exitUsage, "%s exists and is not a backup; name another file", args[0])
		}
		var summary admin.BackupSummary
		for range 3 { // a compaction can remove the revision that is being read
			err = atomicfile.Stream(args[0], func(file io.Writer) (err error) {
				summary, err = client.Backup(ctx, file)
				return err
			})
			if !errors.Is(err, rpctypes.ErrCompacted) {
				break
			}
		}
		if err != nil {
			return err
		}
		return a.out.printValue(summary, func() {
			a.out.printResult("Wrote %d keys of namespace %s to %s.", summary.KeyCount, summary.Namespace, args[0])
		})
	})
}

// isBackupFile reports whether a backup may replace the file: it is empty, or an earlier backup.
func isBackupFile(path string, info os.FileInfo) bool {
	if !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return info.Size() == 0 || backup.HasHeader(file)
}

func (a *app) newRestoreCommand() *cobra.Command {
	var dataDirectory string
	cmd := newCommand("restore FILE", "Load a backup into an empty namespace", func(cmd *cobra.Command, args []string) error {
		if (dataDirectory == "") == (len(a.spec.Endpoints) == 0) {
			return newExitError(exitUsage, "set either --endpoints, or --data-dir for the embedded etcd of a runner that has not started yet")
		}
		file, err := os.Open(args[0])
		if err != nil {
			return err
		}
		defer file.Close()
		if dataDirectory != "" {
			server, err := standalone.Start(cmd.Context(), standalone.Config{Dir: filepath.Join(dataDirectory, etcdDirectoryName), QuotaBytes: a.quotaBytes})
			if err != nil {
				return fmt.Errorf("the embedded etcd: %w", err)
			}
			defer server.Close()
			a.spec.Endpoints = []string{server.Endpoint()}
		}
		return a.withClient(func(ctx context.Context, client *admin.Client, _ []string) error {
			summary, err := client.Restore(ctx, file)
			if err != nil {
				return err
			}
			return a.out.printValue(summary, func() {
				a.out.printResult("Restored %d keys, as namespace %s had them at %s, into namespace %s.",
					summary.KeyCount, summary.Namespace, summary.Created.Format(time.RFC3339), client.Namespace())
			})
		})(cmd, args)
	})
	cmd.Flags().StringVar(&dataDirectory, "data-dir", "", "restore into the embedded etcd of this `directory`, in place of --endpoints")
	a.withAuditFlags(cmd)
	return cmd
}
