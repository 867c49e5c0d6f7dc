// Package alert sends alerts when a job fails, times out, fails over, recovers, or misses a fire or a deadline.
//
// [Run] follows the namespace's ledger from a position stored in etcd, so it can run in any process, a crash loses
// no alert, and a slow receiver delays no job. Packages alert/mail and alert/webhook implement receivers. See
// docs/alerts.md.
package alert

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
)

// Kind is the event type of an alert.
type Kind string

// The kinds of alert.
const (
	Failure  Kind = "failure"  // an item failed after its retries, timed out or was interrupted
	Timeout  Kind = "timeout"  // an item's last attempt timed out
	Recovery Kind = "recovery" // a fire succeeded after a failure, or after the job was overdue
	Workflow Kind = "workflow" // a workflow's run ended
	Failover Kind = "failover" // a run lost its holder
	Missed   Kind = "missed"   // a fire is overdue, or was skipped as a misfire
	Deadline Kind = "deadline" // a fire had not succeeded by Job.Deadline
	Paused   Kind = "paused"   // Job.PauseAfterFailures has paused the job
	Gap      Kind = "gap"      // results were trimmed before the route had read them
)

// Kinds returns every kind.
func Kinds() []Kind {
	return []Kind{Failure, Timeout, Recovery, Workflow, Failover, Missed, Deadline, Paused, Gap}
}

// Alert describes one fire, or the newest of Count fires with the same Job and Kind.
type Alert struct {
	// ID is unchanged if the alert is redelivered after a crash.
	ID string `json:"id"`
	// Kind is the event type. Namespace and Job identify the job.
	Kind      Kind   `json:"kind"`
	Namespace string `json:"namespace"`
	Job       string `json:"job"`
	// Time is the time of the event.
	Time time.Time `json:"time"`
	// FireTime is zero for a [Gap], and for the [Recovery] of a continuous job.
	FireTime time.Time `json:"fire_time,omitzero"`
	Request  string    `json:"request,omitzero"` // empty for a scheduled fire
	// Deadline is the time by which the fire had to succeed. Only the kind [Deadline] has it.
	Deadline time.Time `json:"deadline,omitzero"`

	// State, Tally and Message are the fire's outcome. For an overdue fire, State is pending and Message gives the
	// reason. For a missed deadline they are as in [admin.MissedDeadline]. Message can contain any text that a
	// handler returned.
	State   admin.State           `json:"state,omitzero"`
	Tally   map[admin.State]int64 `json:"tally,omitempty"`
	Message string                `json:"message,omitzero"`
	// FailedOver is the number of the fire's runs that lost a holder.
	FailedOver int `json:"failed_over,omitzero"`
	// RunID identifies the failed run of the item that Message describes. Only a [Failure], a [Timeout] and a failed
	// [Workflow] have it.
	RunID string `json:"run_id,omitzero"`
	// Log is the end of that run's log. It is nil without [Config.Logs], or if the attempt had no output.
	Log *Log `json:"log,omitzero"`

	// Count is the number of alerts merged into this one, and First is the Time of the oldest.
	Count int       `json:"count"`
	First time.Time `json:"first"`
}

// Receiver delivers alerts.
type Receiver interface {
	// Send delivers one or more alerts, oldest first, as one message. An error causes a retry; see [ErrRejected],
	// [ErrPartialDelivery] and [RetryAfter]. The error is logged, so it must contain no secret.
	Send(ctx context.Context, alerts []Alert) error
}

// ReceiverFunc adapts a function to a [Receiver].
type ReceiverFunc func(ctx context.Context, alerts []Alert) error

// Send calls f.
func (f ReceiverFunc) Send(ctx context.Context, alerts []Alert) error { return f(ctx, alerts) }

// Title returns one line, such as "billing/invoices failed". It contains no text from a handler.
func (a Alert) Title() string {
	description := strings.ReplaceAll(string(a.State), "_", " ")
	switch {
	case a.Kind == Recovery:
		description = "has recovered"
	case a.Kind == Failover:
		description = "failed over"
	case a.Kind == Missed:
		description = "was due and did not run"
	case a.Kind == Deadline:
		description = "missed its deadline (" + formatMissedState(a.State) + ")"
	case a.Kind == Paused:
		description = "was paused after failures"
	case a.Kind == Gap:
		description = "has results that no alert covers"
	case a.State == admin.Interrupted, a.State == admin.Stopped, a.State == admin.Skipped:
		description = "was " + description
	}
	if a.Count > 1 {
		description += fmt.Sprintf(" (%d times)", a.Count)
	}
	return fmt.Sprintf("%s/%s %s", a.Namespace, a.Job, description)
}

func formatMissedState(state admin.State) string {
	switch state {
	case admin.Succeeded:
		return "succeeded late"
	case admin.Pending:
		return "not running"
	}
	return strings.ReplaceAll(string(state), "_", " ")
}

// String returns the title and the details, as lines of plain text.
func (a Alert) String() string {
	const timeLayout = "2006-01-02 15:04:05 MST"
	lines := []string{a.Title()}
	add := func(condition bool, format string, value any) {
		if condition {
			lines = append(lines, fmt.Sprintf(format, value))
		}
	}
	var items []string
	for _, state := range []admin.State{admin.Failed, admin.TimedOut, admin.Interrupted, admin.Stopped, admin.Skipped, admin.Succeeded} {
		if n := a.Tally[state]; n > 0 {
			items = append(items, fmt.Sprintf("%d %s", n, strings.ReplaceAll(string(state), "_", " ")))
		}
	}
	if a.FailedOver > 0 {
		items = append(items, fmt.Sprintf("%d lost a holder", a.FailedOver))
	}
	add(!a.FireTime.IsZero(), "Fire: %s", a.FireTime.UTC().Format(timeLayout))
	add(!a.Deadline.IsZero(), "Deadline: %s", a.Deadline.UTC().Format(timeLayout))
	add(a.Request != "", "Request: %s", a.Request)
	add(len(items) > 0, "Items: %s", strings.Join(items, ", "))
	add(a.Count > 1, "First: %s", a.First.UTC().Format(timeLayout))
	add(a.Message != "", "%s", a.Message)
	add(a.Log != nil, "%s", a.Log)
	return strings.Join(lines, "\n")
}

// Subject returns a one-line summary of alerts.
func Subject(alerts []Alert) string {
	switch len(alerts) {
	case 0:
		return ""
	case 1:
		return alerts[0].Title()
	}
	return fmt.Sprintf("%s, and %d more", alerts[0].Title(), len(alerts)-1)
}
