package jobfile

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
)

// taskDigestBytes is deliberately small. One guess in 65,536 matches, so a digest cannot confirm a secret that
// credentialPattern misses. The same fraction of conflicts goes undetected.
const taskDigestBytes = 2

// undigestedKeys are the task keys whose values often hold credentials.
var undigestedKeys = []string{"env", "headers", "body", "options"}

// credentialPattern matches the usual forms of a credential in a script, a query or a URL.
var credentialPattern = func() *regexp.Regexp {
	const value = `(?:'[^']*'|"[^"]*"|\S)+`
	return regexp.MustCompile(`(?i)` + strings.Join([]string{
		`(?:pass|pwd|secret|token|key|credential|bearer|basic|identified by)\w*["']?[\s=:]+(?:-\w\s*)?` + value,
		`\s-p` + value,                     // mysql -pVALUE
		`\s(?:-[au]|--user)[\s=]*` + value, // curl -u, redis-cli -a
		`[:/][^\s:/]+@`,                    // user:VALUE@host
		`\?\w+=` + value,                   // the query of a URL
	}, "|"))
}()

// annotateTask returns the entry's annotations with the digest of its task, by which runners detect
// that they have different tasks under one job name.
func (e Entry) annotateTask() map[string]string {
	if e.Task == nil {
		return e.Job.Annotations
	}
	annotations := map[string]string{record.AnnotationTask: e.TaskDigest()}
	maps.Copy(annotations, e.Job.Annotations)
	return annotations
}

// TaskDigest returns a short digest of the job's name, task and dates, without its credentials and variables.
// It returns "" if Task is nil.
func (e Entry) TaskDigest() string {
	if e.Task == nil {
		return ""
	}
	var text strings.Builder
	if e.queue != nil {
		text.WriteString(" queue")
	}
	writeTaskValue(&text, reflect.ValueOf(e.Task))
	for _, name := range slices.Sorted(maps.Keys(e.Job.Dates)) { // like the task, they are not stored
		fmt.Fprintf(&text, " date %s %q", name, e.Job.Dates[name])
	}
	sum := sha256.Sum256([]byte(e.Job.Name + " " + e.Type + credentialPattern.ReplaceAllString(text.String(), "")))
	return fmt.Sprintf("%x", sum[:taskDigestBytes])
}

// writeTaskValue writes a value as words. It omits zero fields, so that a new key changes no digest.
func writeTaskValue(text *strings.Builder, value reflect.Value) {
	switch value.Kind() {
	case reflect.Pointer:
		if !value.IsNil() {
			writeTaskValue(text, value.Elem())
		}
	case reflect.Struct:
		for field, fieldValue := range value.Fields() {
			tag, isTagged := field.Tag.Lookup("yaml")
			if key, _, _ := strings.Cut(tag, ","); isTagged && key != "-" && !fieldValue.IsZero() && !slices.Contains(undigestedKeys, key) {
				if key != "" { // an inline struct has none
					text.WriteString(" " + key)
				}
				writeTaskValue(text, fieldValue)
			}
		}
	case reflect.Slice:
		for _, element := range value.Seq2() {
			writeTaskValue(text, element)
		}
	case reflect.Map:
		for _, key := range slices.SortedFunc(value.Seq(), func(a, b reflect.Value) int { return strings.Compare(fmt.Sprint(a), fmt.Sprint(b)) }) {
			writeTaskValue(text, key)
			writeTaskValue(text, value.MapIndex(key))
		}
	default:
		fmt.Fprintf(text, " %v", value)
	}
}
