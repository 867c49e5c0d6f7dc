package webhook

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
)

const token = "t0ps3cret"

var failure = alert.Alert{
	ID: "id", Kind: alert.Failure, Namespace: "billing", Job: "invoices", State: admin.Failed, Count: 1,
	FireTime: time.Date(2027, 1, 2, 3, 0, 0, 0, time.UTC), Tally: map[admin.State]int64{admin.Failed: 1, admin.Succeeded: 3},
	Message: `item 2: "对账" <!channel> <@all> *a&b*`,
}

// postAlerts sends alerts to a local server, and returns the request, its body and Send's error.
func postAlerts(t *testing.T, config Config, respond http.HandlerFunc, alerts ...alert.Alert) (*http.Request, string, error) {
	t.Helper()
	var request *http.Request
	var body []byte
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request = r
		body, _ = io.ReadAll(r.Body)
		respond(w, r)
	}))
	config.URL = server.URL + "/hook/" + token + "?access_token=" + token + "\n"
	receiver, err := New(config)
	if err != nil {
		t.Fatal(err)
	}
	err = receiver.Send(t.Context(), alerts)
	server.Close() // it waits for the handler
	return request, string(body), err
}

func respondWith(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
}

var respondOK = respondWith(`{"errcode":0,"errmsg":"ok"}`)

func canonicalizeJSON(t *testing.T, text string) string {
	t.Helper()
	var value any
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return string(encodeJSON(value))
}

func TestEachFormatMatchesItsSchemaAndEscapesMarkup(t *testing.T) {
	t.Parallel()
	const head = `[shardjob] billing/invoices failed\nFire: 2027-01-02 03:00:00 UTC\nItems: 1 failed, 3 succeeded\nitem 2: \"对账\" `
	for format, want := range map[Format]string{
		JSON: `{"alerts":[` + string(encodeJSON(failure)) + `]}`,
		Slack: `{"text":"billing/invoices failed","mrkdwn":false,"blocks":[{"type":"section","text":{"type":"plain_text","emoji":false,` +
			`"text":"` + head + `&lt;!channel&gt; &lt;@all&gt; *a&amp;b*"}}]}`,
		DingTalk: `{"msgtype":"text","text":{"content":"` + head + `<!channel> <@all> *a&b*"}}`,
		WeCom:    `{"msgtype":"text","text":{"content":"` + head + `＜!channel> ＜＠all> *a&b*"}}`,
	} {
		r, body, err := postAlerts(t, Config{Format: format, Headers: map[string]string{"authorization": "Bearer x\n"}}, respondOK, failure)
		if err != nil || canonicalizeJSON(t, body) != canonicalizeJSON(t, want) {
			t.Errorf("%s: got %s and %v, want %s", format, body, err, want)
		}
		if r.Method != http.MethodPost || r.Header.Get("Content-Type") != "application/json; charset=utf-8" ||
			r.Header.Get("Authorization") != "Bearer x" || r.URL.RawQuery != "access_token="+token {
			t.Errorf("%s: the request is %+v", format, r)
		}
	}
}

// The expected values are from Python's hmac module.
func TestSignatures(t *testing.T) {
	t.Parallel()
	now, header := time.UnixMilli(1798858800123), http.Header{}
	address := url.URL{RawQuery: "access_token=x"}
	(&Receiver{format: DingTalk, secret: "SECabc"}).sign(&address, header, nil, now)
	if want := "access_token=x&sign=SKhPgfi4KjJF%2BNFMSZ3niYw6AX%2BbeKwGYGlgWu0XtzE%3D&timestamp=1798858800123"; address.RawQuery != want {
		t.Errorf("the query is %s, want %s", address.RawQuery, want)
	}
	(&Receiver{format: JSON, secret: "SECabc"}).sign(&address, header, []byte(`{"alerts":[]}`), now)
	if header.Get("Shardjob-Timestamp") != "1798858800" || header.Get("Shardjob-Signature") != "sha256=88fc1c2569858307e42099ade55bbaddaded5e8ee4946924c68ae632b0410c9f" {
		t.Errorf("the header is %v", header)
	}

	r, _, err := postAlerts(t, Config{Format: "DingTalk", Secret: "SECabc"}, respondOK, failure)
	timestamp, _ := strconv.ParseInt(r.URL.Query().Get("timestamp"), 10, 64)
	if err != nil || r.URL.Query().Get("sign") == "" || time.Since(time.UnixMilli(timestamp)).Abs() > time.Hour {
		t.Errorf("the request went to %v, with the error %v", r.URL, err)
	}
}

func TestAMessageStaysWithinItsServicesLimit(t *testing.T) {
	t.Parallel()
	long := failure
	long.Message = strings.Repeat("<账", 500)
	for _, n := range []int{1, 5, 30, 200} {
		alerts := make([]alert.Alert, n)
		for i := range alerts {
			alerts[i] = long
		}
		for limit, escape := range map[int]*strings.Replacer{slackBytes: slackEscaper, weComBytes: weComEscaper} {
			text := formatAlerts(alerts, limit, escape)
			shown := strings.Count(text, "billing/invoices failed")
			if len(text) > limit || !utf8.ValidString(text) || shown == 0 || shown < n && !strings.HasSuffix(text, fmt.Sprintf("and %d more", n-shown)) {
				t.Errorf("%d alerts in %d bytes gave %d: %s", n, limit, len(text), text)
			}
		}
	}
}

func TestARefusalIsAnErrorWithoutSecrets(t *testing.T) {
	t.Parallel()
	raw := func(respond string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
				fmt.Fprint(conn, respond)
				conn.Close()
			}
		}
	}
	for want, c := range map[string]struct {
		format  Format
		respond http.HandlerFunc
	}{
		"404 Not Found":       {JSON, func(w http.ResponseWriter, r *http.Request) { http.Error(w, "no "+r.RequestURI, http.StatusNotFound) }},
		"302 Found":           {JSON, func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, r.RequestURI, http.StatusFound) }},
		"token is not valid":  {Slack, raw("HTTP/1.1 403 Forbidden\r\n\r\ninvalid_token")},
		"310000: the robot's": {DingTalk, respondWith(`{"errcode":310000,"errmsg":"sign not match ` + token + `"}`)},
		"93000":               {WeCom, respondWith(`{"errcode":93000,"errmsg":"invalid webhook url"}`)},
		"no errcode":          {WeCom, respondWith(`<html>log in</html>`)},
		"EOF":                 {JSON, raw("")},
		"malformed HTTP":      {JSON, raw("POST /hook/" + token + "\r\n\r\n")},
	} {
		_, _, err := postAlerts(t, Config{Format: c.format}, c.respond, failure)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), token) {
			t.Errorf("got %v, want %q and no secret", err, want)
		}
	}
}

func TestSendEndsWithItsContext(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	release := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { cancel(); <-release }))
	defer server.Close()
	defer close(release)
	receiver, _ := New(Config{URL: server.URL + "/" + token})
	if err := receiver.Send(ctx, []alert.Alert{failure}); err == nil || strings.Contains(err.Error(), token) {
		t.Errorf("got %v", err)
	}
}

func TestNewChecksTheConfigAndShowsNoSecret(t *testing.T) {
	t.Parallel()
	const validURL = "https://hooks.invalid/" + token
	for want, config := range map[string]Config{
		"be absolute":   {URL: "hooks.invalid/" + token},
		"start with":    {URL: validURL + "%zz"},
		"must be":       {URL: validURL, Format: "teams"},
		"no signatures": {URL: validURL, Format: Slack, Secret: token},
		"header's name": {URL: validURL, Headers: map[string]string{"Authorization: " + token: ""}},
		"line break":    {URL: validURL, Headers: map[string]string{"X": token + "\r\nY: 1"}},
	} {
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), token) {
			t.Errorf("got %v, want %q and no secret", err, want)
		}
	}
	for host, format := range hostFormats { // nothing is sent
		if r, err := New(Config{URL: "https://" + host + "/" + token}); err != nil || fmt.Sprint(r) != string(format)+" webhook at "+host {
			t.Errorf("%s gave %v and %v", host, r, err)
		}
	}
}
