package timerstore

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestListByIDSkipsNoTimerOfAnOverfullPartition(t *testing.T) {
	reg, err := registry.New(memetcd.NewClient(t), "test", 0)
	if err != nil {
		t.Fatal(err)
	}
	store, err := New(reg, "orders")
	if err != nil {
		t.Fatal(err)
	}
	var ids []string
	var timers []Timer
	for i := 0; len(ids) < 100; i++ { // partition 0 has far more than its share, so its ids take several reads
		if id := fmt.Sprintf("id-%05d", i); FindPartition(id) == 0 || i%500 == 0 {
			ids, timers = append(ids, id), append(timers, Timer{ID: id, At: time.Now().Add(time.Hour)})
		}
	}
	if err := store.SetBatch(t.Context(), timers); err != nil {
		t.Fatal(err)
	}
	if _, err := reg.KV.Etcd.Put(t.Context(), store.Keys.GetTimerKey(ids[20]), "{"); err != nil {
		t.Fatal(err)
	}
	found, err := store.ListByID(t.Context(), Query{Prefix: "id-"}, ids[9], 80)
	var got []string
	for _, info := range found {
		got = append(got, info.ID)
	}
	if err != nil || !slices.Equal(got, ids[10:90]) || found[10].State != Unreadable {
		t.Errorf("got %+v and %v, expected %q with %s unreadable", found, err, ids[10:90], ids[20])
	}
	if found, err := store.ListByID(t.Context(), Query{Prefix: "id-"}, "z", 80); err != nil || len(found) > 0 {
		t.Errorf("got %+v and %v after the prefix's end, expected nothing", found, err)
	}
}
