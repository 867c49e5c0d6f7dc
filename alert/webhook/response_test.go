package webhook

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/alert"
)

func TestFeishuAndLarkGetASignedTextMessage(t *testing.T) {
	t.Parallel()
	for _, format := range []Format{Feishu, Lark} {
		_, body, err := postAlerts(t, Config{Format: format, Secret: "demo"}, respondWith(`{"StatusCode":0,"code":0,"data":{},"msg":"success"}`), failure)
		if err != nil || !strings.Contains(body, `"msg_type":"text","content":{"text":"[shardjob] billing/invoices failed`) ||
			!strings.Contains(body, `"sign":"`) || strings.Contains(body, `\u003c`) {
			t.Errorf("%s: got %s, %v", format, body, err)
		}
	}
	// The signature is from Python's hmac module.
	const want = `{"timestamp":"100","sign":"jquNHnVOwmDRfw+vqTIrY5dooJAgi5EcRtLsQE4wfXg=",`
	if got := string(encodeFeishuBody(nil, "demo", time.Unix(100, 0))); !strings.HasPrefix(got, want) {
		t.Errorf("got %s, want the prefix %s", got, want)
	}
	escaped := failure
	escaped.Message = strings.Repeat("&", 2800)
	if body := encodeFeishuBody([]alert.Alert{escaped}, "", time.Now()); len(body) > 20_000 || strings.Contains(string(body), `"sign"`) {
		t.Errorf("got %d bytes: %.100s", len(body), body)
	}
}

func TestOnlyARefusalOfTheContentIsErrRejected(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		format       Format
		status       int
		body         string
		wantRejected bool
	}{
		{DingTalk, 200, `{"errcode":430101}`, true},
		{DingTalk, 200, `{"errcode":430104}`, true},
		{DingTalk, 200, `{"errcode":410100}`, false},
		{Feishu, 200, `{"code":19002}`, false},
		{Lark, 200, `{"code":19021}`, false},
		{Lark, 200, `{"code":null}`, false},
		{Slack, 400, "invalid_payload", true},
		{Slack, 410, "channel_is_archived", false},
		{JSON, 413, "", true},
		{JSON, 401, "", false},
		{JSON, 503, "", false},
	} {
		_, _, err := postAlerts(t, Config{Format: c.format}, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(c.status); fmt.Fprint(w, c.body) }, failure)
		if err == nil || errors.Is(err, alert.ErrRejected) != c.wantRejected {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

// No request is sent.
func TestAFormatThatIgnoresTheHostsErrorCodeIsRefused(t *testing.T) {
	t.Parallel()
	for host, hostFormat := range hostFormats {
		for _, format := range []Format{JSON, Slack} {
			_, err := New(Config{URL: "https://" + host + "/" + token, Format: format})
			if expectedValid := hostFormat == Slack; (err == nil) != expectedValid {
				t.Errorf("%s with format %s: got %v, expected valid = %v", host, format, err, expectedValid)
			}
		}
	}
}
