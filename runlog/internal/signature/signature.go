// Package signature authenticates a client with the log token, without sending the token. A log's address comes from
// etcd, so a client cannot trust it: a signature is valid only for that address, for one path and query, and for
// MaxClockSkew.
package signature

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"
)

const (
	// Scheme precedes a signature in the Authorization header.
	Scheme = "Shardjob"
	// MaxClockSkew is the maximum difference between a signature's timestamp and the server's clock.
	MaxClockSkew = 5 * time.Minute
)

// Sign returns the signature of a request, whose path is relative to address.
func Sign(token, address, path string, query url.Values, at time.Time) string {
	mac := hmac.New(sha256.New, []byte(strings.TrimSpace(token)))
	fmt.Fprintf(mac, "shardjob logs %q %q %q %d", strings.TrimRight(address, "/"), strings.TrimPrefix(path, "/"), query.Encode(), at.Unix())
	return fmt.Sprintf("%d.%x", at.Unix(), mac.Sum(nil))
}

// Verify reports whether given signs request with token, and whether its timestamp is within MaxClockSkew.
func Verify(given, token, address string, request *url.URL, now time.Time) (genuine, fresh bool) {
	text, _, _ := strings.Cut(given, ".")
	seconds, _ := strconv.ParseInt(text, 10, 64) // a signature without a timestamp never matches
	at := time.Unix(seconds, 0)
	return hmac.Equal([]byte(given), []byte(Sign(token, address, request.Path, request.Query(), at))), now.Sub(at).Abs() <= MaxClockSkew
}
