// Package record defines the values that Shardjob stores in etcd, and their limits.
package record

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"unicode/utf8"
)

// Version is the format that this release reads and writes.
const Version = 1

// Limits on what users can store. docs/limits.md lists them.
const (
	MaxName           = 200       // bytes in the name of a namespace, job, instance or request
	MaxShards         = 100_000   // items in a job
	MaxSpec           = 512 << 10 // bytes of a job's settings as JSON
	MaxParameter      = 256 << 10 // bytes in a parameter
	MaxCheckpoint     = 64 << 10  // bytes in a checkpoint
	MaxOutput         = 32 << 10  // bytes in one run's output
	MaxOutputs        = 256 << 10 // bytes in the outputs of all items of a request
	MaxMessage        = 2 << 10   // bytes of error text; longer text is truncated
	MaxRequests       = 1000      // open requests of a job
	MaxParallel       = 64        // fires of one item that a request may run concurrently
	MaxOperatorValue  = 64 << 10  // bytes in an operator key
	MaxMisfireBacklog = 1_000_000 // missed fires that an item runs late
)

// Format is embedded in every record. Its zero value encodes as the current version. Code that builds
// the next value of a stored record must copy the stored Format, which holds the unknown members.
type Format struct {
	V       currentVersion `json:"v"`
	Unknown UnknownMembers `json:",embed"`
}

// UnknownMembers holds the members of a JSON object that a newer release wrote, so that Encode writes
// them back. It is nil if there are none. As a pointer it keeps its struct small and comparable.
type UnknownMembers = *jsontext.Value

type currentVersion struct{}

func (currentVersion) MarshalJSON() ([]byte, error) { return []byte{'0' + Version}, nil }

func (*currentVersion) UnmarshalJSON([]byte) error { return nil }

func (Format) stored() {}

// Record is any type that is stored under a key of its own.
type Record interface{ stored() }

// Encode returns a record as JSON without HTML escaping, so that it is readable in etcdctl.
func Encode[R Record](r *R) string { return string(new(Encoder).encode(r)) }

// Encoder encodes records into a reused buffer. Its zero value is ready for use, and it must not be copied after
// first use.
type Encoder struct {
	text bytes.Buffer
	json *json.Encoder
}

// Encode returns a record as the function Encode does. The result is valid until the next call.
func (e *Encoder) Encode(r Record) []byte { return e.encode(r) }

func (e *Encoder) encode(r any) []byte {
	if e.json == nil {
		e.json = json.NewEncoder(&e.text)
		e.json.SetEscapeHTML(false)
	}
	e.text.Reset()
	if err := e.json.Encode(r); err != nil {
		panic(fmt.Sprintf("record: %T does not encode: %v", r, err)) // records hold only plain data
	}
	return e.text.Bytes()[:e.text.Len()-1] // without the trailing newline
}

// Decode decodes a record, and rejects one of another format version.
func Decode[R Record](data []byte) (*R, error) {
	if !hasCurrentPrefix(data) {
		var head struct {
			V int `json:"v"`
		}
		if err := json.Unmarshal(data, &head); err != nil {
			return nil, fmt.Errorf("not a Shardjob record: %w", err)
		}
		if head.V != Version {
			return nil, fmt.Errorf("format version is %d, and this release reads %d", head.V, Version)
		}
	}
	r := new(R)
	if err := json.Unmarshal(data, r); err != nil {
		return nil, fmt.Errorf("damaged record: %w", err)
	}
	if page, is := any(r).(*Page); is {
		page.expandBuffered()
		page.expandMoved()
	}
	return r, nil
}

// hasCurrentPrefix lets Decode skip the version check's parse for the output of Encode.
func hasCurrentPrefix(data []byte) bool {
	const prefix = `{"v":` + string(rune('0'+Version)) + `,`
	return len(data) >= len(prefix) && string(data[:len(prefix)]) == prefix
}

// CheckName returns an error if name is invalid for a namespace, job, instance or request.
func CheckName(name string) error {
	if name == "" {
		return fmt.Errorf("is empty")
	}
	if len(name) > MaxName {
		return fmt.Errorf("has %d bytes, and the limit is %d", len(name), MaxName)
	}
	for _, c := range name {
		if !IsNameRune(c) {
			return fmt.Errorf("contains %q; use only A-Z, a-z, 0-9, '.', '_' and '-'", c)
		}
	}
	return nil
}

// IsNameRune reports whether names may contain c.
func IsNameRune(c rune) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || c == '.' || c == '_' || c == '-'
}

// TruncateText shortens text to about limit bytes and appends a marker. It escapes each byte of invalid UTF-8 as
// \xNN, which Encode would otherwise replace with U+FFFD.
func TruncateText(text string, limit int) string {
	if text = escapeInvalidUTF8(text); len(text) <= limit {
		return text
	}
	end := limit
	for end > 0 && !utf8.RuneStart(text[end]) {
		end--
	}
	return fmt.Sprintf("%s… [%d bytes cut]", text[:end], len(text)-end)
}

func escapeInvalidUTF8(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	var escaped strings.Builder
	for len(text) > 0 {
		c, size := utf8.DecodeRuneInString(text)
		if c == utf8.RuneError && size == 1 {
			fmt.Fprintf(&escaped, `\x%02x`, text[0])
		} else {
			escaped.WriteRune(c)
		}
		text = text[size:]
	}
	return escaped.String()
}

// Bytes is a handler's value. It is stored as a string if it is text, and as base64 if it is not, or if it is long and
// that is shorter.
type Bytes []byte

type base64Form struct {
	Base64 []byte `json:"base64"`
}

// MarshalJSON implements json.Marshaler.
func (b Bytes) MarshalJSON() ([]byte, error) {
	// JSON escapes each of these as six bytes, which would exceed the size limits.
	escaped := func(c rune) bool { return c < ' ' && c != '\n' && c != '\t' || c == '<' || c == '>' || c == '&' }
	if text := string(b); utf8.ValidString(text) && !strings.ContainsFunc(text, escaped) {
		// Escaped quotes can double the size, and the outputs that share a write must fit in one etcd request.
		if quoted, err := json.Marshal(text); len(quoted) <= max(MaxOutput, base64.StdEncoding.EncodedLen(len(b))) {
			return quoted, err
		}
	}
	return json.Marshal(base64Form{b})
}

// UnmarshalJSON implements json.Unmarshaler.
func (b *Bytes) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		var text string
		err := json.Unmarshal(data, &text)
		*b = Bytes(text)
		return err
	}
	var form base64Form
	err := json.Unmarshal(data, &form)
	*b = form.Base64
	return err
}
