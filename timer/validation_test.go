package timer_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/timerstore"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/timer"
)

func TestDeeplyNestedPayloadIsRefused(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		client := q.Must(timer.NewClient[json.RawMessage](q.Etcd, q.Namespace, queueName))
		for depth, expected := range map[int]error{1000: nil, 1001: timer.ErrInvalid, 10_000: timer.ErrInvalid} {
			payload := json.RawMessage(strings.Repeat("[", depth) + strings.Repeat("]", depth))
			if err := client.Set(q.Ctx, timer.Timer[json.RawMessage]{ID: fmt.Sprint(depth), At: midnight, Payload: payload}); !errors.Is(err, expected) {
				t.Errorf("Set with the depth %d returned %v, expected %v", depth, err, expected)
			}
		}
	})
}

func TestPayloadIsNeverChangedSilently(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		if err := q.client.Set(q.Ctx, testTimer{ID: "binary", At: midnight, Payload: "\xff\xfe"}); !errors.Is(err, timer.ErrInvalid) {
			t.Errorf("Set returned %v and stored %q, expected ErrInvalid", err, q.Must(q.client.Get(q.Ctx, "binary")).Payload)
		}
		q.RequireNoError(q.Must(timer.NewClient[[3]int](q.Etcd, q.Namespace, queueName)).Set(q.Ctx, timer.Timer[[3]int]{ID: "array", At: midnight, Payload: [3]int{1, 2, 3}}))
		if info, err := q.Must(timer.NewClient[[2]int](q.Etcd, q.Namespace, queueName)).Get(q.Ctx, "array"); err == nil {
			t.Errorf("an array of 3 elements was decoded as %v", info.Payload)
		}
	})
}

func TestInvalidPayloadErrorNamesItsCause(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		store := q.Must(timerstore.New(q.Must(registry.New(q.Etcd, q.Namespace, 0)), queueName))
		for payload, expected := range map[string]string{`{"a": 1, "a": 2}`: "duplicate", `{"a": 'b'}`: `"/a"`} {
			err := store.SetBatch(q.Ctx, []timerstore.Timer{{ID: "valid", At: midnight}, {ID: "invalid", At: midnight, Payload: []byte(payload)}})
			batchErr, ok := errors.AsType[*timerstore.BatchError](err)
			if !ok || batchErr.Index != 1 || !errors.Is(err, timer.ErrInvalid) || !strings.Contains(err.Error(), expected) {
				t.Errorf("SetBatch with the payload %s returned %v, expected ErrInvalid at index 1 with %s", payload, err, expected)
			}
		}
	})
}

func TestInvalidIDIsRefusedBeforeItSharesATransaction(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		id := strings.Repeat("x", timer.MaxID+1)
		_, cancelErr := q.client.Cancel(q.Ctx, id)
		_, getErr := q.client.Get(q.Ctx, id)
		for _, err := range []error{cancelErr, getErr, q.client.Pause(q.Ctx, id), q.client.Resume(q.Ctx, id), q.client.Rerun(q.Ctx, id)} {
			requireErrorIs(t, err, timer.ErrInvalid)
		}
	})
}

func TestEmptyPayloadIsTheZeroValue(t *testing.T) {
	runOnFakeClock(t, func(t *testing.T, q *testQueue) {
		store := q.Must(timerstore.New(q.Must(registry.New(q.Etcd, q.Namespace, 0)), queueName))
		q.Must(store.Set(q.Ctx, timerstore.Timer{ID: "empty", At: midnight, Payload: []byte{}}))
		_, err := store.Set(q.Ctx, timerstore.Timer{ID: "blank", At: midnight, Payload: []byte(" ")})
		requireErrorIs(t, err, timer.ErrInvalid)
		if info := q.requireState("empty", timer.Pending); info.Payload != "" {
			t.Errorf("the payload is %q", info.Payload)
		}
	})
}
