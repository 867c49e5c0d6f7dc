package jobfile

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
)

// pathKind is the word of the tag "is" that marks a field as a file system path.
type pathKind string

const (
	// filePath is unset if it is empty.
	filePath pathKind = "path"
	// workingDirectoryPath is "." if it is empty.
	workingDirectoryPath pathKind = "working-directory"
	// volumePath is "SOURCE:TARGET". A SOURCE without a leading dot or slash names a volume.
	volumePath pathKind = "volume"
)

// resolvePaths returns a copy of spec, the value at the YAML path, whose relative paths are joined to the directory of
// the job files. For a single file they stay relative to the working directory.
func (b *builder) resolvePaths[T any](path string, spec T) T {
	if b.baseDirectory != "" {
		b.resolveValue(path, reflect.ValueOf(&spec).Elem(), "")
	}
	return spec
}

// resolveValue modifies v, and replaces what v references by copies.
func (b *builder) resolveValue(path string, v reflect.Value, kind pathKind) {
	resolveCopy := func(path string, original reflect.Value) reflect.Value {
		value := reflect.New(original.Type()).Elem()
		value.Set(original)
		b.resolveValue(path, value, kind)
		return value
	}
	switch valueKind := v.Kind(); {
	case valueKind == reflect.String && kind != "":
		v.SetString(b.resolvePath(path, v.String(), kind))
	case valueKind == reflect.Struct:
		for _, f := range b.getFields(v.Type()) {
			b.resolveValue(joinPath(path, f.key), v.FieldByIndex(f.index), f.pathKind)
		}
	case v.IsZero():
	case valueKind == reflect.Interface:
		v.Set(resolveCopy(path, v.Elem()))
	case valueKind == reflect.Pointer:
		v.Set(resolveCopy(path, v.Elem()).Addr())
	case valueKind == reflect.Slice:
		elements := reflect.MakeSlice(v.Type(), v.Len(), v.Len())
		for i := range v.Len() {
			elements.Index(i).Set(resolveCopy(indexPath(path, i), v.Index(i)))
		}
		v.Set(elements)
	case valueKind == reflect.Map:
		entries := reflect.MakeMap(v.Type())
		for key, value := range v.Seq2() {
			entries.SetMapIndex(key, resolveCopy(joinPath(path, key.String()), value))
		}
		v.Set(entries)
	}
}

func (b *builder) resolvePath(path, text string, kind pathKind) string {
	relative, suffix := text, ""
	if i := strings.IndexByte(text, ':'); kind == volumePath && i >= 0 {
		relative, suffix = text[:i], text[i:]
	}
	switch {
	case text == "" && kind == workingDirectoryPath:
		return b.baseDirectory
	case text == "", filepath.IsAbs(relative), kind == volumePath && !strings.HasPrefix(text, "."):
		return text
	}
	// filepath.Join would remove a ".." lexically, which is wrong if the directory is a link.
	resolved := b.baseDirectory + string(filepath.Separator) + relative
	// A file that ran alone before has that other base, and SQLite would silently create an empty database.
	if _, err := os.Lstat(resolved); os.IsNotExist(err) && b.isChanged {
		if _, err := os.Lstat(relative); err == nil {
			b.addError(path, "the path is relative to %s, but exists only in the working directory; move it, or write an absolute path", b.baseDirectory)
		}
	}
	return resolved + suffix
}
