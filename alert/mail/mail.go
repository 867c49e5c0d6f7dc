// Package mail sends alerts by SMTP.
package mail

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/mailer"
	"github.com/shardjob/shardjob/task"
)

// SMTP configures the server and the sender. Host and From are required; see docs/alerts.md.
type SMTP = mailer.Config

// Config is a server and the recipients.
type Config struct {
	// SMTP is required.
	SMTP SMTP
	// Each of To is one address, as "ops@example.com" or "Ops <ops@example.com>".
	To []string
}

// maxDeferral is how long a recipient that gets 4xx replies is retried. After that its replies count as permanent
// until it accepts a message, so that a full mailbox does not block the route.
const maxDeferral = 15 * time.Minute

// Receiver is an [alert.Receiver] that sends each message as one plain-text mail.
type Receiver struct {
	config Config

	mu sync.Mutex
	// delivered has the alerts that recipients got while others are still being retried.
	delivered     map[delivery]bool
	deferredSince map[string]time.Time // by recipient
}

type delivery struct{ recipient, alertKey string }

// New validates config, and returns each error as a [task.FieldError]. It does not contact the server.
func New(config Config) (*Receiver, error) {
	var errs task.Mistakes
	errs.Add("smtp", config.SMTP.Validate())
	errs.Add("to", mailer.CheckAddresses(config.To))
	if err := errs.Err(); err != nil {
		return nil, err
	}
	task.Protect(config.SMTP.Password)
	var unique []string // a repeated address would be counted twice among the refused
	for _, address := range config.To {
		if !slices.Contains(unique, address) {
			unique = append(unique, address)
		}
	}
	config.To = unique
	return &Receiver{config: config, delivered: map[delivery]bool{}, deferredSince: map[string]time.Time{}}, nil
}

// Destination implements [alert.Addressed].
func (r *Receiver) Destination() string {
	return strings.Join(slices.Sorted(slices.Values(r.config.To)), "\n")
}

// Send implements [alert.Receiver]. A refused recipient does not affect the others. If all are
// refused, the error is temporary, so the alerts wait for a corrected config.
func (r *Receiver) Send(ctx context.Context, alerts []alert.Alert) error {
	var refusals error
	refusedCount, retry := 0, false
	for _, batch := range r.groupUndelivered(alerts) {
		err := r.config.SMTP.Send(ctx, r.composeMessage(batch))
		refused, isRefusal := errors.AsType[*mailer.RecipientsError](err)
		switch {
		case errors.Is(err, mailer.ErrContentRejected):
			return fmt.Errorf("%w: %w", alert.ErrRejected, err)
		case err == nil:
			refused = &mailer.RecipientsError{}
		case !isRefusal:
			return err
		}
		refusals, refusedCount = errors.Join(refusals, err), refusedCount+len(refused.Replies)
		retry = r.recordReplies(batch, refused.Replies) || retry
	}
	if retry || refusedCount == len(r.config.To) {
		return refusals
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if clear(r.delivered); refusals != nil {
		return fmt.Errorf("%w: %w", alert.ErrPartialDelivery, refusals)
	}
	return nil
}

// batch is recipients that lack the same alerts.
type batch struct {
	recipients []string
	alerts     []alert.Alert
}

func formatAlertKey(a alert.Alert) string { return fmt.Sprintln(a.ID, a.Count, a.Time.UnixMilli()) }

// groupUndelivered returns the batches by the keys of their alerts.
func (r *Receiver) groupUndelivered(alerts []alert.Alert) map[string]batch {
	r.mu.Lock()
	defer r.mu.Unlock()
	batches := map[string]batch{}
	for _, recipient := range r.config.To {
		pending := slices.DeleteFunc(slices.Clone(alerts), func(a alert.Alert) bool { return r.delivered[delivery{recipient, formatAlertKey(a)}] })
		if key := formatBatchKey(pending); key != "" {
			batches[key] = batch{append(batches[key].recipients, recipient), pending}
		}
	}
	return batches
}

func formatBatchKey(alerts []alert.Alert) string {
	var key strings.Builder
	for _, a := range alerts {
		key.WriteString(formatAlertKey(a))
	}
	return key.String()
}

func (r *Receiver) composeMessage(b batch) mailer.Message {
	var body strings.Builder
	for _, a := range b.alerts {
		fmt.Fprintf(&body, "%s\n\n", a)
	}
	return mailer.Message{
		To: r.config.To, Recipients: b.recipients, Subject: "[shardjob] " + alert.Subject(b.alerts), Text: body.String(), Key: formatBatchKey(b.alerts),
	}
}

// recordReplies records the deliveries of b, and reports whether a refused recipient is to be retried.
func (r *Receiver) recordReplies(b batch, refusals map[string]error) (retry bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, recipient := range b.recipients {
		switch reply := refusals[recipient]; {
		case reply == nil:
			delete(r.deferredSince, recipient)
			for _, a := range b.alerts {
				r.delivered[delivery{recipient, formatAlertKey(a)}] = true
			}
		case !mailer.IsPermanent(reply):
			if r.deferredSince[recipient].IsZero() {
				r.deferredSince[recipient] = time.Now()
			}
			retry = retry || time.Since(r.deferredSince[recipient]) < maxDeferral
		}
	}
	return retry
}
