package sharding_test

import (
	"fmt"

	"github.com/shardjob/shardjob/sharding"
)

func ExampleAssign() {
	job := sharding.Job{
		Name:      "invoices",
		Count:     6,
		Instances: []sharding.Instance{{ID: "a"}, {ID: "b"}, {ID: "c"}},
		Current:   []string{"a", "a", "a", "b", "b", "b"}, // c has just joined
	}
	fmt.Println(sharding.Assign([]sharding.Job{job}, nil)[0].Owners)
	// Output: [a a c b b c]
}

func ExampleStrategy() {
	strategies := map[string]sharding.Strategy{
		"striped": func(job sharding.Job) []string {
			owners := make([]string, job.Count)
			for item := range owners {
				owners[item] = job.Instances[item%len(job.Instances)].ID
			}
			return owners
		},
	}
	job := sharding.Job{
		Name:      "invoices",
		Count:     5,
		Placement: sharding.Placement{Strategy: "striped"},
		Instances: []sharding.Instance{{ID: "a"}, {ID: "b"}},
	}
	fmt.Println(sharding.Assign([]sharding.Job{job}, strategies)[0].Owners)
	// Output: [a b a b a]
}
