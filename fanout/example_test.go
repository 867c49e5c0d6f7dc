package fanout_test

import (
	"context"
	"fmt"
	"log"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/fanout"
)

// Each fire exports the tenants that exist at that time, and reports the total.
func Example() {
	rowCounts := map[string]int{"acme": 120, "globex": 45_000, "initech": 7}
	handler, err := fanout.Config[string, int]{
		Plan: func(context.Context, *shardjob.Shard) ([]string, error) {
			return []string{"globex", "acme", "initech"}, nil // the largest first
		},
		Process: func(_ context.Context, s *shardjob.Shard, tenant string) (int, error) {
			index, _ := s.TaskIndex()
			fmt.Println("task", index, "exports", tenant)
			return rowCounts[tenant], nil
		},
		Reduce: func(_ context.Context, _ *shardjob.Shard, exported []int) error {
			fmt.Println("exported rows:", exported)
			return nil
		},
		Retry: shardjob.Retry{Max: 3},
	}.Handler()
	if err != nil {
		log.Fatal(err)
	}
	// A service sets handler as Job.Handler. With a Shard that it builds itself, the tasks run in order and without etcd.
	if err := handler(context.Background(), &shardjob.Shard{Count: 1}); err != nil {
		log.Fatal(err)
	}
	// Output:
	// task 0 exports globex
	// task 1 exports acme
	// task 2 exports initech
	// exported rows: [45000 120 7]
}
