package timerstore

import (
	"reflect"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/model/record"
)

func FuzzCodecEqualsTheGeneralOne(f *testing.F) {
	const at = `"2027-01-07T09:30:00.25Z"`
	for _, rest := range []string{
		`,"payload":{"a":"<é>"}}`, `,"payload":null}`, `}`, `,"payload":1,"cursor":` + at + `}`, `,"payload":1,"paused":true}`,
		`,"payload":1,"later":2}`, `,"payload":{}`, `,"zone":"UTC","payload":1}`, `,"payload": 1}`, `,"payload":1,"run":{"attempts":5}}`,
		`,"payload":1,"failure":{"attempts":5}}`,
	} {
		f.Add([]byte(`{"v":1,"version":"a1","at":` + at + rest))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		expected, expectedErr := record.Decode[Record](data)
		got, err := decodeRecord(&mvccpb.KeyValue{Value: data})
		if (err == nil) != (expectedErr == nil) || err == nil && !reflect.DeepEqual(got, *expected) {
			t.Fatalf("decodeRecord returned %+v and %v, expected %+v and %v", got, err, expected, expectedErr)
		}
		if err == nil && got.Payload.Compact() == nil && string(encodeRecord(&got)) != record.Encode(&got) { // Set compacts the payload
			t.Errorf("encodeRecord returned %s, expected %s", encodeRecord(&got), record.Encode(&got))
		}
	})
}
