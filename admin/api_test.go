package admin

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestAPIExposesNoInternalType(t *testing.T) {
	seen := map[reflect.Type]bool{reflect.TypeFor[State](): true} // by its alias
	var visit func(typ reflect.Type, path string)
	visit = func(typ reflect.Type, path string) {
		pkg := typ.PkgPath()
		if seen[typ] || pkg != "" && !strings.HasPrefix(pkg, "github.com/shardjob/") {
			return
		}
		if seen[typ] = true; pkg != "" && pkg != reflect.TypeFor[Client]().PkgPath() {
			t.Errorf("%s has the type %v", path, typ)
			return
		}
		for method := range typ.Methods() {
			visit(method.Type, path+"."+method.Name)
		}
		switch typ.Kind() {
		case reflect.Func:
			for in := range typ.Ins() {
				visit(in, path)
			}
			for out := range typ.Outs() {
				visit(out, path)
			}
		case reflect.Struct:
			for field := range typ.Fields() {
				if field.IsExported() {
					visit(field.Type, path+"."+field.Name)
				}
			}
		case reflect.Map:
			visit(typ.Key(), path)
			visit(typ.Elem(), path)
		case reflect.Pointer, reflect.Slice:
			visit(typ.Elem(), path)
		}
	}
	visit(reflect.TypeOf(New), "New")
}

// fillNonZero sets every field of v to a non-zero value, and every number to a distinct one.
func fillNonZero(v reflect.Value, last *int64) {
	switch *last += 1000; v.Kind() {
	case reflect.Struct:
		for _, field := range v.Fields() {
			fillNonZero(field, last)
		}
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(reflect.Zero(v.Type().Key()), reflect.Zero(v.Type().Elem()))
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
	case reflect.Bool:
		v.SetBool(true)
	default:
		v.Set(reflect.ValueOf(*last).Convert(v.Type()))
	}
}

func TestSettingsHasEveryStoredField(t *testing.T) {
	var stored record.Settings
	fillNonZero(reflect.ValueOf(&stored).Elem(), new(int64))
	text, err := json.Marshal(newSettings(&stored))
	if err != nil {
		t.Fatal(err)
	}
	var back record.Settings
	if err := json.Unmarshal(text, &back); err != nil || !reflect.DeepEqual(back, stored) {
		t.Errorf("got %s and %v, want %+v", text, err, stored)
	}
}
