// Package typedjson is the encoding of typed parameters and outputs, which handlers and their callers share. It follows
// encoding/json, but refuses input that would otherwise be changed or dropped silently.
package typedjson

import (
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"fmt"
)

var options = jsonv2.JoinOptions(
	json.DefaultOptionsV1(), jsontext.AllowInvalidUTF8(false), jsontext.AllowDuplicateNames(false), json.UnmarshalArrayFromAnyLength(false),
	json.ReportErrorsWithLegacySemantics(false), // some legacy errors do not name the field
)

// Encode returns value as JSON.
func Encode[T any](value T) ([]byte, error) {
	data, err := jsonv2.Marshal(&value, options)
	if err != nil {
		return nil, fmt.Errorf("encoding %T as JSON: %w", value, err)
	}
	return data, nil
}

// DecodeParameter returns the zero P for an empty text. It refuses an unknown field, which may be a misspelled one.
func DecodeParameter[P any](text string) (parameter P, err error) {
	if text == "" {
		return parameter, nil
	}
	if err := jsonv2.Unmarshal([]byte(text), &parameter, options, jsonv2.RejectUnknownMembers(true)); err != nil {
		return *new(P), fmt.Errorf("the parameter is not JSON of type %T: %w", parameter, err)
	}
	return parameter, nil
}

// DecodeOutputs decodes the outputs of items. It ignores unknown fields, so that a reader can declare a subset.
func DecodeOutputs[O any](outputs map[int][]byte) (map[int]O, error) {
	decoded := make(map[int]O, len(outputs))
	for item, data := range outputs {
		var output O
		if err := jsonv2.Unmarshal(data, &output, options); err != nil {
			return nil, fmt.Errorf("the output of item %d is not JSON of type %T: %w", item, output, err)
		}
		decoded[item] = output
	}
	return decoded, nil
}
