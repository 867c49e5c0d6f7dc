package jobfile

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
)

// maxErrors bounds the report for input that is not a job file.
const maxErrors = 1000

// decoder decodes YAML nodes into structs. Unlike the YAML library's, it continues after an error, and records the
// line of each path, such as "jobs.0.retry.max", for later validation.
type decoder struct {
	fileName        string
	types           Types
	fieldCache      map[reflect.Type][]field
	lines           map[string]int
	labels          map[string]string // such as `job "report"`
	invalid         map[string]bool   // paths whose value could not be decoded
	containsInvalid map[string]bool   // those paths and their ancestors
	emptyTags       map[[2]int]bool   // the line and column of each "!" that a space follows
	errors          Diagnostics
}

func newDecoder(fileName string, types Types, fieldCache map[reflect.Type][]field) *decoder {
	return &decoder{
		fileName: fileName, types: types, fieldCache: fieldCache,
		lines: map[string]int{}, labels: map[string]string{}, invalid: map[string]bool{}, containsInvalid: map[string]bool{},
	}
}

func joinPath(path, key string) string { return strings.Trim(path+"."+key, ".") }

func indexPath(path string, i int) string { return joinPath(path, strconv.Itoa(i)) }

// listAncestorPaths returns path followed by each of its ancestors.
func listAncestorPaths(path string) []string {
	paths := []string{path}
	for path != "" {
		path = path[:max(0, strings.LastIndex(path, "."))]
		paths = append(paths, path)
	}
	return paths
}

func (d *decoder) addErrorAtLine(line int, path, format string, args ...any) {
	location := path
	for _, parent := range listAncestorPaths(path) {
		if label := d.labels[parent]; label != "" {
			location = strings.TrimSuffix(label+": "+strings.TrimPrefix(path[len(parent):], "."), ": ")
			break
		}
	}
	message := strings.TrimPrefix(location+": "+fmt.Sprintf(format, args...), ": ")
	if len(d.errors) == maxErrors {
		message = "too many errors; validation stopped"
	}
	if !d.hasTooManyErrors() {
		d.errors = append(d.errors, Diagnostic{File: d.fileName, Line: line, Message: message})
	}
}

func (d *decoder) hasTooManyErrors() bool { return len(d.errors) > maxErrors }

// addError reports an error at path, unless path or an ancestor is already invalid.
func (d *decoder) addError(path, format string, args ...any) {
	if !slices.ContainsFunc(listAncestorPaths(path), func(parent string) bool { return d.invalid[parent] }) {
		d.addErrorAtLine(d.findLine(path), path, format, args...)
	}
}

// findLine returns the line of path, or of its nearest ancestor in the file.
func (d *decoder) findLine(path string) (line int) {
	for _, parent := range listAncestorPaths(path) {
		line = cmp.Or(line, d.lines[parent])
	}
	return line
}

// rejectValue reports a value that cannot be decoded, and marks path as invalid.
func (d *decoder) rejectValue(path, format string, args ...any) {
	d.addError(path, format, args...)
	d.markInvalid(path)
}

func (d *decoder) markInvalid(path string) {
	d.invalid[path] = true
	for _, parent := range listAncestorPaths(path) {
		d.containsInvalid[parent] = true
	}
}

func (d *decoder) getFields(t reflect.Type) []field {
	if d.fieldCache[t] == nil {
		d.fieldCache[t] = d.types.listFields(t)
	}
	return d.fieldCache[t]
}

// decode stores n, the value of the key that owner describes, in v. Its errors never quote a string value, which
// could be a misplaced secret.
func (d *decoder) decode(n *yaml.Node, v reflect.Value, path string, owner field) {
	if _, known := d.lines[path]; !known {
		d.lines[path] = n.Line
	}
	if n = resolveAlias(n); d.hasTooManyErrors() {
		return
	}
	switch kind := v.Kind(); {
	case n.Tag != "" && !strings.HasPrefix(n.Tag, "!!"), n.Kind == yaml.ScalarNode && d.emptyTags[[2]int{n.Line, n.Column}]:
		d.rejectValue(path, `YAML reads a leading "!" as a tag; put the value in quotes`)
	case isNull(n):
		if n.Value == "" && kind != reflect.Slice && kind != reflect.Map && owner.key != "description" {
			d.rejectValue(path, "the value is missing; set one, or remove the key")
		}
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		d.decode(n, v.Elem(), path, owner)
	case kind == reflect.Struct:
		d.decodeStruct(n, v, path, owner)
	case kind == reflect.Slice:
		d.decodeList(n, v, path, owner)
	case kind == reflect.Map:
		d.decodeMap(n, v, path)
	case n.Kind != yaml.ScalarNode && owner.key == "for_each":
		d.rejectValue(path, "expected the name of a step whose output is a JSON array, not a list or a mapping")
	case n.Kind != yaml.ScalarNode:
		d.rejectValue(path, "expected a scalar, not a list or a mapping; put a string that contains brackets, braces or \": \" in quotes")
	default:
		if err := setScalar(v, n.Value, owner.enum); err != nil {
			d.rejectValue(path, "%v", err)
		} else if owner.positive && v.IsZero() {
			d.rejectValue(path, "the value cannot be 0; set a positive one, or remove the key for the default")
		}
	}
}

func setScalar(v reflect.Value, text string, enum []string) error {
	trimmed := strings.TrimSpace(text)
	switch {
	case len(enum) > 0:
		i := slices.IndexFunc(enum, func(word string) bool { return human.NormalizeKeyword(word) == human.NormalizeKeyword(trimmed) })
		if i < 0 {
			return fmt.Errorf("%.40q is not one of %s%s", text, strings.Join(enum, ", "), human.FormatSuggestion(trimmed, enum))
		}
		v.SetString(enum[i])
	case v.Kind() == reflect.String:
		v.SetString(text)
	case v.Type() == durationType:
		d, err := human.ParseDuration(text)
		v.SetInt(int64(d))
		return err
	case v.Kind() == reflect.Bool:
		on, err := jobconfig.ParseBool(trimmed)
		if err != nil || trimmed == "" {
			return fmt.Errorf("%.40q is neither true nor false", text)
		}
		v.SetBool(on)
	case v.CanInt():
		number, err := strconv.ParseInt(strings.ReplaceAll(trimmed, "_", ""), 10, v.Type().Bits())
		if errors.Is(err, strconv.ErrRange) {
			return fmt.Errorf("%.40s is too large", trimmed)
		} else if err != nil {
			return fmt.Errorf("%.40q is not an integer", text)
		}
		v.SetInt(number)
	case v.CanFloat():
		number, err := strconv.ParseFloat(trimmed, v.Type().Bits())
		if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
			return fmt.Errorf("%.40q is not a number such as 1.5", text)
		}
		v.SetFloat(number)
	default:
		return fmt.Errorf("a job file cannot represent the Go type %v", v.Type())
	}
	return nil
}

// decodeList also accepts a single entry instead of a list, unless it contains a separator.
func (d *decoder) decodeList(n *yaml.Node, v reflect.Value, path string, owner field) {
	entries := n.Content
	if n.Kind != yaml.SequenceNode {
		if entries = []*yaml.Node{n}; strings.ContainsAny(strings.TrimSpace(n.Value), " ,\n") {
			d.rejectValue(path, "expected a list, as in [one, two]")
			return
		}
		if n.Kind == yaml.MappingNode && isNamedList(owner) {
			d.rejectValue(path, `expected a list; start each entry with "- name:"`)
			return
		}
	}
	v.Set(reflect.MakeSlice(v.Type(), len(entries), len(entries)))
	for i, entry := range entries {
		if entryPath := indexPath(path, i); isNull(resolveAlias(entry)) {
			d.lines[entryPath] = entry.Line
			d.rejectValue(entryPath, "the entry is empty; remove it, or put a ~ or null in quotes")
		} else {
			d.decode(entry, v.Index(i), entryPath, owner)
		}
	}
}

func (d *decoder) decodeMap(n *yaml.Node, v reflect.Value, path string) {
	if n.Kind != yaml.MappingNode {
		hint := ""
		if unicodeSpacePattern.MatchString(n.Value) {
			hint = "; it has a no-break or wide space after a colon, so type that space again"
		}
		d.rejectValue(path, "expected a mapping, as in {key: value}%s", hint)
		return
	}
	v.Set(reflect.MakeMap(v.Type()))
	for _, p := range d.listMappingEntries(n, path) {
		key, value, entryPath := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem(), joinPath(path, p.key.Value)
		d.lines[entryPath] = p.key.Line
		if err := setScalar(key, p.key.Value, nil); err != nil {
			d.rejectValue(entryPath, "%v", err)
		} else if v.MapIndex(key).IsValid() {
			d.rejectValue(entryPath, "duplicate key")
		} else if null := resolveAlias(p.value); isNull(null) && null.Value != "" {
			d.rejectValue(entryPath, "put %s in quotes, or remove the key", null.Value)
		}
		d.decode(p.value, value, entryPath, field{})
		v.SetMapIndex(key, value)
	}
}

func (d *decoder) decodeStruct(n *yaml.Node, v reflect.Value, path string, owner field) {
	fields := d.getFields(v.Type())
	if n.Kind != yaml.MappingNode {
		if short, ok := findShorthandField(fields, owner); ok {
			if n.Kind == yaml.SequenceNode && owner.key == "start_on" {
				d.rejectValue(path, "expected one job, not a list; name the others in depends_on")
				return
			}
			d.decode(n, v.FieldByIndex(short.index), joinPath(path, short.key), short)
			d.invalid[path] = d.containsInvalid[path]
		} else if v.Type() == fileType {
			d.rejectValue(path, `a job file starts with "jobs:"; if this is a crontab, convert it with "shardjob crontab"`)
		} else if v.Type() == secretType {
			d.rejectValue(path, "a secret cannot be a literal; reference it as {env: NAME} or {file: PATH}")
		} else {
			d.rejectValue(path, "expected a mapping, with keys such as %s", strings.Join(listKeys(fields)[:min(3, len(fields))], ", "))
		}
		return
	}
	for entry := range slices.Chunk(n.Content, 2) {
		if entry[0].Value == "name" && isNamedList(owner) {
			d.labels[path] = fmt.Sprintf("%s %.60q", strings.TrimSuffix(owner.key, "s"), resolveAlias(entry[1]).Value)
		}
	}
	for _, p := range d.listMappingEntries(n, path) {
		switch i := slices.IndexFunc(fields, func(f field) bool { return f.key == p.key.Value }); {
		case i >= 0:
			d.lines[joinPath(path, p.key.Value)] = p.key.Line
			d.decodeField(p.value, v.FieldByIndex(fields[i].index), path, fields[i])
		case v.Type() != fileType || !strings.HasPrefix(p.key.Value, "x-"):
			d.addErrorAtLine(p.key.Line, path, "unknown key %.40q%s", p.key.Value, d.suggestKey(p.key.Value, v, path))
		}
	}
	for _, f := range fields {
		if fieldPath := joinPath(path, f.key); f.required && d.lines[fieldPath] == 0 {
			d.rejectValue(fieldPath, "this key is required")
		}
	}
}

func (d *decoder) decodeField(n *yaml.Node, v reflect.Value, parent string, f field) {
	path := joinPath(parent, f.key)
	if f.task.New == nil {
		d.decode(n, v, path, f)
		return
	}
	switch spec, _ := reflect.TypeAssert[*taskSpec](v.Addr()); {
	case isNull(resolveAlias(n)) && resolveAlias(n).Value != "": // an explicit null overrides a merged key
	case spec.Type != "":
		d.rejectValue(path, "a %s task is already defined; use one task, or a workflow", spec.Type)
	default:
		spec.Type, spec.Task = f.key, f.task.New()
		d.decode(n, reflect.ValueOf(spec.Task).Elem(), path, f)
	}
}

// synonyms maps other schedulers' keys to the job file's.
var synonyms = map[string]string{
	"schedule": "cron", "zone": "time_zone", "tz": "time_zone", "retries": "retry", "command": "shell", "script": "shell", "run": "shell",
	"needs": "after", "after": "depends_on", "on": "kinds", "environment": "env", "cwd": "dir", "workdir": "dir",
	"delay": "fixed_delay", "concurrency_policy": "overlap", "daemon": "continuous", "queue": "pool",
	"sla": "deadline", "starts_on": "start_on", "triggered_by": "start_on", "upstream": "start_on",
	"condition": "if", "with_items": "for_each", "map": "for_each", "equals": "output", "value": "output",
	"pause": "paused", "suspend": "paused", "disabled": "paused", "old_name": "renamed_from", "previous_name": "renamed_from",
	"timers": "queues", "timer_queues": "queues", "max_concurrent": "concurrency",
}

// suggestKey returns a hint for an unknown key. A key that it suggests is not also reported as missing.
func (d *decoder) suggestKey(key string, v reflect.Value, path string) string {
	fields := d.getFields(v.Type())
	keys := listKeys(fields)
	suggestion := synonyms[key]
	if !slices.Contains(keys, suggestion) {
		suggestion = ""
		for _, f := range slices.Backward(fields) {
			if f.task.New != nil && slices.Contains(listKeys(d.getFields(f.typ)), key) && (f.key == "shell" || suggestion == "") {
				suggestion = f.key
			}
		}
		if suggestion != "" {
			return fmt.Sprintf("; it belongs inside the task, as in %s: {%s: …}", suggestion, key)
		}
		if v.Type() == reflect.TypeFor[stepSpec]() && key == "renamed_from" {
			return "; a step cannot be renamed, but it follows when its workflow is"
		}
		if v.Type() == reflect.TypeFor[queueSpec]() && key == "renamed_from" {
			return "; a timer queue cannot be renamed, because its clients address it by name"
		}
		if (v.Type() == reflect.TypeFor[stepSpec]() || v.Type() == reflect.TypeFor[workflowSpec]()) &&
			slices.Contains(listKeys(d.getFields(reflect.TypeFor[jobSpec]())), key) {
			if key == "continuous" || key == "broadcast" {
				return "; only a job can have it, not a workflow or a step"
			}
			return "; a workflow has the schedule, and its steps have the tasks with their shards and retries"
		}
		if v.Type() == reflect.TypeFor[jobSpec]() && (key == "if" || key == "for_each") {
			return "; only a workflow's step can have it"
		}
		if v.Type() == reflect.TypeFor[queueSpec]() && slices.Contains([]string{"cron", "schedule", "at", "time_zone", "start", "end"}, key) {
			return `; each timer has its own schedule, which "shardjob timer set" sets`
		}
		suggestion = human.FindNearest(key, keys)
	}
	switch {
	case suggestion != "":
		if fieldPath := joinPath(path, suggestion); d.lines[fieldPath] == 0 {
			d.markInvalid(fieldPath)
		}
		return fmt.Sprintf("; did you mean %q?", suggestion)
	case v.Type() == fileType:
		return `; the keys are ` + strings.Join(keys, ", ") + `, and any that starts with "x-" for anchors`
	}
	return "; the keys here are " + strings.Join(keys, ", ")
}
