// Package webhook posts alerts over HTTP: as plain JSON, or to Slack, DingTalk, WeCom, Feishu or Lark.
package webhook

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/retryafter"
)

// Format is the request body format that the endpoint expects.
type Format string

// The formats.
const (
	JSON     Format = "json"     // {"alerts": […]}, each an [alert.Alert]
	Slack    Format = "slack"    // an incoming webhook
	DingTalk Format = "dingtalk" // a custom robot
	WeCom    Format = "wecom"    // a group robot
	Feishu   Format = "feishu"   // a custom bot
	Lark     Format = "lark"     // the same protocol as Feishu
)

func (f Format) isFeishu() bool { return f == Feishu || f == Lark }

// Config is one webhook. Only URL is required.
type Config struct {
	// URL is a secret: only its host appears in logs and errors.
	URL string
	// Format is the body format. Empty: derived from the URL's host, or [JSON] for an unknown host.
	Format Format
	// Secret signs each request, except for [Slack] and [WeCom]. Empty: they are not signed.
	Secret string
	// Headers are added to each request. They are secrets too.
	Headers map[string]string
	// Client configures a proxy or a private CA. Nil: [http.DefaultClient]. Redirects are never followed.
	Client *http.Client
}

// Receiver is an [alert.Receiver] that posts one request for each message.
type Receiver struct {
	url    url.URL
	format Format
	secret string
	header http.Header
	client http.Client
}

var hostFormats = map[string]Format{
	"hooks.slack.com": Slack, "oapi.dingtalk.com": DingTalk, "qyapi.weixin.qq.com": WeCom,
	"open.feishu.cn": Feishu, "open.larksuite.com": Lark,
}

// New validates config. It sends no request.
func New(config Config) (*Receiver, error) {
	// A value from a file usually ends in a newline.
	address, err := url.Parse(strings.TrimSpace(config.URL))
	if err != nil || address.Hostname() == "" || address.Scheme != "http" && address.Scheme != "https" {
		return nil, errors.New("webhook: the URL must be absolute, with a host, and start with https:// or http://")
	}
	hostFormat := hostFormats[strings.ToLower(address.Hostname())]
	r := &Receiver{
		url: *address, secret: strings.TrimSpace(config.Secret), client: *cmp.Or(config.Client, http.DefaultClient),
		format: cmp.Or(Format(strings.ToLower(string(config.Format))), hostFormat, JSON),
		header: http.Header{"Content-Type": {"application/json; charset=utf-8"}, "User-Agent": {"shardjob"}},
	}
	// A redirect would turn the POST into a GET, whose success would lose the alert.
	r.client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	switch {
	case bodyEncoders[r.format] == nil && !r.format.isFeishu():
		return nil, fmt.Errorf("webhook: the format is %q, and must be one of %q", record.TruncateText(string(config.Format), 20), []Format{JSON, Slack, DingTalk, WeCom, Feishu, Lark})
	case hostFormat != "" && hostFormat != Slack && (r.format == JSON || r.format == Slack):
		// These hosts refuse the body with status 200, which these formats count as a delivery.
		return nil, fmt.Errorf("webhook: %s refuses the format %s; remove the format, or set it to %s", address.Hostname(), r.format, hostFormat)
	case r.secret != "" && (r.format == Slack || r.format == WeCom):
		return nil, fmt.Errorf("webhook: %s has no signatures; remove the secret", r.format)
	}
	for name, value := range config.Headers {
		if !httpguts.ValidHeaderFieldName(name) {
			return nil, errors.New("webhook: a header's name has an invalid character, such as a space or a colon")
		}
		if value = strings.TrimSpace(value); !httpguts.ValidHeaderFieldValue(value) {
			return nil, fmt.Errorf("webhook: the header %s has a line break or a control character", name)
		}
		r.header.Set(name, value)
	}
	return r, nil
}

// String names the webhook without its secrets.
func (r *Receiver) String() string { return fmt.Sprintf("%s webhook at %s", r.format, r.url.Host) }

// Destination implements [alert.Addressed]. It is a digest, because the URL is a secret.
func (r *Receiver) Destination() string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(r.url.Host+r.url.RequestURI())))
}

// Send implements [alert.Receiver].
func (r *Receiver) Send(ctx context.Context, alerts []alert.Alert) error {
	if err := r.post(ctx, alerts); err != nil {
		return fmt.Errorf("%v: %w", r, err)
	}
	return nil
}

func (r *Receiver) post(ctx context.Context, alerts []alert.Alert) error {
	address, header := r.url, r.header.Clone()
	var body []byte
	if r.format.isFeishu() {
		body = encodeFeishuBody(alerts, r.secret, time.Now())
	} else {
		body = bodyEncoders[r.format](alerts)
		r.sign(&address, header, body, time.Now())
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, address.String(), bytes.NewReader(body))
	if err != nil {
		return errors.New("the URL is not valid")
	}
	request.Header = header
	response, err := r.client.Do(request)
	if err != nil {
		return redactURL(err)
	}
	defer response.Body.Close()
	return r.checkResponse(response)
}

var quotedTextPattern = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

// redactURL removes the URL with which http.Client prefixes err, and any quoted part of a malformed response.
func redactURL(err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		err = wrapper.Err
	}
	if quotedTextPattern.MatchString(err.Error()) {
		return errors.New(quotedTextPattern.ReplaceAllString(err.Error(), "…"))
	}
	return err
}

func (r *Receiver) sign(address *url.URL, header http.Header, body []byte, now time.Time) {
	if r.secret == "" {
		return
	}
	mac := hmac.New(sha256.New, []byte(r.secret))
	if r.format == JSON {
		timestamp := strconv.FormatInt(now.Unix(), 10)
		fmt.Fprintf(mac, "%s.%s", timestamp, body)
		header.Set("Shardjob-Timestamp", timestamp)
		header.Set("Shardjob-Signature", "sha256="+hex.EncodeToString(mac.Sum(nil)))
		return
	}
	timestamp := strconv.FormatInt(now.UnixMilli(), 10)
	fmt.Fprintf(mac, "%s\n%s", timestamp, r.secret)
	query := address.Query()
	query.Set("timestamp", timestamp)
	query.Set("sign", base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	address.RawQuery = query.Encode()
}

var (
	// Errors use only these texts, because the response body may echo a secret.
	slackErrors = map[string]string{
		"invalid_token": ": the webhook's token is not valid", "no_service": ": the webhook was disabled or removed",
		"channel_is_archived": ": the channel is archived", "channel_not_found": ": the channel does not exist",
	}
	robotErrors = map[int]string{
		310000: ": the robot's keyword, signature or address check failed", 93000: ": the webhook's key is not valid",
		410100: ": the rate limit is exceeded", 11232: ": the rate limit is exceeded",
		19021: ": the secret is wrong, or the clock is off by over an hour", 19022: ": the bot does not allow this IP address",
		19024: ": the message lacks the bot's keyword",
	}

	// These reject the content. All other errors concern the service or the config, and are retried.
	contentStatuses    = []int{http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity}
	dingTalkRejections = []int{430101, 430102, 430103, 430104}
)

// checkResponse returns nil if the service has accepted the message.
func (r *Receiver) checkResponse(response *http.Response) error {
	body, err := io.ReadAll(io.LimitReader(response.Body, 16<<10))
	switch status := response.StatusCode; {
	case status/100 != 2:
		err = fmt.Errorf("the response has status %d %s%s", status, http.StatusText(status), slackErrors[string(body)])
		if slices.Contains(contentStatuses, status) {
			return fmt.Errorf("%w: %w", alert.ErrRejected, err)
		}
	case r.format == JSON || r.format == Slack:
		return nil
	case err == nil:
		err = r.checkRobotCode(body)
	}
	if delay, valid := retryafter.Parse(response.Header, time.Hour); valid {
		return alert.RetryAfter(err, delay)
	}
	return err
}

// checkRobotCode reads the result that DingTalk, WeCom, Feishu and Lark send with status 200.
func (r *Receiver) checkRobotCode(body []byte) error {
	field := "errcode"
	if r.format.isFeishu() {
		field = "code"
	}
	var fields map[string]json.RawMessage
	var code *int
	if json.Unmarshal(body, &fields) != nil || json.Unmarshal(fields[field], &code) != nil || code == nil {
		return fmt.Errorf("the response has no %s, so the server is not %s", field, r.format)
	}
	switch {
	case *code == 0:
		return nil
	case r.format == DingTalk && slices.Contains(dingTalkRejections, *code):
		return fmt.Errorf("%w with %s %d", alert.ErrRejected, field, *code)
	}
	return fmt.Errorf("the service refused the message with %s %d%s", field, *code, robotErrors[*code])
}
