package dataflow

import (
	"bytes"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"fmt"
	"reflect"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/typedjson"
)

// NoPosition is the position of a source that itself tracks what has been processed, such as a table whose rows
// Process marks as done. No checkpoint is saved, and there is no prefetch.
type NoPosition struct{}

func hasPosition[P any]() bool { return reflect.TypeFor[P]().Size() > 0 }

// encodePosition rejects a position that JSON does not round-trip, since resuming from it could skip records.
func encodePosition[P any](position P) ([]byte, error) {
	// The v1 options keep the stored format. Without the override they replace invalid UTF-8 with U+FFFD.
	data, err := jsonv2.Marshal(&position, json.DefaultOptionsV1(), jsontext.AllowInvalidUTF8(false))
	if err != nil {
		return nil, shardjob.NoRetry(fmt.Errorf("the position cannot be stored as JSON (use []byte for text that is not UTF-8): %w", err))
	}
	decoded, err := decodePosition[P](data)
	if err != nil {
		return nil, err
	}
	if reencoded, err := json.Marshal(&decoded); err != nil || !bytes.Equal(data, reencoded) {
		return nil, shardjob.NoRetry(fmt.Errorf(
			"the position %.200s changes when it is stored as JSON; use no interface types", data))
	}
	return data, nil
}

// decodePosition decodes nil as the start of the source.
func decodePosition[P any](data []byte) (position P, err error) {
	if data == nil {
		return position, nil
	}
	if err := json.Unmarshal(data, &position); err != nil {
		return position, shardjob.NoRetry(fmt.Errorf("the checkpoint %.200q is not a position of type %T: %w", data, position, err))
	}
	return position, nil
}

func checkPositionFields[P any]() error {
	if err := typedjson.CheckFields[P](); err != nil {
		return fmt.Errorf("the position's %w", err)
	}
	return nil
}
