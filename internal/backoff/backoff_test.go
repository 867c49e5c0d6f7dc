package backoff

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

var errTemporary, errPermanent = errors.New("temporary"), errors.New("permanent")

func TestRetryEndsOnSuccessOrPermanentError(t *testing.T) {
	for _, test := range []struct{ results, wantReports []error }{
		{[]error{nil}, []error{nil}},
		{[]error{errTemporary, errTemporary, nil}, []error{errTemporary, errTemporary, nil}},
		{[]error{errTemporary, errPermanent}, []error{errTemporary}},
	} {
		synctest.Test(t, func(t *testing.T) {
			var reports []error
			retry := Retry{
				IsPermanent: func(err error) bool { return errors.Is(err, errPermanent) },
				Report:      func(err error) { reports = append(reports, err) },
			}
			callCount := 0
			err := retry.Do(t.Context(), func() error { callCount++; return test.results[callCount-1] })
			if callCount != len(test.results) || !errors.Is(err, test.results[callCount-1]) || !slices.Equal(reports, test.wantReports) {
				t.Errorf("results %v: got %v after %d calls with reports %v, want reports %v", test.results, err, callCount, reports, test.wantReports)
			}
		})
	}
}

func TestRetryOnDoneContextCallsOnceAndReturnsTheCause(t *testing.T) {
	cause := errors.New("stopped")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(cause)
	callCount := 0
	retry := Retry{Report: func(err error) { t.Errorf("got a report of %v after cancellation", err) }}
	if err := retry.Do(ctx, func() error { callCount++; return errTemporary }); !errors.Is(err, cause) || callCount != 1 {
		t.Errorf("got %v after %d calls, want %v after 1", err, callCount, cause)
	}
}

func TestAttemptsDoublesTheDelayUpToASecondUntilReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		wantMaxMillis := []int{0, 20, 40, 80, 160, 320, 640, 1000, 1000, 20}
		index, previous := 0, time.Now()
		for delay := range Attempts(ctx) {
			if got, limit := time.Since(previous), time.Duration(wantMaxMillis[index])*time.Millisecond; got < limit/2 || got > limit {
				t.Errorf("attempt %d: got a delay of %v, want %v to %v", index, got, limit/2, limit)
			}
			previous = time.Now()
			switch index++; index {
			case len(wantMaxMillis) - 1:
				delay.Reset()
			case len(wantMaxMillis):
				cancel()
			}
		}
		if index != len(wantMaxMillis) {
			t.Errorf("got %d attempts, want %d", index, len(wantMaxMillis))
		}
	})
}
