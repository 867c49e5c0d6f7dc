package item

import (
	"cmp"
	"math"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// ComputeRetryDelay returns the delay after failureCount failed attempts. random, in [0, 1), selects the jitter.
func ComputeRetryDelay(retry record.Retry, failureCount int, random float64) time.Duration {
	first := cmp.Or(retry.Delay.D(), defaultRetryDelay)
	delay := float64(first) * math.Pow(max(retry.Factor, 1), float64(failureCount-1))
	delay = min(delay, float64(cmp.Or(retry.MaxDelay.D(), max(first, defaultMaxDelay))))
	return time.Duration(delay * (1 - retry.Jitter*random))
}
