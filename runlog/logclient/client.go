// Package logclient reads the logs that an instance serves with
// [github.com/shardjob/shardjob/runlog.Store.Handler].
package logclient

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/shardjob/shardjob/runlog/internal/signature"
)

// Attempt describes one log.
type Attempt struct {
	// ID identifies the log within its run, on its instance.
	ID string `json:"id"`
	// Number is the attempt's number. A recovered or yielded attempt has several logs with one number.
	Number int `json:"attempt"`
	// Started is when the attempt began, by its instance's clock.
	Started time.Time `json:"started"`
	// Size is the log's current size in bytes.
	Size int64 `json:"size"`
	// Running reports whether the log can still grow.
	Running bool `json:"running"`
	// Partial is set for a shared store's copy that was made before the attempt ended, so it may lack the log's end.
	Partial bool `json:"partial,omitzero"`
}

// Source has the logs of some runs. [Client], runlog's Store and logstore's Store implement it.
type Source interface {
	// Attempts lists the logs that the source has of a run, oldest first.
	Attempts(ctx context.Context, runID string) ([]Attempt, error)
	// Open returns the bytes of a log, or [ErrNotFound]. The caller closes the reader.
	Open(ctx context.Context, runID, attemptID string, options Options) (io.ReadCloser, error)
}

// Options selects the part of a log to read. The zero value reads all its current content.
type Options struct {
	// Offset is the first byte. A negative one counts from the end.
	Offset int64
	// Follow keeps reading until the attempt has ended.
	Follow bool
}

var (
	// ErrNotFound means that the log has been removed, or never was on this instance.
	ErrNotFound = errors.New("there is no such log")
	// ErrUnauthorized means that the instance refused the token.
	ErrUnauthorized = errors.New("the log token is missing or wrong")
)

// Client reads one instance's logs.
type Client struct {
	// URL is the instance's LogURL.
	URL string
	// Token is the one that the instance's handler was given. It is never sent.
	Token string
	// Transport makes the requests. Nil: [http.DefaultTransport]. Redirects are never followed.
	Transport http.RoundTripper
}

const (
	responseTimeout = 10 * time.Second
	maxListBytes    = 16 << 20
)

// Attempts lists the logs that the instance has of a run, oldest first. An attempt without output
// has none.
func (c Client) Attempts(ctx context.Context, runID string) ([]Attempt, error) {
	ctx, cancel := context.WithTimeout(ctx, responseTimeout)
	defer cancel()
	body, err := c.get(ctx, "attempts", url.Values{"run": {runID}})
	if err != nil {
		return nil, err
	}
	defer body.Close()
	var attempts []Attempt
	if err := json.NewDecoder(io.LimitReader(body, maxListBytes)).Decode(&attempts); err != nil {
		return nil, fmt.Errorf("logs at %s: the response is not a list of attempts: %w", c.URL, err)
	}
	return attempts, nil
}

// Open returns the bytes of a log as they were written, which need not be text. If the instance disconnects, reading
// fails with an error other than [io.EOF]. The caller closes the reader.
func (c Client) Open(ctx context.Context, runID, attemptID string, options Options) (io.ReadCloser, error) {
	return c.get(ctx, "log", url.Values{
		"run": {runID}, "id": {attemptID},
		"offset": {strconv.FormatInt(options.Offset, 10)}, "follow": {strconv.FormatBool(options.Follow)},
	})
}

func (c Client) get(ctx context.Context, path string, query url.Values) (io.ReadCloser, error) {
	base, err := url.Parse(c.URL)
	if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
		return nil, fmt.Errorf("the log address %q is not an http or https URL", c.URL)
	}
	base.RawQuery = query.Encode()
	ctx, cancel := context.WithCancelCause(ctx)
	// The timeout covers only the response headers, since a followed log may be idle for hours.
	timeoutTimer := time.AfterFunc(responseTimeout, func() { cancel(fmt.Errorf("no response within %v", responseTimeout)) })
	defer timeoutTimer.Stop()
	body, err := c.do(ctx, base.JoinPath(path).String(), signature.Sign(c.Token, c.URL, path, query, time.Now()))
	if err != nil {
		cancel(nil)
		return nil, fmt.Errorf("logs at %s: %w", c.URL, err)
	}
	return &cancelOnClose{body, cancel}, nil
}

func (c Client) do(ctx context.Context, address, signed string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", signature.Scheme+" "+signed)
	response, err := cmp.Or(c.Transport, http.DefaultTransport).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	response.Body.Close()
	switch response.StatusCode {
	case http.StatusUnauthorized:
		return nil, ErrUnauthorized
	case http.StatusPreconditionFailed:
		return nil, fmt.Errorf("its clock and this machine's are more than %v apart", signature.MaxClockSkew)
	case http.StatusNotFound:
		return nil, ErrNotFound
	}
	return nil, fmt.Errorf("the response has status %d %s", response.StatusCode, http.StatusText(response.StatusCode))
}

type cancelOnClose struct {
	io.ReadCloser
	cancel context.CancelCauseFunc
}

func (c *cancelOnClose) Close() error {
	defer c.cancel(nil)
	return c.ReadCloser.Close()
}
