package dataflow_test

import (
	"context"
	"fmt"
	"log"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/dataflow"
)

// newSliceFetch returns a Fetch that reads source, with an index as the position.
func newSliceFetch[T any](source []T, size int) func(context.Context, *shardjob.Shard, int) (dataflow.Batch[T, int], error) {
	return func(_ context.Context, _ *shardjob.Shard, after int) (dataflow.Batch[T, int], error) {
		next := min(after+size, len(source))
		return dataflow.Batch[T, int]{Records: source[after:next], Next: next}, nil
	}
}

// runFlow calls a flow's handler as a scheduler would. A service sets it as Job.Handler instead.
func runFlow[T, P any](flow dataflow.Flow[T, P], s *shardjob.Shard) {
	handler, err := flow.Handler()
	if err != nil {
		log.Fatal(err)
	}
	if err := handler(context.Background(), s); err != nil {
		log.Fatal(err)
	}
}

// Each fire processes one batch, and the next fire resumes from the checkpoint.
func Example() {
	flow := dataflow.Flow[string, int]{
		Fetch: newSliceFetch([]string{"a", "b", "c", "d", "e"}, 2),
		Process: func(_ context.Context, _ *shardjob.Shard, records []string) error {
			fmt.Println("processing", records)
			return nil
		},
	}
	shard := &shardjob.Shard{Count: 1}
	for range 2 {
		runFlow(flow, shard)
		fmt.Printf("checkpoint %s\n", shard.Checkpoint())
	}
	// Output:
	// processing [a b]
	// checkpoint 2
	// processing [c d]
	// checkpoint 4
}

// A stream fetches until a batch is empty. This one reads pages that all items share, and keeps the
// records that its item owns.
func Example_stream() {
	accounts := []string{"ada", "bob", "cy", "dee", "eve", "flo", "gus"}
	runFlow(dataflow.Flow[string, int]{
		Stream: true,
		Fetch: func(_ context.Context, s *shardjob.Shard, after int) (dataflow.Batch[string, int], error) {
			batch := dataflow.Batch[string, int]{Next: min(after+2, len(accounts))}
			for _, account := range accounts[after:batch.Next] {
				if s.Owns(account) {
					batch.Records = append(batch.Records, account)
				}
			}
			batch.More = batch.Next < len(accounts) // a page of other items' records is not the end
			return batch, nil
		},
		Process: func(_ context.Context, _ *shardjob.Shard, records []string) error {
			fmt.Println(records)
			return nil
		},
	}, &shardjob.Shard{Item: 0, Count: 2})
	// Output:
	// [ada bob]
	// [eve flo]
	// [gus]
}

// Accounts are processed concurrently, and each account's payments in order.
func Example_orderedByKey() {
	type payment struct {
		account string
		amount  int
	}
	var mu sync.Mutex
	amountsByAccount := map[string][]int{}
	runFlow(dataflow.Flow[payment, int]{
		Stream:  true,
		Workers: 4,
		Key:     func(p payment) string { return p.account },
		Fetch:   newSliceFetch([]payment{{"a", 1}, {"b", 10}, {"a", 2}, {"b", 20}, {"a", 3}}, 4),
		Process: func(_ context.Context, _ *shardjob.Shard, payments []payment) error {
			mu.Lock()
			defer mu.Unlock()
			for _, p := range payments {
				amountsByAccount[p.account] = append(amountsByAccount[p.account], p.amount)
			}
			return nil
		},
	}, &shardjob.Shard{Count: 1})
	fmt.Println(amountsByAccount)
	// Output: map[a:[1 2 3] b:[10 20]]
}

// A pool of workers processes while the next fetch runs.
func Example_highThroughput() {
	var sent atomic.Int64
	shard := &shardjob.Shard{Count: 1}
	runFlow(dataflow.Flow[string, int]{
		Stream:  true,
		Mode:    dataflow.HighThroughput,
		Workers: 32,
		Fetch:   newSliceFetch(slices.Repeat([]string{"receipt"}, 10_000), 500),
		Process: func(_ context.Context, _ *shardjob.Shard, receipts []string) error {
			sent.Add(int64(len(receipts)))
			return nil
		},
	}, shard)
	fmt.Printf("%d sent, checkpoint %s\n", sent.Load(), shard.Checkpoint())
	// Output: 10000 sent, checkpoint 10000
}

// The source tracks progress: Fetch returns the pending records, and Process removes them.
func ExampleNoPosition() {
	pending := []string{"a", "b", "c"}
	runFlow(dataflow.Flow[string, dataflow.NoPosition]{
		Stream: true,
		Fetch: func(context.Context, *shardjob.Shard, dataflow.NoPosition) (dataflow.Batch[string, dataflow.NoPosition], error) {
			return dataflow.Batch[string, dataflow.NoPosition]{Records: pending[:min(2, len(pending))]}, nil
		},
		Process: func(_ context.Context, _ *shardjob.Shard, records []string) error {
			fmt.Println(records)
			pending = pending[len(records):]
			return nil
		},
	}, &shardjob.Shard{Count: 1})
	// Output:
	// [a b]
	// [c]
}

// As a flow's Combine, Lowest starts the items of a new count at the lowest old position.
func ExampleLowest() {
	flow := dataflow.Flow[string, int]{Combine: dataflow.Lowest[int]}
	shard := &shardjob.Shard{Count: 4}
	fmt.Println(flow.Combine(shard, []int{900, 700, 800}))
	fmt.Println(flow.Combine(shard, []int{900, 0, 800})) // item 1 had no checkpoint
	// Output:
	// 700
	// 0
}

// Each fire processes the whole source.
func Example_perFire() {
	flow := dataflow.Flow[string, int]{
		Scope: dataflow.PerFire,
		Fetch: newSliceFetch([]string{"ada", "bob", "cy"}, 2),
		Process: func(_ context.Context, s *shardjob.Shard, accounts []string) error {
			fmt.Println(s.FireTime.Format(time.DateOnly), "settling", accounts)
			return nil
		},
	}
	shard := &shardjob.Shard{Count: 1}
	for day := range 2 {
		shard.FireTime = time.Date(2027, time.March, 1+day, 2, 0, 0, 0, time.UTC)
		runFlow(flow, shard)
	}
	// Output:
	// 2027-03-01 settling [ada bob]
	// 2027-03-01 settling [cy]
	// 2027-03-02 settling [ada bob]
	// 2027-03-02 settling [cy]
}
