package admin

import (
	"context"
	"io"
	"time"

	"github.com/shardjob/shardjob/internal/backup"
)

// ErrNotEmpty is the error of [Client.Restore] for a namespace that has keys.
var ErrNotEmpty = backup.ErrNotEmpty

// BackupSummary describes a backup.
type BackupSummary struct {
	// Namespace is the one that was copied.
	Namespace string    `json:"namespace"`
	Created   time.Time `json:"created"`
	KeyCount  int64     `json:"keys"`
}

func newBackupSummary(summary backup.Summary, err error) (BackupSummary, error) {
	return BackupSummary{summary.Namespace, summary.Created.Time(), summary.KeyCount}, err
}

// Backup writes a consistent, compressed copy of the namespace to file, while its jobs run. The copy is not encrypted.
func (c *Client) Backup(ctx context.Context, file io.Writer) (BackupSummary, error) {
	return newBackupSummary(backup.Write(ctx, c.registry(), file))
}

// Restore loads a backup into the client's namespace, which must be empty or have an unfinished restore. It writes
// nothing unless the whole file is intact.
//
// Stop the source's instances first. Each run that was due before the restore, and has no result in the backup, may
// have started there. So it runs with Recovered set, or ends as interrupted if its job runs at most once.
func (c *Client) Restore(ctx context.Context, file io.ReadSeeker) (BackupSummary, error) {
	return newBackupSummary(backup.Restore(ctx, c.registry(), file))
}
