package registry

import (
	"slices"
	"testing"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestTheOldestTombstonesAreTrimmed(t *testing.T) {
	t.Parallel()
	reg, err := New(testbed.NewClient(t), testbed.NewNamespace(t), 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"c", "a", "d", "b"} {
		job := &Job{Name: name}
		job.Keys.Put(record.KeyPaused, "yes")
		if err := reg.MarkDeleted(t.Context(), job); err != nil {
			t.Fatal(err)
		}
	}
	if err := reg.trimTombstones(t.Context(), 2); err != nil {
		t.Fatal(err)
	}
	var got []string
	_, err = reg.KV.Scan(t.Context(), etcdkv.Prefix(reg.tombstoneKey("")), 0, func(kv *mvccpb.KeyValue) { got = append(got, string(kv.Key)) })
	if want := []string{reg.tombstoneKey("b"), reg.tombstoneKey("d")}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got the keys %v and the error %v, want %v", got, err, want)
	}
}
