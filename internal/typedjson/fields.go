package typedjson

import (
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
)

// CheckFields returns an error if T has a field that JSON would silently omit. It does not look inside a type that
// implements json.Marshaler, encoding.TextMarshaler or one of otherMarshalers.
func CheckFields[T any](otherMarshalers ...reflect.Type) error {
	marshalers := append([]reflect.Type{reflect.TypeFor[json.Marshaler](), reflect.TypeFor[encoding.TextMarshaler]()}, otherMarshalers...)
	return checkFields(reflect.TypeFor[T](), marshalers, map[reflect.Type]bool{})
}

func checkFields(t reflect.Type, marshalers []reflect.Type, seen map[reflect.Type]bool) error {
	if seen[t] || slices.ContainsFunc(marshalers, reflect.PointerTo(t).Implements) {
		return nil
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return checkFields(t.Elem(), marshalers, seen)
	case reflect.Struct:
		for field := range t.Fields() {
			if field.Tag.Get("json") == "-" {
				continue
			}
			if !field.IsExported() && (!field.Anonymous || field.Type.Kind() != reflect.Struct) {
				return fmt.Errorf("field %s of %v would not be stored; export it", field.Name, t)
			}
			if err := checkFields(field.Type, marshalers, seen); err != nil {
				return err
			}
		}
	}
	return nil
}
