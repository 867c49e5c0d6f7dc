package timerstore

import (
	"bytes"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Exporter converts the keys of a namespace's queues to a form that needs no watermark, and so no revision.
type Exporter struct {
	// Prefix is that of all queues.
	Prefix string

	keys       Keys
	partition  int
	watermarks Watermarks
}

// Export returns the value to store for kv, or false if it needs none. Call it for the keys of one revision, in order.
func (e *Exporter) Export(kv *mvccpb.KeyValue) (value []byte, isNeeded bool) {
	keys := Keys(kv.Key[:len(e.Prefix)+bytes.IndexByte(kv.Key[len(e.Prefix):], '/')+1])
	partition, id := keys.ParseKey(kv.Key)
	if keys != e.keys || partition != e.partition {
		e.keys, e.partition, e.watermarks = keys, partition, Watermarks{}
	}
	switch {
	case partition < 0:
		return kv.Value, true
	case id == nil:
		_ = e.watermarks.Update(kv, false) // an unreadable watermark covers nothing, as for the holder
		return nil, false
	}
	timer, err := Decode(string(id), kv)
	if err != nil {
		return kv.Value, true
	}
	return encodeRecord(&timer.Resolve(&e.watermarks).Record), true
}
