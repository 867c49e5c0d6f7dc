package shardjob

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"

	"github.com/shardjob/shardjob/internal/model/record"
)

// CountPolicy says what a change of the shard count does with a handler's checkpoints and with its runs
// in progress. Dataflow handlers and shell tasks declare their own.
//
// With none, a change is accepted and the old checkpoints are in [Shard.PreviousCheckpoints]. [Shard.Yield]
// is closed at once only if that repeats no work: no item of the count has succeeded, and either none has a
// checkpoint or the handler calls PreviousCheckpoints. Otherwise the run has 24 hours to finish first.
type CountPolicy string

const (
	// CountRefuse refuses a change while any item has a checkpoint. Runs finish under the old count.
	CountRefuse = CountPolicy(record.CountRefuse)
	// CountStartOver deletes the checkpoints. Runs are asked to yield at once.
	CountStartOver = CountPolicy(record.CountStartOver)
	// CountCarry is for a handler that resumes from [Shard.PreviousCheckpoints]. Runs yield as with no policy. A
	// further change is refused while only some items of the new count have a checkpoint.
	CountCarry = CountPolicy(record.CountCarry)
	// CountMerge is for a handler that resumes from [Shard.CheckpointHistory], so that any run of it can continue on
	// all items of the new count. Each run except a backfill's is asked to yield.
	CountMerge = CountPolicy(record.CountMerge)
)

// WithCountPolicy returns handler with a count policy, which replaces one that it has. An empty policy
// changes nothing.
//
// As a [Job.Handler], the result declares its policy at registration. Inside another function it does so
// with each checkpoint, so a new policy then takes effect with the job's next run.
func WithCountPolicy(policy CountPolicy, handler Handler) Handler {
	if policy == "" || handler == nil {
		return handler
	}
	return (&policyHandler{policy, handler}).handle
}

// CountPolicyOf returns the policy of a handler that [WithCountPolicy] returned, and "" for any other.
func CountPolicyOf(handler Handler) CountPolicy {
	// A function value has no fields. All method values of policyHandler.handle have one code pointer,
	// and that method answers a probe without calling the handler inside it.
	if handler == nil || reflect.ValueOf(handler).Pointer() != reflect.ValueOf(new(policyHandler).handle).Pointer() {
		return ""
	}
	probe := &Shard{isPolicyProbe: true}
	_ = handler(context.Background(), probe) // nil for a probe
	return probe.countPolicy
}

type policyHandler struct {
	policy  CountPolicy
	handler Handler
}

func (h *policyHandler) handle(ctx context.Context, s *Shard) error {
	s.mu.Lock()
	s.countPolicy = cmp.Or(s.countPolicy, h.policy)
	policy, checkpoint := s.countPolicy, s.checkpoint
	s.mu.Unlock()
	switch {
	case s.isPolicyProbe:
		return nil
	case s.attempt == nil:
	case checkpoint != nil && checkpoint.CountPolicy != record.CountPolicy(policy) && s.attempt.Active.Annotations[record.AnnotationCountPolicy] == "":
		updated := *checkpoint
		if err := s.storeCheckpoint(ctx, &updated); err != nil {
			return err
		}
	case checkpoint == nil && policy == CountRefuse && s.LastSuccess.IsZero():
		// An instance of an older release, or one with another policy, can have accepted the change.
		previous, err := s.PreviousCheckpoints(ctx)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(previous, func(data []byte) bool { return data != nil }) {
			return NoRetry(fmt.Errorf("the count changed from %d to %d, and this run would repeat the work before the old checkpoints; %s",
				len(previous), s.Count, record.CountPolicyAdvice))
		}
	}
	return h.handler(ctx, s)
}

func checkCountPolicy(handler Handler) error {
	if policy := CountPolicyOf(handler); !slices.Contains([]CountPolicy{"", CountRefuse, CountStartOver, CountCarry, CountMerge}, policy) {
		return fmt.Errorf("count policy %q is unknown; use %q, %q, %q or %q", policy, CountRefuse, CountStartOver, CountCarry, CountMerge)
	}
	return nil
}

// CheckpointHistory returns the checkpoints of the counts before this one, newest first, each as
// [Shard.PreviousCheckpoints] does. Under [CountMerge] those are the last 16 counts that saved any.
func (s *Shard) CheckpointHistory(ctx context.Context) ([][][]byte, error) {
	if s.attempt == nil {
		return nil, nil
	}
	s.readsPrevious.Store(true)
	var history [][][]byte
	for _, count := range s.attempt.Active.RetainedCounts() {
		checkpoints, err := s.readCheckpoints(ctx, count)
		if err != nil {
			return nil, err
		}
		history = append(history, checkpoints)
	}
	return history, nil
}

// CountPolicy returns the policy of the outermost [WithCountPolicy] around the running handler, or "" if there is none.
func (s *Shard) CountPolicy() CountPolicy {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.countPolicy
}
