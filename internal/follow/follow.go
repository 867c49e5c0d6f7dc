// Package follow reads the ledger from a stored position, in one process at a time.
//
// It delivers results in etcd revision order, and redelivers only those whose position the previous process did not
// store.
package follow

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/shardjob/shardjob/failover"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/ledger"
)

const (
	// minSaveInterval is the minimum interval between two writes of the position.
	minSaveInterval = time.Second
	// refreshInterval is how often an idle follower rewrites its position, to show that it is in use.
	refreshInterval = 6 * time.Hour
	// shutdownTimeout is the timeout of each final write of a stopping follower.
	shutdownTimeout = 2 * time.Second
)

// Follower configures a reader of the ledger.
type Follower struct {
	Feed *ledger.Feed
	// FromStart makes a new follower begin with the oldest page instead of the next one.
	FromStart bool
	// AfterRev, if set, makes a new follower of fires begin with those that ended after that revision.
	AfterRev int64
	// Unbuffered is set if the holders of the feed's job buffer no results, so that a crash orphans none.
	Unbuffered bool
	// Definition, if set, makes RunAlone share a position only with processes that have an equal one.
	// Feed is then replaced by that of their variant before Begin is called.
	Definition *record.FollowerDefinition
	// Grace is how long a stopping follower may continue to deliver the pages that are already stored.
	Grace time.Duration
	Log   *slog.Logger
	// Begin is called each time this process is elected.
	Begin func(*Session) (Reader, error)
}

// Reader holds the callbacks of one Session. Each is retried until it returns nil, and none are called concurrently.
// Only one of Pages and Fire is set.
type Reader struct {
	Pages func(context.Context, []ledger.Page) error
	Fire  func(context.Context, *Fire) error
	// Gap receives the pages that were trimmed before they were read, or cannot be decoded. Nil: gaps are only
	// logged.
	Gap func(context.Context, Gap) error
	// Flush, if set, must succeed before the position advances past the delivered results.
	Flush func(context.Context) error
}

// Gap is results of a job that a follower will never see.
type Gap struct {
	Job string
	Rev int64
	// From and Through bound the time at which they were written. Through is zero if it is unknown.
	From, Through record.Time
	Reason        string
}

// Start stores the position of a follower of fires if it has none, so that no fire which ends from
// now on is missed.
func Start(ctx context.Context, feed *ledger.Feed) error {
	_, err := feed.Open(ctx, func(rev int64) record.Follower { return newPosition(rev, false, true) })
	return err
}

// newPosition returns a new follower's position. A follower of fires replays the whole ledger once, to find the open
// fires.
func newPosition(rev int64, fromStart, fires bool) record.Follower {
	position := record.Follower{Began: rev, Updated: record.At(time.Now())}
	switch {
	case fromStart:
	case fires:
		position.Read, position.Unlisted = rev, true
	default:
		position.Rev = rev
	}
	return position
}

// Run campaigns on session's lease and follows while elected, until stop or leased ends.
func (f *Follower) Run(stop, leased context.Context, session *registry.Session) {
	stop, cancel := context.WithCancel(stop)
	defer cancel()
	defer context.AfterFunc(leased, cancel)()
	electionErrors := errorlog.Reporter{Log: f.Log, Message: "cannot take part in the follower election"}
	semaphore := f.Feed.Semaphore(leased, session, electionErrors.Report)
	semaphore.SetLimit(1)
	errorLog := errorlog.Reporter{Log: f.Log, Message: "cannot follow the ledger"}
	for range backoff.Attempts(stop) {
		ticket := semaphore.Enqueue(0)
		select {
		case <-ticket.Granted:
			if err := f.runSession(stop, leased, ticket); stop.Err() == nil {
				errorLog.Report(err)
			}
		case <-stop.Done():
		}
		ticket.Release()
	}
}

// CheckTTL validates a user's LeaseTTL for RunAlone.
func CheckTTL(ttl time.Duration) error {
	if ttl != 0 && (ttl < time.Second || ttl > 24*time.Hour) {
		return fmt.Errorf("LeaseTTL is %v, and must be from 1s to 24h", ttl)
	}
	return nil
}

// RunAlone is Run on leases that it grants itself, until ctx ends.
func (f *Follower) RunAlone(ctx context.Context, ttl time.Duration) {
	host, _ := os.Hostname() // only identifies the candidate to operators
	id := fmt.Sprintf("process %d on %s", os.Getpid(), host)
	errorLog := errorlog.Reporter{Log: f.Log, Message: "cannot grant or revoke the follower's lease"}
	member := failover.Member{
		Registry: f.Feed.Registry(), ID: id, TTL: cmp.Or(ttl, 10*time.Second), Now: time.Now, Report: errorLog.Report,
		Serve: func(session *registry.Session, guard *failover.Guard) bool {
			if f.Definition == nil {
				f.Run(ctx, guard.Context(), session)
			} else {
				f.runVariant(ctx, guard.Context(), session)
			}
			return true
		},
	}
	member.Run(ctx)
}
