package backup

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
)

var (
	// orderedKeys are those whose own revision is compared with that of another key.
	orderedKeys = regexp.MustCompile(`^(requests/|sheets/|pools/|config/[^/]+/(paused|deleted)$|execution/[^/]+/(pause-reason$|flows/heads/|items/\d+/progress/))`)
	// plainKeys have no revision in their value.
	plainKeys = regexp.MustCompile(`^(config/|pools/|execution/[^/]+/(runs|checkpoints)/)`)
	// A page that a rename has moved has its first revision in its key, and is restored in that order.
	pageKey = regexp.MustCompile(`^execution/[^/]+/runs/`)
	// A gate's key has the revision of its request.
	gateKey = regexp.MustCompile(`^execution/[^/]+/gates/(\d+)/`)
	// The members of a fan-out's trim watermark that are named by a number are revisions of requests.
	fanOutWatermarkKey = regexp.MustCompile(`^fanouts/[^/]+/trimmed$`)
	// A workflow run derives the ids of its steps' requests from the original revision of its own.
	workflowHeadKey = regexp.MustCompile(`^execution/[^/]+/flows/heads/`)
)

// isRevisionMember reports whether a number with this name in any record is a revision.
func isRevisionMember(name string) bool {
	return name == "rev" || name == "began" || name == "read" || name == "since" || strings.HasSuffix(name, "_rev")
}

// userMembers have JSON of the user's, which is never changed.
var userMembers = []string{"position", "tasks", "results"}

// translateEntry returns e as a restore writes it.
func translateEntry(e entry, translate func(rev int64) int64) entry {
	if members, isObject := bytes.CutSuffix(e.Value, []byte("}")); isObject && bytes.HasPrefix(e.Key, []byte("requests/")) && !bytes.Contains(members, []byte(`"source_revision":`)) {
		e.Value = fmt.Appendf(slices.Clip(members), `,"source_revision":%d}`, e.Rev)
	}
	if _, isMoved := record.ParsePageRev(e.Key, e.Rev); isMoved && pageKey.Match(e.Key) {
		directory, name := path.Split(string(e.Key))
		e.Key = []byte(directory + record.FormatMovedPageName(name, 0))
	}
	e.Key, e.Value = TranslateRevisions(e.Key, e.Value, translate)
	return e
}

// TranslateRevisions returns a key, which is relative to its namespace, and its value with each revision that they
// refer to replaced. A value that is not JSON stays as it is.
func TranslateRevisions(key, value []byte, translate func(rev int64) int64) (newKey, newValue []byte) {
	if match := gateKey.FindSubmatchIndex(key); match != nil {
		if rev, err := strconv.ParseInt(string(key[match[2]:match[3]]), 10, 64); err == nil && rev > 0 {
			key = slices.Concat(key[:match[2]], strconv.AppendInt(nil, translate(rev), 10), key[match[3]:])
		}
	}
	if plainKeys.Match(key) {
		return key, value
	}
	var translated []byte
	copiedThrough, name := 0, ""
	decoder := jsontext.NewDecoder(bytes.NewReader(value))
	// replaceDigits replaces text, which ends at the offset end, and reports whether it was a revision.
	replaceDigits := func(text string, end int) bool {
		rev, err := strconv.ParseInt(text, 10, 64)
		if err != nil || rev <= 0 {
			return false
		}
		translated, copiedThrough = strconv.AppendInt(append(translated, value[copiedThrough:end-len(text)]...), translate(rev), 10), end
		return true
	}
	for token, err := decoder.ReadToken(); err == nil; token, err = decoder.ReadToken() {
		kind, length := decoder.StackIndex(decoder.StackDepth())
		switch end := int(decoder.InputOffset()); {
		case kind != '{':
		case length%2 == 1:
			if name = token.String(); slices.Contains(userMembers, name) {
				_ = decoder.SkipValue() // the next read returns its error
			} else if fanOutWatermarkKey.Match(key) {
				replaceDigits(name, end-len(`"`))
			}
		case token.Kind() == '0' && isRevisionMember(name):
			if replaceDigits(token.String(), end) && workflowHeadKey.Match(key) && !bytes.Contains(value, []byte(`"step_seed":`)) {
				translated = append(translated, `,"step_seed":`+token.String()...)
			}
		}
	}
	if translated != nil {
		value = append(translated, value[copiedThrough:]...)
	}
	return key, value
}
