package sqltask

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/mailer"
	"github.com/shardjob/shardjob/task"
)

// checkpointTimeout limits a write of committedMarker, which must also follow a cancelled attempt.
const checkpointTimeout = 5 * time.Second

// committedMarker is the item's checkpoint from the commit until the mail has been sent or has failed.
var committedMarker = []byte("sql: committed")

// mailRetryDelays are the delays between the attempts to send one result.
var mailRetryDelays = []time.Duration{time.Second, 2 * time.Second, 4 * time.Second, 8 * time.Second}

// checkNotCommitted fails a run whose earlier attempt was interrupted between its commit and its mail.
func checkNotCommitted(ctx context.Context, s *shardjob.Shard) error {
	if s.CheckpointRunID() != s.RunID() || !bytes.Equal(s.Checkpoint(), committedMarker) {
		return nil
	}
	saveMarker(ctx, s, nil)
	return shardjob.NoRetry(errors.New("the SQL has committed and is not repeated, but its mail was interrupted and may not have been sent"))
}

// saveMarker only logs an error, because the run's result does not depend on the marker. It keeps any
// other checkpoint, which belongs to a handler that calls the task.
func saveMarker(ctx context.Context, s *shardjob.Shard, marker []byte) {
	if checkpoint := s.Checkpoint(); checkpoint != nil && !bytes.Equal(checkpoint, committedMarker) {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), checkpointTimeout)
	defer cancel()
	if err := s.SaveCheckpoint(ctx, marker); err != nil {
		s.Logger().Warn("cannot record the state of the SQL task's mail", "error", err)
	}
}

// mailResult sends the result of committed statements. No error of it makes them run again.
func (c Mail) mailResult(ctx context.Context, s *shardjob.Shard, rows *result) error {
	saveMarker(ctx, s, committedMarker)
	err := c.sendWithRetries(ctx, c.composeMessage(s, task.RunID(ctx, s), rows))
	// After these causes an error hands the run to its next holder, which needs the marker.
	if cause := context.Cause(ctx); err == nil || !errors.Is(cause, shardjob.ErrDrained) && !errors.Is(cause, shardjob.ErrLeaseLost) {
		saveMarker(ctx, s, nil)
	}
	if err != nil {
		return shardjob.NoRetry(fmt.Errorf("the SQL has committed and is not repeated, but its mail failed: %w", err))
	}
	return nil
}

// sendWithRetries retries temporary failures, for the recipients that do not have the message yet.
func (c Mail) sendWithRetries(ctx context.Context, message mailer.Message) error {
	message.Recipients = slices.Clone(message.To)
	var rejections error
	for attempt := 0; ; attempt++ {
		err := c.SMTP.Send(ctx, message)
		if refused, ok := errors.AsType[*mailer.RecipientsError](err); ok {
			message.Recipients = slices.DeleteFunc(message.Recipients, func(address string) bool {
				return refused.Replies[address] == nil || mailer.IsPermanent(refused.Replies[address])
			})
			if len(message.Recipients) < len(refused.Replies) {
				rejections, err = errors.Join(rejections, err), nil
			}
		} else if err == nil || mailer.IsPermanent(err) {
			message.Recipients = nil
		}
		if len(message.Recipients) == 0 || attempt == len(mailRetryDelays) || !backoff.Sleep(ctx, mailRetryDelays[attempt]) {
			return errors.Join(rejections, err)
		}
	}
}
