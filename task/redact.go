package task

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/url"
	"os"
	"slices"
	"strings"
)

const (
	mask = "[secret]"
	// minMaskedLineBytes is the shortest line of a secret that is masked alone. A shorter one is likely to be
	// syntax, such as the "}," of a JSON key file.
	minMaskedLineBytes = 8
)

// Redactor masks the secrets of one attempt. Add them all before using it from several goroutines. The zero value
// masks nothing; a task starts from [NewRedactor].
type Redactor struct{ patterns [][]byte }

// NewRedactor returns a Redactor that masks the variables given to [Protect].
func NewRedactor() *Redactor {
	r := &Redactor{}
	for name := range protected.Range {
		r.Add(os.Getenv(name.(string)))
	}
	return r
}

// Read reads a secret and adds it.
func (r *Redactor) Read(secret Secret) (string, error) {
	value, err := secret.Read()
	r.Add(value)
	return value, err
}

// Add masks a value: as it is, line by line, and escaped for a URL, for JSON or as base64.
// If it is a URL with a password, the password is masked alone as well.
func (r *Redactor) Add(value string) {
	if value = strings.TrimSpace(value); value == "" {
		return
	}
	quoted, _ := json.Marshal(value) // a string always encodes
	patterns := []string{
		value, url.QueryEscape(value), url.PathEscape(value), string(quoted[1 : len(quoted)-1]),
		base64.RawStdEncoding.EncodeToString([]byte(value)),
		base64.RawStdEncoding.EncodeToString([]byte(value + "\n")),
	}
	for line := range strings.Lines(value) {
		if line = strings.TrimSpace(line); len(line) >= minMaskedLineBytes {
			patterns = append(patterns, line)
		}
	}
	for _, pattern := range patterns {
		if !slices.ContainsFunc(r.patterns, func(known []byte) bool { return string(known) == pattern }) {
			r.patterns = append(r.patterns, []byte(pattern))
		}
	}
	if address, err := url.Parse(value); err == nil {
		password, _ := address.User.Password()
		r.Add(password)
	}
}

// Contains reports whether data contains a secret.
func (r *Redactor) Contains(data []byte) bool {
	return slices.ContainsFunc(r.patterns, func(pattern []byte) bool { return bytes.Contains(data, pattern) })
}

// String masks the secrets in text.
func (r *Redactor) String(text string) string {
	var out strings.Builder
	w := &maskWriter{patterns: r.patterns, to: &out, pending: []byte(text)}
	_ = w.flush(len(text)) // a Builder does not fail
	return out.String()
}

// Error wraps err with the secrets in its text masked. errors.Is and errors.As still match err.
func (r *Redactor) Error(err error) error {
	if err == nil || !r.Contains([]byte(err.Error())) {
		return err
	}
	return &maskedError{text: r.String(err.Error()), cause: err}
}

type maskedError struct {
	text  string
	cause error
}

func (e *maskedError) Error() string { return e.text }
func (e *maskedError) Unwrap() error { return e.cause }

// Writer masks the secrets in a stream, also those that span writes. It buffers only a suffix that may be the start
// of a secret. Close flushes that and closes to.
func (r *Redactor) Writer(to io.WriteCloser) io.WriteCloser {
	if len(r.patterns) == 0 {
		return to
	}
	return &maskWriter{patterns: r.patterns, to: to, closer: to}
}

// maskWriter replaces each contiguous range that secrets cover, overlapping or not, with one mask.
type maskWriter struct {
	patterns [][]byte
	to       io.Writer
	closer   io.Closer

	pending  []byte
	consumed int  // bytes of pending that are already written or masked
	masking  bool // the last output was a mask
	out      []byte
}

func (w *maskWriter) Write(p []byte) (int, error) {
	w.pending = append(w.pending, p...)
	return len(p), w.flush(w.findPartialMatch())
}

func (w *maskWriter) Close() error {
	return cmp.Or(w.flush(len(w.pending)), w.closer.Close())
}

// findPartialMatch returns the index of the longest suffix of pending that is a proper prefix of a secret.
func (w *maskWriter) findPartialMatch() int {
	first := len(w.pending)
	for _, pattern := range w.patterns {
		for index := max(0, len(w.pending)-len(pattern)+1); index < first; index++ {
			if bytes.HasPrefix(pattern, w.pending[index:]) {
				first = index
			}
		}
	}
	return first
}

// flush writes the first n bytes of pending.
func (w *maskWriter) flush(n int) error {
	var spans [][2]int
	for _, pattern := range w.patterns {
		for index := 0; index < n; index++ {
			found := bytes.Index(w.pending[index:], pattern)
			if index += found; found < 0 || index >= n {
				break
			}
			spans = append(spans, [2]int{index, index + len(pattern)})
		}
	}
	slices.SortFunc(spans, func(a, b [2]int) int { return a[0] - b[0] })
	w.out = w.out[:0]
	copyUnmasked := func(end int) {
		if w.consumed < end {
			w.out, w.consumed, w.masking = append(w.out, w.pending[w.consumed:end]...), end, false
		}
	}
	for _, span := range spans {
		if copyUnmasked(span[0]); !w.masking {
			w.out, w.masking = append(w.out, mask...), true
		}
		w.consumed = max(w.consumed, span[1])
	}
	copyUnmasked(n)
	w.pending, w.consumed = append(w.pending[:0], w.pending[n:]...), w.consumed-n
	_, err := w.to.Write(w.out)
	return err
}
