package alert

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/logqueue"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry/ledger"
)

// Config configures [Run]. Only Routes is required.
type Config struct {
	// Routes deliver independently of each other.
	Routes []Route
	// LeaseTTL is the failover delay after a crash of the sending process. Zero: 10 s.
	LeaseTTL time.Duration
	// Logger logs failures that are being retried. Nil: [slog.Default].
	Logger *slog.Logger
	// Logs adds the last lines of the failed attempt's log to failure alerts. Nil: alerts have no log.
	Logs *LogConfig
}

// Route is one receiver and the alerts that it gets. Only Name and To are required.
type Route struct {
	// Name matches [A-Za-z0-9._-]+, and is the etcd key of the route's position. Of all processes whose route has
	// the same Name, On, Jobs and destination, one sends. A new Name starts with the fires that end next.
	Name string
	// To is the receiver.
	To Receiver
	// On lists the kinds to send. Empty: all.
	On []Kind
	// Jobs lists job name patterns, in which * matches any text. Empty: all jobs.
	Jobs []string
	// Repeat is the minimum interval between alerts of one kind for one job. Those raised within it are merged into
	// one. Zero: 15 minutes.
	Repeat time.Duration
	// Late is the delay after its fire time at which an unstarted fire is [Missed]. Keep it above the instances'
	// lease TTL. Zero: 5 minutes.
	Late time.Duration
	// OmitLogs keeps the output of attempts from this route's receiver.
	OmitLogs bool
}

// Validate returns all errors in the config, joined. Run calls it.
func (c Config) Validate() error {
	var errs []error
	if len(c.Routes) == 0 {
		errs = append(errs, errors.New("the field Routes is empty; add at least one route"))
	}
	errs = append(errs, follow.CheckTTL(c.LeaseTTL))
	if c.Logs != nil {
		errs = append(errs, c.Logs.validate())
	}
	for i, route := range c.Routes {
		if slices.ContainsFunc(c.Routes[:i], func(other Route) bool { return other.Name == route.Name }) {
			errs = append(errs, fmt.Errorf("two routes have the name %q", record.TruncateText(route.Name, 50)))
		}
		errs = append(errs, route.Validate())
	}
	return errors.Join(errs...)
}

// Validate returns all errors in the route, joined.
func (r Route) Validate() error {
	var errs []error
	if err := record.CheckName(r.Name); err != nil {
		errs = append(errs, fmt.Errorf("its name %w", err))
	}
	if r.To == nil {
		errs = append(errs, errors.New("the field To is nil, so it has no receiver"))
	}
	for _, kind := range r.On {
		if !slices.Contains(Kinds(), kind) {
			errs = append(errs, fmt.Errorf("%q is not a kind of alert; use one of %v", record.TruncateText(string(kind), 50), Kinds()))
		}
	}
	for _, pattern := range r.Jobs {
		if pattern == "" || slices.ContainsFunc([]rune(pattern), func(c rune) bool { return c != '*' && !record.IsNameRune(c) }) {
			errs = append(errs, fmt.Errorf("%q matches no job; write one name, with * for any text", record.TruncateText(pattern, 50)))
		}
	}
	if r.Repeat < 0 || r.Late < 0 {
		errs = append(errs, fmt.Errorf("the field Repeat is %v and Late is %v; neither can be negative", r.Repeat, r.Late))
	}
	if len(errs) > 0 {
		return fmt.Errorf("route %q: %w", record.TruncateText(r.Name, 50), errors.Join(errs...))
	}
	return nil
}

func (r *Route) includesKind(kind Kind) bool { return len(r.On) == 0 || slices.Contains(r.On, kind) }

func (r *Route) coversJob(job string) bool {
	return (&record.FollowerDefinition{Jobs: r.Jobs}).Covers(job)
}

// Run sends a namespace's alerts until ctx is done, and then returns nil. It retries while etcd or a receiver is
// unreachable. Any number of processes may call it with the same config.
func Run(ctx context.Context, client *admin.Client, config Config) error {
	if client == nil {
		return errors.New("alert: the admin client is nil")
	}
	if err := config.Validate(); err != nil {
		return fmt.Errorf("alert: %w", err)
	}
	var routes sync.WaitGroup
	for _, route := range config.Routes {
		route.Repeat, route.Late = cmp.Or(route.Repeat, 15*time.Minute), cmp.Or(route.Late, 5*time.Minute)
		follower := follow.Follower{
			Feed: ledger.NewFeed((*status.Reader)(client).Registry(), "", "alert-"+route.Name),
			Log:  logqueue.Wrap(cmp.Or(config.Logger, slog.Default())).With("namespace", client.Namespace(), "alert_route", route.Name),

			Definition: route.buildDefinition(),
		}
		follower.Begin = func(session *follow.Session) (follow.Reader, error) {
			return startEvaluator(session, &follower, &route, newLogFetcher(client, config.Logs, &route))
		}
		routes.Go(func() { follower.RunAlone(ctx, config.LeaseTTL) })
	}
	routes.Wait()
	return nil
}
