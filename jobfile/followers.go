package jobfile

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"time"

	_ "github.com/go-sql-driver/mysql" // for history
	_ "github.com/jackc/pgx/v5/stdlib" // for history
	"golang.org/x/sync/errgroup"
	_ "modernc.org/sqlite" // for history

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/alert/mail"
	"github.com/shardjob/shardjob/alert/webhook"
	"github.com/shardjob/shardjob/history"
	"github.com/shardjob/shardjob/internal/datasource"
	"github.com/shardjob/shardjob/internal/tlsconfig"
	"github.com/shardjob/shardjob/task"
)

func (s *alertSpec) newRoute(to alert.Receiver) alert.Route {
	return alert.Route{Name: s.Name, To: to, On: s.On, Jobs: s.Jobs, Repeat: s.Repeat, Late: s.Late, OmitLogs: s.OmitLogs}
}

// buildAlerts validates the routes, resolves their paths and sets their default jobs.
func (b *builder) buildAlerts() {
	lines := map[string]int{}
	for i, spec := range b.spec.Alerts {
		path := indexPath("alerts", i)
		if first, taken := lines[spec.Name]; taken {
			b.addError(path+".name", "the name is already used on line %d", first)
		} else if spec.Name != "" {
			b.declare(routeDeclaration, spec.Name, "", path+".name")
		}
		lines[spec.Name] = b.lines[path]
		// A route's validation errors name no field, so each key is validated separately.
		for key, part := range map[string]alertSpec{"name": {Name: spec.Name}, "jobs": {Name: "a", Jobs: spec.Jobs}} {
			b.reportValidationErrors(joinPath(path, key), part.newRoute(alert.ReceiverFunc(nil)).Validate(), nil)
		}
		if (spec.Mail == nil) == (spec.Webhook == nil) && !b.invalid[path+".mail"] && !b.invalid[path+".webhook"] {
			b.addError(path, "set either mail or webhook; for both, write two alerts")
		}
		if spec.Mail != nil {
			_, err := mail.New(mail.Config(*spec.Mail))
			b.reportFieldErrors(path+".mail", err)
		}
		if w := spec.Webhook; w != nil {
			_, err := w.newReceiver(nil, func(key string, secret task.Secret) string {
				b.reportFieldErrors(joinPath(path+".webhook", key), secret.Validate())
				return "https://example.invalid"
			})
			b.reportFieldErrors(path+".webhook", err)
		}
		if len(spec.Jobs) == 0 && b.directory != "" {
			if spec.Jobs = slices.Sorted(maps.Keys(b.paths)); len(spec.Jobs) == 0 && b.failedStage == 0 {
				b.addError(path, `without "jobs" it covers the jobs of its own file, which has none; add jobs: ["*"] to cover the namespace`)
			}
		}
		b.spec.Alerts[i] = b.resolvePaths(path, spec)
	}
}

// newReceiver resolves each secret with readSecret, which reports its own errors.
func (s *webhookSpec) newReceiver(client *http.Client, readSecret func(key string, secret task.Secret) string) (*webhook.Receiver, error) {
	config := webhook.Config{URL: readSecret("url", s.URL), Format: webhook.Format(s.Format), Headers: map[string]string{}, Client: client}
	if !s.Secret.IsZero() {
		config.Secret = readSecret("secret", s.Secret)
	}
	for name, secret := range s.Headers {
		config.Headers[name] = readSecret("headers."+name, secret)
	}
	return webhook.New(config)
}

func (s *historySpec) newConfig(db *sql.DB) history.Config {
	return history.Config{DB: db, Dialect: history.Dialect(s.Driver), Table: s.Table, Name: s.Name}
}

// buildHistory validates the history, and resolves its paths.
func (b *builder) buildHistory() {
	spec := b.spec.History
	if spec == nil {
		return
	}
	b.declare(historyDeclaration, "", fmt.Sprintf("%q", *spec), "history")
	b.spec.History = b.resolvePaths("history", spec)
	switch {
	case spec.File == "":
		if spec.DSN.IsZero() && spec.Driver == "sqlite" {
			b.addError("history.file", "this key is required")
		} else {
			b.reportFieldErrors("history.dsn", spec.DSN.Validate())
		}
	case spec.Driver != "sqlite" && spec.Driver != "" || !spec.DSN.IsZero():
		b.addError("history.file", "file excludes dsn, and is only for sqlite")
	}
	for key, part := range map[string]historySpec{"table": {Table: spec.Table}, "name": {Name: spec.Name}} {
		part.Driver = "sqlite"
		b.reportFieldErrors("history."+key, part.newConfig(new(sql.DB)).Validate())
	}
}

// Followers is a file's alerts and history, ready to run.
type Followers struct {
	// AlertLogs is the [alert.Config.Logs] of Run. Nil: alerts have no logs.
	AlertLogs *alert.LogConfig

	routes  []alert.Route
	history history.Config
}

// readSecrets reads the secrets of the file's alerts and history. A retained file keeps the values of the previous load
// where that fails; without them it loses that route or the history, and still runs its jobs.
func (b *builder) readSecrets() {
	reportError := func(path string, err error) {
		if b.addError(path, "%v", err); b.version.isRetained {
			b.diagnostics, b.errors = append(b.diagnostics, b.errors...), nil
		}
	}
	var alerts []alertSpec
	for i, spec := range b.spec.Alerts {
		var err error
		if spec.receiver, err = spec.newReceiver(); err == nil {
			alerts = append(alerts, spec)
		} else if j := slices.IndexFunc(b.previous.alerts, func(s alertSpec) bool { return s.Name == spec.Name }); j >= 0 && b.version.isRetained {
			alerts = append(alerts, b.previous.alerts[j])
		} else {
			reportError(indexPath("alerts", i), err)
		}
	}
	b.spec.Alerts = alerts
	if spec := b.spec.History; spec != nil {
		var err error
		if spec.dsn, err = spec.readDSN(); err != nil {
			if b.spec.History = b.previous.history; b.spec.History == nil || !b.version.isRetained {
				reportError("history", err)
			}
		}
	}
}

// Followers reads the secrets of the file's alerts and history, unless a [Loader] has. It opens no connection. Close
// the result.
func (f *File) Followers() (*Followers, error) {
	var followers Followers
	var errs []error
	for _, spec := range f.alerts {
		if spec.receiver == nil {
			var err error
			if spec.receiver, err = spec.newReceiver(); err != nil {
				errs = append(errs, fmt.Errorf("alert %q: %w", spec.Name, err))
			}
		}
		followers.routes = append(followers.routes, spec.newRoute(spec.receiver))
	}
	if f.history != nil {
		db, err := f.history.openDatabase()
		if err != nil {
			errs = append(errs, fmt.Errorf("history: %w", err))
		}
		followers.history = f.history.newConfig(db)
	}
	if len(errs) > 0 {
		return nil, errors.Join(append(errs, followers.Close())...)
	}
	return &followers, nil
}

func (s *alertSpec) newReceiver() (alert.Receiver, error) {
	var secretErrors task.Mistakes
	readSecret := func(key string, secret task.Secret) string {
		task.Protect(secret)
		value, err := secret.Read()
		secretErrors.Add(key, err)
		return value
	}
	if s.Mail != nil {
		if password := s.Mail.SMTP.Password; !password.IsZero() {
			readSecret("smtp.password", password) // fail now instead of at the first alert
		}
		receiver, err := mail.New(mail.Config(*s.Mail))
		return receiver, errors.Join(secretErrors.Err(), err)
	}
	tls, err := tlsconfig.Load(s.Webhook.CAFile)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: tls, IdleConnTimeout: time.Minute}
	receiver, err := s.Webhook.newReceiver(&http.Client{Transport: transport}, readSecret)
	if secretErrors.Err() != nil {
		return nil, secretErrors.Err()
	}
	return receiver, err
}

var historyDrivers = map[string]string{"postgres": "pgx", "mysql": "mysql", "sqlite": "sqlite"}

// readDSN returns a connection string that sql.Open accepts.
func (s *historySpec) readDSN() (string, error) {
	if s.File != "" {
		return "file:" + url.PathEscape(s.File) + "?_pragma=busy_timeout(10000)", nil
	}
	task.Protect(s.DSN)
	redactor := task.NewRedactor()
	dsn, err := redactor.Read(s.DSN)
	if err == nil && s.Driver != "sqlite" {
		err = datasource.Check(s.Driver, dsn)
	}
	if err != nil {
		return "", err
	}
	db, err := sql.Open(historyDrivers[s.Driver], dsn)
	if err != nil {
		return "", redactor.Error(err)
	}
	return dsn, db.Close()
}

func (s *historySpec) openDatabase() (_ *sql.DB, err error) {
	dsn := s.dsn
	if dsn == "" {
		if dsn, err = s.readDSN(); err != nil {
			return nil, err
		}
	}
	if s.File != "" {
		// SQLite would create the file world-readable. It reports any error on first use.
		if file, err := os.OpenFile(s.File, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_ = file.Close() // nothing was written
		}
	}
	return sql.Open(historyDrivers[s.Driver], dsn)
}

// Run sends the alerts and writes the history until ctx is done. A zero leaseTTL is 10 s, and a nil log is
// [slog.Default].
func (f *Followers) Run(ctx context.Context, client *admin.Client, leaseTTL time.Duration, log *slog.Logger) error {
	group, ctx := errgroup.WithContext(ctx)
	if len(f.routes) > 0 {
		group.Go(func() error {
			return alert.Run(ctx, client, alert.Config{Routes: f.routes, LeaseTTL: leaseTTL, Logger: log, Logs: f.AlertLogs})
		})
	}
	if config := f.history; config.DB != nil {
		config.LeaseTTL, config.Logger = leaseTTL, log
		group.Go(func() error { return history.Run(ctx, client, config) })
	}
	return group.Wait()
}

// Close closes the history's database. Call it after Run has returned.
func (f *Followers) Close() error {
	if f.history.DB == nil {
		return nil
	}
	return f.history.DB.Close()
}
