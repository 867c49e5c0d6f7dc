package history

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/wake"
	"github.com/shardjob/shardjob/registry"
)

// maxPendingEntries bounds the audit entries that wait in memory for the database.
const maxPendingEntries = 50_000

func (d *dialect) buildAuditTable(name string) table {
	name, text := d.quote+name+"_audit"+d.quote, d.textType+" NOT NULL"
	return table{dialect: d, quotedName: name, primaryKey: "namespace, job, id", columns: [][2]string{
		{"namespace", d.nameType + " NOT NULL"}, {"job", d.nameType + " NOT NULL"}, {"id", d.nameType + " NOT NULL"}, {"recorded_at", d.timeType},
		{"source", text}, {"actor", text}, {"etcd_user", text}, {"action", text}, {"target", text}, {"detail", text}, {"reason", text},
	}}
}

// auditCopier copies the audit log to its table. The log is bounded and a repeated insert has no effect, so it stores
// no position: it lists the whole log, and then watches it. A watch also delivers the entries that are trimmed at once.
//
// It is independent of the runs, so a database user who cannot create its table still archives those.
type auditCopier struct {
	archive *archive
	log     *slog.Logger

	mu      sync.Mutex
	pending []*mvccpb.KeyValue
	// needsList is set if the table may lack entries that are not pending.
	needsList bool

	isPrepared bool // the table exists
	hasWritten bool
}

// copyAuditLog returns when ctx ends.
func (a *archive) copyAuditLog(ctx context.Context, reg *registry.Registry, log *slog.Logger) {
	c := &auditCopier{archive: a, log: log}
	watchErrors := errorlog.Reporter{Log: log, Message: "cannot read the audit log"}
	writeErrors := errorlog.Reporter{Log: log, Message: "cannot archive the audit log"}
	retry := backoff.Retry{Report: writeErrors.Report}
	hasPending, restart := wake.New(), wake.New()
	watcher := etcdkv.ListWatcher{Client: reg.KV, Ranges: []etcdkv.Range{etcdkv.Prefix(reg.AuditLogKey())}, Restart: restart, OnError: watchErrors.Report}
	watcher.Apply = func(update etcdkv.Update) bool {
		watchErrors.Report(nil)
		c.addPending(update)
		hasPending.Send()
		return true
	}
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { _ = watcher.Run(ctx) }) // it ends only with ctx

	for retry.Do(ctx, func() error { return c.writePending(ctx) }) == nil {
		c.mu.Lock()
		if c.needsList {
			c.needsList = false
			restart.Send()
		}
		c.mu.Unlock()
		select {
		case <-hasPending:
		case <-ctx.Done():
			return
		}
	}
}

func (c *auditCopier) addPending(update etcdkv.Update) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.pending) > maxPendingEntries {
		c.needsList = true
		return
	}
	for _, event := range update.Events {
		if !etcdkv.IsDelete(event) {
			c.pending = append(c.pending, event.Kv)
		}
	}
}

// writePending writes entries until none is pending.
func (c *auditCopier) writePending(ctx context.Context) error {
	for {
		c.mu.Lock()
		chunk := c.pending
		c.mu.Unlock()
		if len(chunk) > 0 {
			chunk = chunk[:c.archive.audit.getChunkSize(len(chunk))]
		}
		if err := c.writeEntries(ctx, chunk); err != nil || len(chunk) == 0 {
			return err
		}
		c.mu.Lock()
		if c.pending = c.pending[len(chunk):]; len(c.pending) == 0 {
			c.pending = nil // releases the values
		}
		c.mu.Unlock()
	}
}

func (c *auditCopier) writeEntries(ctx context.Context, kvs []*mvccpb.KeyValue) error {
	a, t := c.archive, c.archive.audit
	defer a.lockEmbedded()()
	if !c.isPrepared {
		isCreated, err := a.ensureTable(ctx, t)
		if err != nil {
			return fmt.Errorf("%w; a user who may create tables can run: %s", err, t.buildCreateStatements()[0])
		}
		c.mu.Lock()
		c.isPrepared, c.needsList = true, c.needsList || isCreated && c.hasWritten
		c.mu.Unlock()
	}
	var values []any
	for _, kv := range kvs {
		e, err := etcdkv.Decode[record.AuditEntry](kv)
		if err != nil {
			c.log.Error("cannot archive an audit entry", "error", err)
			continue
		}
		values = append(values, a.namespace, sanitizeName(e.Job), sanitizeName(e.ID), t.formatTime(e.Time.Time()))
		for _, text := range []string{e.Source, e.Actor, e.EtcdUser, e.Action, e.Target, e.Detail, e.Reason} {
			values = append(values, sanitizeText(record.TruncateText(text, record.MaxMessage))) // only a manually written entry is longer
		}
	}
	if len(values) == 0 {
		return nil
	}
	if err := a.writeRows(ctx, t, values); err != nil {
		c.isPrepared = false // the table may have been dropped or renamed
		return fmt.Errorf("writing to the table %s: %w", t.quotedName, err)
	}
	c.hasWritten = true
	return nil
}
