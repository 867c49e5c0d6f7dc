package jobfile

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/shardjob/shardjob/task"
)

var (
	durationType = reflect.TypeFor[time.Duration]()
	secretType   = reflect.TypeFor[task.Secret]()
	fileType     = reflect.TypeFor[fileSpec]()
)

// field is one key of a mapping.
type field struct {
	key             string
	index           []int
	typ             reflect.Type
	doc             string
	enum            []string
	required, short bool
	positive        bool
	pathKind        pathKind
	// task is set for a task type's key. The field is then a taskSpec, and typ is the task's config type.
	task Type
}

// listFields returns the keys of the struct type t, including those of its inline structs.
func (types Types) listFields(t reflect.Type) []field {
	var fields []field
	for f := range t.Fields() {
		key, options, _ := strings.Cut(f.Tag.Get("yaml"), ",")
		switch {
		case f.Type == reflect.TypeFor[taskSpec]():
			for _, key := range slices.Sorted(maps.Keys(types)) {
				fields = append(fields, field{
					key: key, index: f.Index, typ: reflect.TypeOf(types[key].New()).Elem(), task: types[key], doc: "A task of type " + key + ".",
				})
			}
		case strings.Contains(options, "inline"):
			for _, inner := range types.listFields(f.Type) {
				inner.index = slices.Concat(f.Index, inner.index)
				fields = append(fields, inner)
			}
		case f.IsExported() && key != "-":
			is := f.Tag.Get("is")
			var kind pathKind
			for _, word := range []pathKind{filePath, workingDirectoryPath, volumePath} {
				if strings.Contains(is, string(word)) {
					kind = word
				}
			}
			fields = append(fields, field{
				key: cmp.Or(key, strings.ToLower(f.Name)), index: f.Index, typ: f.Type, doc: f.Tag.Get("doc"), enum: strings.Fields(f.Tag.Get("enum")),
				required: strings.Contains(is, "required"), short: strings.Contains(is, "short"), positive: strings.Contains(is, "positive"),
				pathKind: kind,
			})
		}
	}
	return fields
}

// findShorthandField returns the field that is set when owner's value is not a mapping.
func findShorthandField(fields []field, owner field) (field, bool) {
	for _, f := range fields {
		if f.short || f.key == owner.task.Short {
			return f, true
		}
	}
	return field{}, false
}

func listKeys(fields []field) []string {
	keys := make([]string, len(fields))
	for i, f := range fields {
		keys[i] = f.key
	}
	return keys
}

// isNamedList reports whether f is a list of structs with a Name. A single entry is not accepted for such a list,
// because a mapping keyed by name would then be misread.
func isNamedList(f field) bool {
	if f.typ == nil || f.typ.Kind() != reflect.Slice || f.typ.Elem().Kind() != reflect.Struct {
		return false
	}
	_, named := f.typ.Elem().FieldByName("Name")
	return named
}
