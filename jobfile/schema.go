package jobfile

import (
	"encoding/json"
	"reflect"
	"strings"
)

// schema is the subset of JSON Schema that describes the job file.
type schema struct {
	Schema      string             `json:"$schema,omitempty"`
	Ref         string             `json:"$ref,omitempty"`
	Title       string             `json:"title,omitempty"`
	Description string             `json:"description,omitempty"`
	Type        []string           `json:"type,omitempty"`
	Enum        []string           `json:"enum,omitempty"`
	Pattern     string             `json:"pattern,omitempty"`
	Maximum     *int               `json:"maximum,omitempty"`
	AnyOf       []*schema          `json:"anyOf,omitempty"`
	AllOf       []*schema          `json:"allOf,omitempty"`
	Items       *schema            `json:"items,omitempty"`
	Properties  map[string]*schema `json:"properties,omitempty"`
	Patterned   map[string]*schema `json:"patternProperties,omitempty"`
	Others      *bool              `json:"additionalProperties,omitempty"`
	Required    []string           `json:"required,omitempty"`
	Definitions map[string]*schema `json:"definitions,omitempty"`
}

// Schema returns a JSON Schema of the job file, for editors. [Parse] validates more than a schema can.
func Schema(types Types) ([]byte, error) {
	w := schemaBuilder{types, map[reflect.Type]string{}, map[string]*schema{}}
	root := w.buildObject(fileType)
	root.Schema, root.Title, root.Definitions = "http://json-schema.org/draft-07/schema#", "Shardjob job file", w.definitions
	root.Patterned = map[string]*schema{"^x-": {Description: "Ignored; use it to define YAML anchors."}}
	data, err := json.MarshalIndent(root, "", "  ")
	return append(data, '\n'), err
}

type schemaBuilder struct {
	types       Types
	names       map[reflect.Type]string
	definitions map[string]*schema
}

func (w schemaBuilder) buildObject(t reflect.Type) *schema {
	s := &schema{Type: []string{"object"}, Properties: map[string]*schema{}, Others: new(false)}
	for _, f := range w.types.listFields(t) {
		value := w.buildValue(f.typ, f)
		if value.Ref != "" && f.doc != "" {
			value = &schema{AllOf: []*schema{value}} // draft-07 ignores the siblings of $ref
		}
		value.Description, s.Properties[f.key] = f.doc, value
		if f.required {
			s.Required = append(s.Required, f.key)
		}
	}
	return s
}

func (w schemaBuilder) buildValue(t reflect.Type, owner field) *schema {
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return w.buildValue(t.Elem(), owner)
	case kind == reflect.Struct:
		ref := &schema{Ref: "#/definitions/" + w.defineType(t)}
		if short, ok := findShorthandField(w.types.listFields(t), owner); ok {
			return &schema{AnyOf: []*schema{ref, w.buildValue(short.typ, short)}}
		}
		return ref
	case kind == reflect.Slice:
		list := &schema{Type: []string{"array", "null"}, Items: w.buildValue(t.Elem(), owner)}
		if isNamedList(owner) {
			return list
		}
		return &schema{AnyOf: []*schema{list, list.Items}}
	case kind == reflect.Map:
		return &schema{Type: []string{"object", "null"}, Patterned: map[string]*schema{"": w.buildValue(t.Elem(), field{})}}
	case len(owner.enum) > 0:
		return &schema{Enum: owner.enum}
	case t == durationType:
		return &schema{Type: []string{"string", "integer"}, Pattern: `^(0|(\s*[0-9.]+\s*[A-Za-z]+)+)$`, Maximum: new(0)}
	case kind == reflect.String:
		return &schema{Type: []string{"string", "number", "boolean"}}
	case kind == reflect.Bool:
		return &schema{Type: []string{"boolean", "string"}, Pattern: `^(true|false|yes|no|on|off)$`}
	case kind == reflect.Float32 || kind == reflect.Float64:
		return &schema{Type: []string{"number", "string"}, Pattern: `^[0-9.]+$`}
	}
	return &schema{Type: []string{"integer", "string"}, Pattern: `^-?[0-9_]+$`}
}

func (w schemaBuilder) defineType(t reflect.Type) string {
	if name, known := w.names[t]; known {
		return name
	}
	name := strings.TrimSuffix(strings.TrimPrefix(t.String(), "jobfile."), "Spec")
	for w.definitions[name] != nil { // packages can share a name
		name += "_"
	}
	w.names[t], w.definitions[name] = name, &schema{}
	w.definitions[name] = w.buildObject(t)
	return name
}
