// Package retryafter parses HTTP's Retry-After header.
package retryafter

import (
	"net/http"
	"strconv"
	"time"
)

// Parse returns the delay of the Retry-After header, at most limit, and whether the header is valid.
// A date is relative to the response's Date header if there is one, so clock skew has no effect.
func Parse(header http.Header, limit time.Duration) (delay time.Duration, valid bool) {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds >= 0 {
		return time.Duration(min(seconds, limit.Seconds()) * float64(time.Second)), true
	}
	retryTime, err := http.ParseTime(value)
	if err != nil {
		return 0, false
	}
	responseTime, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		responseTime = time.Now()
	}
	return min(max(retryTime.Sub(responseTime), 0), limit), true
}
