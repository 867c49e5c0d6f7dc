package httptask

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/pressure"
	"github.com/shardjob/shardjob/internal/retryafter"
	"github.com/shardjob/shardjob/internal/tlsconfig"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/task"
)

const (
	maxRedirects  = 10
	maxRetryAfter = 24 * time.Hour
)

func (c Config) run(ctx context.Context, s *shardjob.Shard) error {
	defer pressure.Reserve(pressure.ConnectionCost)()
	redactor := task.NewRedactor()
	return redactor.Error(c.sendRequest(ctx, s, redactor))
}

func (c Config) sendRequest(ctx context.Context, s *shardjob.Shard, redactor *task.Redactor) error {
	request, err := c.buildRequest(ctx, s, redactor)
	if err != nil {
		return err
	}
	tlsConfig, err := tlsconfig.Load(c.CAFile)
	if err != nil {
		return err
	}
	// net/http sends a request with an Idempotency-Key again if a reused connection breaks, which
	// would be an attempt that the job's policy never allowed.
	transport := &http.Transport{
		Proxy: http.ProxyFromEnvironment, TLSClientConfig: tlsConfig, TLSHandshakeTimeout: 30 * time.Second,
		ForceAttemptHTTP2: true, DisableKeepAlives: true,
	}
	defer transport.CloseIdleConnections()
	response, err := (&http.Client{Transport: transport, CheckRedirect: checkRedirect}).Do(request)
	if err == nil {
		defer response.Body.Close()
		err = c.handleResponse(ctx, s, response, redactor)
	} else if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err // without the path and the query, which may contain secrets
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", request.Method, request.URL.Host, err)
	}
	return nil
}

func (c Config) buildRequest(ctx context.Context, s *shardjob.Shard, redactor *task.Redactor) (*http.Request, error) {
	address, err := c.resolveURL(redactor)
	if err != nil {
		return nil, err
	}
	body, method, facts := c.Body, http.MethodGet, task.Facts(ctx, s)
	if c.ParameterAsBody {
		body = s.Parameter
		delete(facts, "parameter")
	}
	if c.BodyFrom != "" {
		var exists bool
		if body, exists = facts[c.BodyFrom]; !exists {
			return nil, shardjob.NoRetry(fmt.Errorf("body_from: this run has no fact %q", c.BodyFrom))
		}
		delete(facts, c.BodyFrom)
	}
	if c.ParameterAsBody || c.BodyFrom != "" || body != "" {
		method = http.MethodPost
	}
	request, err := http.NewRequestWithContext(ctx, cmp.Or(strings.ToUpper(c.Method), method), address.String(), strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	header := request.Header
	header.Set("User-Agent", "shardjob")
	header.Set("Idempotency-Key", task.RunID(ctx, s))
	if parent, state := s.TraceContext(); parent != "" {
		if header.Set("Traceparent", parent); state != "" {
			header.Set("Tracestate", state)
		}
	}
	if json.Valid([]byte(body)) {
		header.Set("Content-Type", "application/json")
	} else if body != "" {
		header.Set("Content-Type", "text/plain; charset=utf-8")
	}
	for name, value := range facts {
		if err := jobconfig.CheckHeaderValue(name, value); err != nil {
			return nil, shardjob.NoRetry(err)
		}
		if !isSentUnescaped(name, value) {
			value = url.PathEscape(value)
		}
		if value != "" {
			header.Set("Shardjob-"+strings.ReplaceAll(name, "_", "-"), value)
		}
	}
	for name, value := range c.Headers {
		header.Set(name, strings.TrimSpace(value))
	}
	request.Host = cmp.Or(header.Get("Host"), request.Host)
	return request, c.authorize(request, redactor)
}

// isSentUnescaped reports whether a fact is a zone or a date that percent-decoding leaves unchanged. Receivers expect
// the '/' and ' ' in those.
func isSentUnescaped(name, value string) bool {
	needsEscape := func(c rune) bool { return c < ' ' || c > '~' || c == '%' }
	return (name == "time_zone" || strings.HasPrefix(name, task.DatePrefix)) && !strings.ContainsFunc(value, needsEscape) && value == strings.TrimSpace(value)
}

func (c Config) resolveURL(redactor *task.Redactor) (*url.URL, error) {
	if c.SecretURL.IsZero() {
		return parseURL(c.URL)
	}
	text, err := redactor.Read(c.SecretURL)
	if err != nil {
		return nil, err
	}
	address, err := parseURL(text)
	if err == nil && address.RequestURI() != "/" {
		redactor.Add(address.RequestURI()) // error pages quote it
	}
	return address, err
}

func (c Config) authorize(request *http.Request, redactor *task.Redactor) error {
	var errs []error
	read := func(secret task.Secret) string {
		value, err := redactor.Read(secret)
		errs = append(errs, err)
		return value
	}
	for name, secret := range c.SecretHeaders {
		request.Header.Set(name, read(secret))
	}
	if !c.Bearer.IsZero() {
		request.Header.Set("Authorization", "Bearer "+read(c.Bearer))
	}
	if c.Username != "" {
		password := read(c.Password)
		request.SetBasicAuth(c.Username, password)
		redactor.Add(c.Username + ":" + password)
	}
	return errors.Join(errs...)
}

// checkRedirect rejects a redirect that would send credentials to another server, or that would turn a POST into a
// GET whose success would hide the lost body.
func checkRedirect(next *http.Request, via []*http.Request) error {
	last := via[len(via)-1]
	from, to, status := last.URL, next.URL, next.Response.StatusCode
	sameSchemeAndPort := to.Scheme == from.Scheme && getPort(to) == getPort(from)
	upgrade := to.Scheme == "https" && getPort(to) == defaultPorts["https"]
	switch {
	case !strings.EqualFold(to.Hostname(), from.Hostname()) || !sameSchemeAndPort && !upgrade:
		return fmt.Errorf("status %d redirects to another server, %s://%s; use that address", status, to.Scheme, to.Host)
	case next.Method != last.Method && status != http.StatusSeeOther:
		return fmt.Errorf("status %d would turn the %s into a GET; use the final address", status, last.Method)
	case len(via) > maxRedirects:
		return fmt.Errorf("more than %d redirects", maxRedirects)
	}
	return nil
}

var defaultPorts = map[string]string{"http": "80", "https": "443"}

func getPort(address *url.URL) string { return cmp.Or(address.Port(), defaultPorts[address.Scheme]) }

// handleResponse logs response's body, and returns the attempt's result.
func (c Config) handleResponse(ctx context.Context, s *shardjob.Shard, response *http.Response, redactor *task.Redactor) error {
	log := redactor.Writer(runlog.Output(ctx, s))
	defer log.Close()
	var bodyPrefix bytes.Buffer
	_, err := io.Copy(io.MultiWriter(log, &bodyPrefix), io.LimitReader(response.Body, record.MaxOutput+1))
	if err == nil {
		_, err = io.Copy(log, response.Body)
	}
	switch status := response.StatusCode; {
	case status >= http.StatusBadRequest:
		failure := errors.New(strings.TrimSpace(fmt.Sprintf("status %d %s", status, http.StatusText(status))))
		if delay, set := retryafter.Parse(response.Header, maxRetryAfter); set {
			return shardjob.RetryAfter(failure, delay)
		}
		return failure
	case status >= http.StatusMultipleChoices && status != http.StatusNotModified:
		return fmt.Errorf("status %d cannot be followed; a redirect needs a Location header and status 301, 302, 303, 307 or 308", status)
	case err != nil:
		return fmt.Errorf("the response body ended prematurely after status %d: %w", status, err)
	case !c.Output:
		return nil
	case bodyPrefix.Len() > record.MaxOutput:
		return shardjob.NoRetry(fmt.Errorf("the request succeeded, but its response body exceeds the output limit of %d bytes", record.MaxOutput))
	case redactor.Contains(bodyPrefix.Bytes()):
		return shardjob.NoRetry(errors.New("the request succeeded, but its response body contains a secret and cannot be the output"))
	}
	return s.SetOutput(bodyPrefix.Bytes())
}
