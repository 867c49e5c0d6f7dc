package typedjson

import jsonv2 "encoding/json/v2"

// Decode decodes a stored value. It ignores unknown fields, so that T can lose one between releases.
func Decode[T any](data []byte) (value T, err error) {
	err = jsonv2.Unmarshal(data, &value, options)
	return value, err
}
