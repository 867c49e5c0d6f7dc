package shardjob_test

import (
	"context"
	"fmt"
	"maps"
	"math"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

type refund struct {
	Order string `json:"order"`
	Cents int64  `json:"cents"`
}

func ExampleNewTypedHandler() {
	handler := shardjob.NewTypedHandler(func(_ context.Context, _ *shardjob.Shard, r refund) (string, error) {
		return fmt.Sprintf("refunded %d cents of %s", r.Cents, r.Order), nil
	})
	s := &shardjob.Shard{Parameter: `{"order": "A-7", "cents": 1250}`}
	fmt.Println(handler(context.Background(), s), string(s.Output()))
	// Output: <nil> "refunded 1250 cents of A-7"
}

func TestTypedParametersAndOutputsReachTheOtherSide(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		c.StartInstance("a", shardjob.Job{Name: "refunds", Shards: 2, Handler: shardjob.NewTypedHandler(
			func(_ context.Context, s *shardjob.Shard, r refund) (refund, error) {
				return refund{Order: r.Order, Cents: r.Cents - int64(s.Item)}, nil
			})})
		request := c.Must(c.Admin.TriggerWith(c.Ctx, "refunds", refund{"A-7", math.MaxInt64}, admin.TriggerOptions{}))
		outcome := c.WaitForOutcome(request)
		expected := map[int]refund{0: {"A-7", math.MaxInt64}, 1: {"A-7", math.MaxInt64 - 1}}
		if outputs := c.Must(outcome.DecodeOutputs[refund]()); !maps.Equal(outputs, expected) {
			t.Errorf("the outputs are %v, expected %v", outputs, expected)
		}
		if _, err := outcome.DecodeOutputs[struct{ Cents string }](); !strings.Contains(fmt.Sprint(err), "cents") {
			t.Errorf("decoding into another type gives the error %v", err)
		}
		if _, err := c.Admin.TriggerWith(c.Ctx, "refunds", refund{Order: "\xff"}, admin.TriggerOptions{}); err == nil {
			t.Error("a parameter that JSON would change was accepted")
		}
		if _, err := c.Admin.TriggerWith(c.Ctx, "refunds", refund{}, admin.TriggerOptions{Parameter: "{}"}); err == nil {
			t.Error("two parameters were accepted")
		}
	})
}

func TestAnUndecodableParameterFailsWithoutARetry(t *testing.T) {
	runWithModeCluster(t, func(t *testing.T, c modeCluster) {
		c.StartInstance("a", shardjob.Job{Name: "refunds", Retry: shardjob.Retry{Max: 3}, Handler: shardjob.NewTypedHandler(
			func(context.Context, *shardjob.Shard, refund) (struct{}, error) {
				t.Error("the handler was called")
				return struct{}{}, nil
			})})
		messages := map[string]string{`{"cents": "12"}`: "cents", `{"cent": 12}`: `"cent"`, `{"cents": 1, "cents": 2}`: `"cents"`, `{} {}`: "not JSON", "A-7": "not JSON"}
		for parameter, expected := range messages {
			outcome := c.RequireOutcome(c.SendTrigger("refunds", admin.TriggerOptions{Parameter: parameter}), admin.Failed)
			if _, err := outcome.DecodeOutputs[struct{}](); !strings.Contains(outcome.Message, expected) || err == nil {
				t.Errorf("%s: the message is %q and the error %v, expected %s in the message and an error", parameter, outcome.Message, err, expected)
			}
		}
		if count := len(c.Attempts()); count != len(messages) {
			t.Errorf("%d triggers made %d attempts", len(messages), count)
		}
	})
}

func TestATypedHandlerStoresOnlyAnEncodableOutput(t *testing.T) {
	t.Parallel()
	s := &shardjob.Shard{}
	noOutput := shardjob.NewTypedHandler(func(context.Context, *shardjob.Shard, *refund) (struct{}, error) { return struct{}{}, nil })
	if err := noOutput(t.Context(), s); err != nil || s.Output() != nil {
		t.Errorf("an empty parameter gives the error %v and the output %q", err, s.Output())
	}
	notANumber := shardjob.NewTypedHandler(func(context.Context, *shardjob.Shard, int) (float64, error) { return math.NaN(), nil })
	if err := notANumber(t.Context(), s); !strings.Contains(fmt.Sprint(err), "output was not stored") {
		t.Errorf("NaN gives the error %v", err)
	}
}

func TestATypedHandlerRefusesAnArrayOfAnotherLength(t *testing.T) {
	t.Parallel()
	handler := shardjob.NewTypedHandler(func(context.Context, *shardjob.Shard, [2]int) (struct{}, error) { return struct{}{}, nil })
	for parameter, isValid := range map[string]bool{"[1]": false, "[1, 2]": true, "[1, 2, 3]": false} {
		if err := handler(t.Context(), &shardjob.Shard{Parameter: parameter}); (err == nil) != isValid {
			t.Errorf("the parameter %s gives the error %v", parameter, err)
		}
	}
}
