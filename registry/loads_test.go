package registry

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestLoadsOfAnySizeReplaceTheStoredOnes(t *testing.T) {
	t.Parallel()
	reg, err := New(testbed.NewClient(t), testbed.NewNamespace(t), 0)
	if err != nil {
		t.Fatal(err)
	}
	session, err := reg.Grant(t.Context(), "a", time.Hour)
	if err == nil {
		err = session.Join(t.Context(), &record.Instance{})
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, itemCount := range []int{2*maxItemsPerLoads + 1, 3, 0} {
		job := record.JobLoads{Job: strings.Repeat("j", record.MaxName), Loads: make([]float32, itemCount), Windows: make([]int64, itemCount)}
		for item := range itemCount {
			job.Items = append(job.Items, item)
		}
		if err := session.StoreLoads(t.Context(), []record.JobLoads{job}); err != nil {
			t.Fatal(err)
		}
		loads, err := reg.ReadLoads(t.Context())
		var got []int
		for _, partition := range loads["a"] {
			got = append(got, partition.Items...)
		}
		if err != nil || !slices.Equal(got, job.Items) {
			t.Fatalf("ReadLoads returned %d items and the error %v, want the %d that were stored", len(got), err, itemCount)
		}
	}
}
