package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/follow"
	"github.com/shardjob/shardjob/internal/logqueue"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry/ledger"
)

// FollowOptions name a follower of the ledger. Only Name is required.
//
// Any number of processes may follow under one name. One is active at a time, and its successor resumes from the
// position stored in etcd. The leader does not trim unread results unless the position has not advanced for seven
// days.
type FollowOptions struct {
	// Name matches [A-Za-z0-9._-]+. Use each name for runs or for fires, not for both.
	Name string
	// Job limits the follower to one job. Empty: the whole namespace.
	Job string
	// FromStart makes a new follower begin with the oldest result that the ledger has. Otherwise it
	// begins with the next.
	FromStart bool
	// OnGap receives the results that the follower will never see. Like the handler, it is retried until it returns
	// nil. Nil: gaps are only logged.
	OnGap func(context.Context, Gap) error
	// LeaseTTL is how long after a crash another process takes over. Zero: 10 s.
	LeaseTTL time.Duration
	// Logger receives the errors that are being retried. Nil: [slog.Default].
	Logger *slog.Logger
}

// Gap is results of a job that were trimmed before a follower read them, or that cannot be decoded.
type Gap struct {
	Job string `json:"job"`
	// Revision is etcd's revision at the newest of them.
	Revision int64 `json:"revision"`
	// From is when the follower last stored its position. Through is when the newest of them was
	// written, if that is known.
	From    time.Time `json:"from"`
	Through time.Time `json:"through,omitzero"`
	Reason  string    `json:"reason"`
}

// FollowRuns passes every run that ends, and every span of skips, to handle, in the order in which
// etcd stored them. It blocks until ctx ends, and then returns nil. It retries while etcd is unreachable.
//
// A batch is retried until handle returns nil. After a crash, the last second's batches are redelivered. The
// successes of a job that fires every second or so can be up to seven fires late.
func (c *Client) FollowRuns(ctx context.Context, options FollowOptions, handle func(context.Context, []Run) error) error {
	if handle == nil {
		return errNoHandler
	}
	return c.runFollower(ctx, options, follow.Reader{Pages: func(ctx context.Context, pages []ledger.Page) error {
		var runs []Run
		for _, page := range pages {
			for result := range page.Results() {
				runs = append(runs, Run(status.NewRun(page.Job, page.Page, result)))
			}
		}
		return handle(ctx, runs)
	}})
}

// FollowFires is FollowRuns for fires. It delivers each fire once all its items have a result or a skip. A span of
// fires that all items skipped is one Fire, and a rerun is a separate Fire.
func (c *Client) FollowFires(ctx context.Context, options FollowOptions, handle func(context.Context, Fire) error) error {
	if handle == nil {
		return errNoHandler
	}
	return c.runFollower(ctx, options, follow.Reader{Fire: func(ctx context.Context, ended *follow.Fire) error {
		fire, summary := Fire(status.NewFire(ended.Job, &ended.Fire)), ended.Summary()
		fire.State, fire.Reason, fire.Message = summary.State, summary.Reason, summary.Message
		return handle(ctx, fire)
	}})
}

// ErrFollowing is what Unfollow returns while a process follows under the name.
var ErrFollowing = ledger.ErrFollowing

var errNoHandler = errors.New("admin: the follower's handler is nil")

func (c *Client) runFollower(ctx context.Context, o FollowOptions, reader follow.Reader) error {
	feed, err := c.newFeed(o.Job, o.Name)
	if err != nil {
		return err
	}
	if err := follow.CheckTTL(o.LeaseTTL); err != nil {
		return fmt.Errorf("follower %q: %w", o.Name, err)
	}
	if o.OnGap != nil {
		reader.Gap = func(ctx context.Context, g follow.Gap) error {
			return o.OnGap(ctx, Gap{Job: g.Job, Revision: g.Rev, From: g.From.Time(), Through: g.Through.Time(), Reason: g.Reason})
		}
	}
	follower := follow.Follower{
		Feed: feed, FromStart: o.FromStart, Log: logqueue.Wrap(cmp.Or(o.Logger, slog.Default())).With("namespace", c.Namespace(), "follower", o.Name),
		Begin: func(*follow.Session) (follow.Reader, error) { return reader, nil },
	}
	follower.RunAlone(ctx, o.LeaseTTL)
	return nil
}

func (c *Client) newFeed(job, name string) (*ledger.Feed, error) {
	if err := record.CheckName(name); err != nil {
		return nil, fmt.Errorf("the follower's name %q %w", record.TruncateText(name, 50), err)
	}
	if job != "" && record.CheckName(job) != nil {
		return nil, status.WrapJobError(job, ErrNoJob)
	}
	return ledger.NewFeed(c.registry(), job, name), nil
}

// Unfollow deletes the position of a follower that is no longer used, so that the ledger need not
// wait for it. Job is as in [FollowOptions]. It fails while a process follows under the name.
//
// An alert route or a history can have several positions, named NAME and NAME@SUFFIX. NAME deletes
// each one that no process uses, and fails only if all are in use.
func (c *Client) Unfollow(ctx context.Context, job, name string) error {
	baseName, _, _ := strings.Cut(name, ledger.VariantSeparator)
	feed, err := c.newFeed(job, baseName)
	if err != nil {
		return err
	}
	return feed.WithName(name).Forget(ctx)
}
