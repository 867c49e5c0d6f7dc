// Package httptask makes an HTTP request as a job's handler.
//
// The request carries the run's facts in Shardjob-* headers and its id in Idempotency-Key. A status of 400 or more
// fails the attempt, and the response's Retry-After sets the retry delay.
package httptask

import (
	"errors"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
)

// Config is a request. Set either URL or SecretURL. [shardjob.Job.Timeout] limits its duration.
type Config struct {
	// URL is the address to call. Use SecretURL instead if the address contains a credential.
	URL       string      `yaml:"url,omitempty"`
	SecretURL task.Secret `yaml:"secret_url,omitempty"`
	// Method is the HTTP method. Empty: POST if there is a body, else GET.
	Method string `yaml:"method,omitempty"`
	// Headers are sent as they are, and SecretHeaders with the value of each secret.
	Headers       map[string]string      `yaml:"headers,omitempty"`
	SecretHeaders map[string]task.Secret `yaml:"secret_headers,omitempty"`

	// Body is sent as it is, by default as application/json if it is JSON and else as text/plain.
	Body string `yaml:"body,omitempty"`
	// ParameterAsBody sends the run's parameter as the body, and not in a header.
	ParameterAsBody bool `yaml:"parameter_as_body,omitempty"`
	// BodyFrom names a fact to send as the body, and not in a header, such as "task"; see [task.Facts].
	BodyFrom string `yaml:"body_from,omitempty"`

	// Bearer is a token for the Authorization header. Username and Password are for basic auth.
	Bearer   task.Secret `yaml:"bearer,omitempty"`
	Username string      `yaml:"username,omitempty"`
	Password task.Secret `yaml:"password,omitempty"`
	// CAFile holds the certificates to trust, as PEM. Empty: the system's.
	CAFile string `yaml:"ca_file,omitempty" is:"path"`

	// Output makes a successful response's body the run's output, which etcd stores unencrypted. Otherwise the body
	// is only logged.
	Output bool `yaml:"output,omitempty"`
}

// Validate returns all errors, each as a [task.FieldError].
func (c Config) Validate() error {
	var m task.Mistakes
	switch address, err := parseURL(c.URL); {
	case !c.SecretURL.IsZero() && c.URL != "":
		m.Addf("secret_url", "set url or secret_url, not both")
	case !c.SecretURL.IsZero():
		m.Add("secret_url", c.SecretURL.Validate())
	case err != nil:
		m.Add("url", err)
	case address.User != nil:
		m.Addf("url", "the URL contains a credential; use username and password, or secret_url")
	}
	if c.Method != "" && !httpguts.ValidHeaderFieldName(c.Method) {
		m.Addf("method", "%q is not an HTTP method", c.Method)
	}
	c.checkHeaders(&m)
	if c.Body != "" && c.ParameterAsBody {
		m.Addf("parameter_as_body", "set body or parameter_as_body, not both")
	}
	switch {
	case c.BodyFrom != "" && (c.Body != "" || c.ParameterAsBody):
		m.Addf("body_from", "set only one of body, parameter_as_body and body_from")
	case c.BodyFrom == "parameter":
		m.Addf("body_from", "to send the parameter, set parameter_as_body")
	}
	if !c.Bearer.IsZero() {
		m.Add("bearer", c.Bearer.Validate())
	}
	switch {
	case c.Username != "" && !c.Bearer.IsZero():
		m.Addf("username", "set bearer or username, not both")
	case c.Username != "":
		m.Add("password", c.Password.Validate())
	case !c.Password.IsZero():
		m.Addf("username", "a password needs a username")
	}
	return m.Err()
}

func (c Config) checkHeaders(m *task.Mistakes) {
	for _, name := range slices.Sorted(maps.Keys(c.Headers)) {
		if !httpguts.ValidHeaderFieldName(name) {
			m.Addf("headers."+name, "%q is not a valid header name", name)
		} else if !httpguts.ValidHeaderFieldValue(strings.TrimSpace(c.Headers[name])) {
			m.Addf("headers."+name, "the header %s contains a line break or a control character", name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.SecretHeaders)) {
		if !httpguts.ValidHeaderFieldName(name) {
			m.Addf("secret_headers."+name, "%q is not a valid header name", name)
		}
		m.Add("secret_headers."+name, c.SecretHeaders[name].Validate())
	}
}

// parseURL never quotes the address, which may be a secret.
func parseURL(text string) (*url.URL, error) {
	address, err := url.Parse(strings.TrimSpace(text))
	if err != nil || address.Host == "" || address.Scheme != "http" && address.Scheme != "https" {
		return nil, errors.New("the URL must be valid, have a host, and start with http:// or https://")
	}
	if _, err := strconv.ParseUint(address.Port(), 10, 16); err != nil && address.Port() != "" {
		return nil, errors.New("the URL's port is above 65535")
	}
	return address, nil
}

// ValidateJob implements [task.JobValidator].
func (Config) ValidateJob(job shardjob.Job) error {
	var m task.Mistakes
	if job.Continuous {
		m.Addf("continuous", "it cannot be combined with an http task: each completed request would count as a failure; to poll, use fixed_delay")
	}
	return m.Err()
}

// ListFacts implements [task.FactUser].
func (c Config) ListFacts() []string { return strings.Fields(c.BodyFrom) }

// ParameterTransport returns how the request carries a run's parameters; see [task.Attach].
func (c Config) ParameterTransport() task.Transport {
	if c.ParameterAsBody {
		return task.TransportBody
	}
	return task.TransportHeader
}

// Handler returns the handler. Its error contains the status, and none of the body.
func (c Config) Handler() shardjob.Handler {
	task.Protect(append(slices.Collect(maps.Values(c.SecretHeaders)), c.SecretURL, c.Bearer, c.Password)...)
	return task.Checked(c, c.run)
}
