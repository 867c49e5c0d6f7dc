package timerstore

import (
	"bytes"
	"encoding/json/jsontext"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Nearly every record is that of a pending one-off timer, and reflection on it would take a fifth of a SetBatch. So
// that one shape is encoded and decoded directly, from these parts.
const (
	beforeVersion = `{"v":1,"version":"`
	beforeAt      = `","at":"`
	beforePayload = `","payload":`
)

func isGeneratedVersion(version string) bool {
	return version != "" && !strings.ContainsFunc(version, func(r rune) bool { return (r < '0' || r > '9') && (r < 'a' || r > 'z') })
}

// encodeRecord returns what record.Encode does.
func encodeRecord(r *Record) []byte {
	if r.At <= 0 || r.Schedule != (Schedule{At: r.At}) || len(r.Payload) == 0 || !isGeneratedVersion(r.Version) ||
		r.Cursor != 0 || r.Gap != (record.Span{}) || r.Early != (record.Span{}) || r.Paused || r.Run != nil || r.Failure != nil || r.Unknown != nil {
		return []byte(record.Encode(r))
	}
	data := append(make([]byte, 0, 80+len(r.Payload)), beforeVersion...)
	data, _ = r.At.AppendText(append(append(data, r.Version...), beforeAt...)) // it never fails
	return append(append(append(data, beforePayload...), r.Payload...), '}')
}

// decodeRecord returns what etcdkv.Decode does. The payload can share the memory of kv.
func decodeRecord(kv *mvccpb.KeyValue) (Record, error) {
	rest, hasPrefix := bytes.CutPrefix(kv.Value, []byte(beforeVersion))
	version, rest, _ := bytes.Cut(rest, []byte(beforeAt))
	atText, rest, _ := bytes.Cut(rest, []byte(beforePayload))
	payload, hasSuffix := bytes.CutSuffix(rest, []byte("}"))
	if hasPrefix && hasSuffix && isGeneratedVersion(string(version)) && len(bytes.TrimSpace(payload)) == len(payload) {
		var at record.Time
		if at.UnmarshalText(atText) == nil && jsontext.Value(payload).IsValid() {
			return Record{Version: string(version), At: at, Payload: payload}, nil
		}
	}
	decoded, err := etcdkv.Decode[Record](kv)
	if err != nil {
		return Record{}, err
	}
	return *decoded, nil
}
