package webhook

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Bytes of text in one message, within each service's limit.
const (
	slackBytes    = 3000 // a section has up to 3,000 characters
	dingTalkBytes = 4000
	weComBytes    = 2048
	feishuBytes   = 3000 // a request has up to 20 KB, and JSON writes a byte as up to 6
)

// minLogBytes is the limit of a message below which an alert's log is omitted.
const minLogBytes = 128

// bodyEncoders omits Feishu and Lark, whose body contains its signature.
var bodyEncoders = map[Format]func([]alert.Alert) []byte{
	JSON: func(alerts []alert.Alert) []byte {
		return encodeJSON(struct {
			Alerts []alert.Alert `json:"alerts"`
		}{alerts})
	},
	Slack: encodeSlackBody,
	// A robot's text message has no markup, except that WeCom parses <@user> and links.
	DingTalk: func(alerts []alert.Alert) []byte {
		return encodeRobotBody(formatAlerts(alerts, dingTalkBytes, strings.NewReplacer()))
	},
	WeCom: func(alerts []alert.Alert) []byte {
		return encodeRobotBody(formatAlerts(alerts, weComBytes, weComEscaper))
	},
}

var (
	slackEscaper  = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;")
	weComEscaper  = strings.NewReplacer("<", "＜", "@", "＠") // it has no escapes
	feishuEscaper = strings.NewReplacer("<", "＜")           // it parses <at> tags, and has no escapes
)

func encodeJSON[T any](body T) []byte {
	data, _ := json.Marshal(body) // these types always encode
	return data
}

// encodeSlackBody puts the text in a plain_text block, where no markup applies.
func encodeSlackBody(alerts []alert.Alert) []byte {
	type text struct {
		Type  string `json:"type"`
		Text  string `json:"text"`
		Emoji bool   `json:"emoji"`
	}
	type block struct {
		Type string `json:"type"`
		Text text   `json:"text"`
	}
	return encodeJSON(struct {
		Text   string  `json:"text"` // for notifications
		Mrkdwn bool    `json:"mrkdwn"`
		Blocks []block `json:"blocks"`
	}{
		Text:   slackEscaper.Replace(alert.Subject(alerts)),
		Blocks: []block{{Type: "section", Text: text{Type: "plain_text", Text: formatAlerts(alerts, slackBytes, slackEscaper)}}},
	})
}

func encodeRobotBody(content string) []byte {
	type text struct {
		Content string `json:"content"`
	}
	return encodeJSON(struct {
		Type string `json:"msgtype"`
		Text text   `json:"text"`
	}{"text", text{content}})
}

// encodeFeishuBody returns a text message, which is signed unless secret is empty.
func encodeFeishuBody(alerts []alert.Alert, secret string, now time.Time) []byte {
	var body struct {
		Timestamp string `json:"timestamp,omitzero"`
		Signature []byte `json:"sign,omitzero"`
		Type      string `json:"msg_type"`
		Content   struct {
			Text string `json:"text"`
		} `json:"content"`
	}
	body.Type, body.Content.Text = "text", formatAlerts(alerts, feishuBytes, feishuEscaper)
	if secret != "" { // the timestamp is part of the key, and the signed message is empty
		body.Timestamp = strconv.FormatInt(now.Unix(), 10)
		body.Signature = hmac.New(sha256.New, []byte(body.Timestamp+"\n"+secret)).Sum(nil)
	}
	return encodeJSON(body)
}

// formatAlerts returns alerts as text of at most limit bytes. To fit, it first truncates their messages and logs,
// then keeps only their titles, and finally replaces the last titles with a count.
func formatAlerts(alerts []alert.Alert, limit int, escape *strings.Replacer) string {
	const keyword = "[shardjob] " // a DingTalk robot can be set to require it
	parts := make([]string, len(alerts))
	for messageLimit := record.MaxMessage * 2; messageLimit >= 64; messageLimit /= 2 {
		for i, a := range alerts {
			if a.Message = record.TruncateText(a.Message, messageLimit); a.Log != nil && messageLimit >= minLogBytes {
				a.Log = a.Log.Truncate(messageLimit)
			} else {
				a.Log = nil
			}
			parts[i] = escape.Replace(a.String())
		}
		if text := keyword + strings.Join(parts, "\n\n"); len(text) <= limit {
			return text
		}
	}
	text := keyword
	for i, a := range alerts {
		title, rest := escape.Replace(a.Title())+"\n", fmt.Sprintf("… and %d more", len(alerts)-i)
		if len(text)+len(title)+len(rest) > limit {
			return text + rest
		}
		text += title
	}
	return strings.TrimSuffix(text, "\n")
}
