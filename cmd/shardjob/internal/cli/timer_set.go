package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/timerstore"
)

// The limits of standard input. A payload may be indented, so its limit is above timerstore.MaxPayload.
const maxPayloadInputBytes, maxImportBytes = 1 << 20, 64 << 20

// timerSetResult is the JSON result of "timer set".
type timerSetResult struct {
	Next     time.Time `json:"next,omitzero"`
	IsPaused bool      `json:"paused"`
	// IsCancelled is what "timer cancel" would have reported for the version that was replaced.
	IsCancelled bool `json:"cancelled"`
}

func (a *app) newTimerSetCommand() (cmd *cobra.Command) {
	var spec timerstore.Timer
	var delay time.Duration
	var payload string
	var mustBeNew bool
	cmd = a.newTimerIDCommand("set", "Create or replace a timer, for one time or for a cron schedule", func(ctx context.Context, target timerTarget) error {
		c, err := a.newTimeCodec(timeline.ZoneName(spec.Cron, ""))
		if err != nil {
			return err
		}
		if err := c.parseFlags(cmd.Flags()); err != nil {
			return err
		}
		if cmd.Flags().Changed("in") {
			spec.At = c.now.Add(delay)
		}
		if spec.Cron != "" && a.zone != "" {
			spec.TimeZone = c.zone.String()
		}
		if spec.ID = target.id; payload == "-" {
			if spec.Payload, err = readStandardInput(ctx, maxPayloadInputBytes); err != nil {
				return err
			}
		} else if payload != "" {
			spec.Payload = []byte(payload)
		}
		var result timerSetResult
		if mustBeNew {
			err = target.store.Create(ctx, spec)
		} else {
			result.IsCancelled, err = target.store.Set(ctx, spec)
		}
		if err != nil {
			return err
		}
		stored, _ := target.store.Get(ctx, target.id) // the timer is stored, and may have fired already
		result.Next, result.IsPaused = cmp.Or(stored.Next, spec.At).UTC(), stored.State == timerstore.Paused
		a.warnIfQueueIsStopped(target.queue)
		if !spec.At.IsZero() && spec.At.Before(c.now) {
			a.out.printDiagnostic("--at is %s, which has passed, so the timer is due now.", c.format(spec.At))
		}
		return a.out.printValue(result, func() {
			a.out.printResult("%s is set%s%s.", target.String(), textIf(!result.Next.IsZero(), ", and is due at "+c.format(result.Next)), textIf(result.IsPaused, ", but it is paused"))
		})
	})
	cmd.Example = `  shardjob timer set orders order-42 --in 30m --payload '{"number": 42}'
  shardjob timer set reports acme --cron "0 9 * * MON" --zone Europe/Berlin --end 2027-12-31`
	f := cmd.Flags()
	f.Var(&timeFlag{&spec.At, parseFirstTime, ""}, "at", "fire once, at this `time`, which is in --zone or UTC unless it has an offset")
	addDurationFlag(f, &delay, "in", 0, "fire once, after this delay")
	f.StringVar(&spec.Cron, "cron", "", "fire on this `schedule`, in --zone or UTC")
	f.Var(&timeFlag{&spec.Start, parseFirstTime, ""}, "start", "omit the cron's fires before this `time`")
	f.Var(&timeFlag{&spec.End, parseEndTime, ""}, "end", "omit the cron's fires after this `time`; a date includes its whole day")
	f.StringVar(&payload, "payload", "", "`JSON` for the handler, or - to read it from standard input; stored unencrypted in etcd")
	f.BoolVar(&mustBeNew, "create", false, "exit 6 if the id is in use, and change nothing")
	cmd.MarkFlagsOneRequired("at", "in", "cron")
	cmd.MarkFlagsMutuallyExclusive("at", "in", "cron")
	cmd.MarkFlagsMutuallyExclusive("at", "in", "start")
	cmd.MarkFlagsMutuallyExclusive("at", "in", "end")
	return cmd
}

func (a *app) newTimerImportCommand() *cobra.Command {
	cmd := a.newQueueCommand("import QUEUE", "Set many timers from standard input, one JSON object on each line", func(ctx context.Context, client *admin.Client, queue admin.Job, _ []string) error {
		input, err := readStandardInput(ctx, maxImportBytes)
		if err != nil {
			return err
		}
		timers, lineNumbers, err := parseTimerLines(input)
		if err != nil {
			return err
		}
		store, err := newTimerStore(client, queue)
		if err != nil {
			return err
		}
		err = store.SetBatch(ctx, timers)
		if invalid, ok := errors.AsType[*timerstore.BatchError](err); ok {
			return newExitError(exitUsage, "line %d: %w\nNo timer was set.", lineNumbers[invalid.Index], invalid.Err)
		} else if err != nil {
			a.out.printDiagnostic("Some of the timers may have been set.")
			return err
		}
		a.warnIfQueueIsStopped(queue)
		return a.out.printValue(map[string]int{"count": len(timers)}, func() { a.out.printResult("%s: set %s.", queue.Name, formatCount(len(timers), "timer")) })
	})
	cmd.Example = `  echo '{"id": "order-42", "at": "2027-03-31T14:30:00Z", "payload": {"number": 42}}' | shardjob timer import orders`
	return cmd
}

func parseTimerLines(input []byte) (timers []timerstore.Timer, lineNumbers []int, err error) {
	lineNumber := 0
	for line := range bytes.Lines(input) {
		if lineNumber++; len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		var spec admin.TimerSpec
		if err := json.Unmarshal(line, &spec, json.RejectUnknownMembers(true)); err != nil {
			return nil, nil, newExitError(exitUsage, "line %d: %w\nEach line is an object with id, either at (RFC 3339) or cron, and optionally zone, start, end and payload. No timer was set.", lineNumber, err)
		}
		timers, lineNumbers = append(timers, timerstore.Timer(spec)), append(lineNumbers, lineNumber)
	}
	return timers, lineNumbers, nil
}

// readStandardInput returns all of standard input. It refuses an empty one, which is usually a failed producer in a
// pipeline, and one of over maxBytes.
func readStandardInput(ctx context.Context, maxBytes int) ([]byte, error) {
	var input []byte
	result := make(chan error, 1)
	go func() { // a read of standard input cannot be cancelled
		var err error
		input, err = io.ReadAll(io.LimitReader(transform.NewReader(os.Stdin, unicode.BOMOverride(transform.Nop)), int64(maxBytes)+1))
		result <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err := <-result:
		switch {
		case err != nil:
			return nil, err
		case len(input) > maxBytes:
			return nil, newExitError(exitUsage, "standard input exceeds the limit of %s", humanize.IBytes(uint64(maxBytes)))
		case len(bytes.TrimSpace(input)) == 0:
			return nil, newExitError(exitUsage, "standard input is empty, and must contain JSON")
		}
		return input, nil
	}
}
