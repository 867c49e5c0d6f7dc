package history_test

import (
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// waitForAuditRows waits until the audit table equals the audit log, which must not be empty.
func (c *testCluster) waitForAuditRows() {
	c.T.Helper()
	var want []string
	for _, e := range c.Must(c.Admin.Audit(c.Ctx, admin.AuditQuery{})) {
		e.Reason = strings.ReplaceAll(e.Reason, "\x00", "\uFFFD")
		want = append(want, fmt.Sprintf("%+v", e))
	}
	slices.Sort(want)
	testbed.WaitUntilNoError(c.T, "the table to match the audit log", func() error {
		got, err := readAuditRows(c.db)
		if err == nil && (len(got) == 0 || !slices.Equal(got, want)) {
			err = fmt.Errorf("it has %q, want %q", got, want)
		}
		return err
	})
}

func readAuditRows(db *sql.DB) (lines []string, err error) {
	rows, err := db.Query("SELECT id, recorded_at, source, actor, etcd_user, action, job, target, detail, reason FROM shardjob_runs_audit")
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var e admin.AuditEntry
		if err := rows.Scan(&e.ID, &e.Time, &e.Source, &e.Actor, &e.EtcdUser, &e.Action, &e.Job, &e.Target, &e.Detail, &e.Reason); err != nil {
			return nil, err
		}
		e.Time = e.Time.UTC()
		lines = append(lines, fmt.Sprintf("%+v", e))
	}
	return slices.Sorted(slices.Values(lines)), rows.Err()
}

func TestTheAuditTableIsAddedToAnExistingDatabaseAndRefilled(t *testing.T) {
	c := newTestCluster(t, history.SQLite)
	c.Start(shardjob.Config{}, c.invoice)
	stop := c.startArchive(c.Admin)
	c.Trigger("invoice", admin.TriggerOptions{})
	c.waitForRows(3, "invoice")
	c.waitForAuditRows()
	stop()
	c.Must(c.db.Exec("DROP TABLE shardjob_runs_audit"))

	c.RequireNoError(c.Admin.Pause(c.Ctx, "invoice"))
	c.startArchive(c.Admin)
	c.waitForAuditRows()
	c.Must(c.db.Exec("DROP TABLE shardjob_runs_audit"))
	c.RequireNoError(c.Admin.Resume(c.Ctx, "invoice"))
	c.waitForAuditRows()
	c.waitForRows(3, "invoice")
}
