package alert

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/errorlog"
	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	// maxRetryAfter limits the delay that a receiver can request.
	maxRetryAfter = time.Hour
	// rejectedRetryInterval applies to a job's alerts that were rejected without their messages too.
	// They never expire, because a server gives the same reply for a wrong config or an exhausted quota.
	rejectedRetryInterval = 15 * time.Minute

	omittedMessage = "The message is omitted, because the receiver rejected it. The job's runs have it."
)

// Errors that a [Receiver] can wrap. After any other error the same alerts are sent again.
var (
	// ErrRejected means that the content is refused permanently. The route sends the alerts again
	// without their messages and logs, and then each job's separately, so that they block no others.
	ErrRejected = errors.New("the content is rejected")
	// ErrPartialDelivery means that only some recipients got the alerts. The route logs the error and
	// does not send them again.
	ErrPartialDelivery = errors.New("some recipients did not get the alerts")
)

type retryAfterError struct {
	error
	delay time.Duration
}

func (e *retryAfterError) Unwrap() error { return e.error }

// RetryAfter marks a [Receiver]'s error with the minimum delay before the route's next message, of
// at most an hour. Nil stays nil.
func RetryAfter(err error, delay time.Duration) error {
	if err == nil {
		return nil
	}
	return &retryAfterError{err, min(delay, maxRetryAfter)}
}

// runDelivery sends the due alerts until ctx is done.
func (o *outbox) runDelivery(ctx context.Context) {
	errorLog := errorlog.Reporter{Log: o.log, Message: "cannot send alerts"}
	for retryDelay := minSendInterval; backoff.Sleep(ctx, batchDelay); {
		o.dropCopiedStates(ctx)
		alerts, next := o.getUnsilencedAlerts(ctx)
		if len(alerts) == 0 {
			if o.flush(ctx) != nil { // the follower reports that etcd is unreachable
				next = time.Now().Add(minSendInterval)
			}
			select {
			case <-ctx.Done():
			case <-o.wake:
			case <-time.After(time.Until(next)):
			}
			continue
		}
		err := o.deliverBatch(ctx, alerts)
		if ctx.Err() == nil {
			errorLog.Report(err)
		}
		delay := retryDelay
		if retryDelay = min(2*retryDelay, maxRetryDelay); err == nil {
			delay, retryDelay = minSendInterval, minSendInterval
		} else if throttled, ok := errors.AsType[*retryAfterError](err); ok {
			delay = max(delay, throttled.delay)
		}
		backoff.Sleep(ctx, delay)
	}
}

// deliverBatch returns only the errors after which the route must back off.
func (o *outbox) deliverBatch(ctx context.Context, alerts []Alert) error {
	withLogs := alerts
	if o.logs != nil {
		withLogs = o.logs.addLogs(ctx, alerts)
	}
	err := o.send(ctx, withLogs)
	if errors.Is(err, ErrRejected) && slices.ContainsFunc(withLogs, func(a Alert) bool { return a.Message != "" || a.Log != nil }) {
		o.log.Warn("the receiver rejected alerts; sending them without their messages", "alerts", Subject(alerts), "error", err)
		if !backoff.Sleep(ctx, minSendInterval) {
			return ctx.Err()
		}
		err = o.send(ctx, omitMessages(alerts))
	}
	switch {
	case errors.Is(err, ErrRejected):
		o.isolateJobs(alerts, err)
		return nil
	case errors.Is(err, ErrPartialDelivery):
		o.log.Error("alerts were delivered only in part", "alerts", Subject(alerts), "error", err)
	case err != nil:
		return err
	}
	o.markSent(ctx, alerts)
	return nil
}

func omitMessages(alerts []Alert) []Alert {
	alerts = slices.Clone(alerts)
	for i := range alerts {
		if alerts[i].Message != "" {
			alerts[i].Message = omittedMessage
		}
	}
	return alerts
}

// isolateJobs keeps the jobs of rejected alerts out of later batches.
func (o *outbox) isolateJobs(alerts []Alert, cause error) {
	retryTime := time.Now()
	if !slices.ContainsFunc(alerts, func(a Alert) bool { return a.Job != alerts[0].Job }) {
		for _, a := range alerts {
			o.log.Error("the receiver rejected an alert, which is not delivered", "alert", a.String(), "retry_in", rejectedRetryInterval, "error", cause)
		}
		retryTime = retryTime.Add(rejectedRetryInterval)
	}
	for _, a := range alerts {
		o.isolated[a.Job] = retryTime
	}
}

func (o *outbox) markSent(ctx context.Context, alerts []Alert) {
	for _, a := range alerts {
		o.updateState(a.Job, func(n *jobAlertState) bool { n.markSent(&a, record.At(time.Now())); return true })
		delete(o.isolated, a.Job)
	}
	_ = o.flush(ctx) // states that are not stored stay dirty
}

func (o *outbox) send(ctx context.Context, alerts []Alert) (err error) {
	sendCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), sendTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { backoff.Sleep(sendCtx, sendGracePeriod); cancel() })()
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("the receiver panicked: %v", value)
		}
	}()
	copies := slices.Clone(alerts)
	for i := range copies {
		copies[i].Tally = maps.Clone(copies[i].Tally)
		if log := copies[i].Log; log != nil {
			copies[i].Log = new(*log)
		}
	}
	return o.route.To.Send(sendCtx, copies)
}
