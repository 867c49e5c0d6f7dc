package dataflow

import (
	"context"

	"github.com/shardjob/shardjob"
)

// SetHistory makes a flow read the earlier counts' checkpoints from *history, and not from etcd.
func SetHistory[T, P any](f *Flow[T, P], history *[][][]byte) {
	f.readHistory = func(*shardjob.Shard, context.Context) ([][][]byte, error) { return *history, nil }
}

// FirePosition is the stored record of a PerFire position.
type FirePosition = firePosition
