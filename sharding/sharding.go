// Package sharding decides which instance should have each item of each job. Everything in it is
// a pure function: the same input gives the same result on every machine.
package sharding

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// The built-in strategies. All but Balanced and Load ignore weights and where items are now.
const (
	// Balanced spreads items by weight, within each job and across jobs, and moves few of them.
	Balanced = "balanced"
	// Load spreads the items' loads by weight, across all jobs that use it. It moves items only past
	// [Job.Threshold]. While no load is known, it is Balanced.
	Load = "load"
	// Average assigns equal blocks of consecutive items, and the remainder to the first instances. It is
	// ElasticJob's AVG_ALLOCATION.
	Average = "average"
	// Odevity is Average with the instances reversed if the hash of the job's name is even. It is
	// ElasticJob's ODEVITY.
	Odevity = "odevity"
	// RoundRobin is Average with the instances rotated by the hash of the job's name. It is
	// ElasticJob's ROUND_ROBIN.
	RoundRobin = "round-robin"
	// Rotate passes a job's only item to the next instance after each run. It replaces ElasticJob's
	// SINGLE_SHARDING_BALANCE.
	Rotate = "rotate"
)

// Builtin reports whether name is a built-in strategy or empty.
func Builtin(name string) bool {
	return slices.Contains([]string{"", Balanced, Load, Average, Odevity, RoundRobin, Rotate}, name)
}

// Instance is a running scheduler that can be given items.
type Instance struct {
	// ID and Host are the scheduler's instance id and host name.
	ID, Host string
	// Weight is the instance's capacity relative to the others. Zero or less counts as 1.
	Weight int
	// Labels are matched by a Placement's Selector.
	Labels map[string]string
}

// Placement says where a job's items may run. The zero value balances them over all instances.
type Placement struct {
	// Strategy names a built-in strategy or one of your own. Empty means Balanced.
	Strategy string `json:"strategy,omitzero"`
	// Selector limits the job to instances whose labels match, as in Kubernetes:
	// "zone=eu,tier!=batch,gpu,!spot,env in (a,b)". Empty matches every instance.
	Selector string `json:"selector,omitzero"`
	// Static pins items to an instance id or a host name, among the instances that match Selector. A pinned item
	// stays unassigned while no such instance is live. Strategy places the other items.
	Static map[int]string `json:"static,omitzero"`
}

var strategyName = regexp.MustCompile(`^[A-Za-z0-9._-]{1,128}$`)

// Validate reports what is wrong with p for a job of count items.
func (p Placement) Validate(count int) error {
	if p.Strategy != "" && !strategyName.MatchString(p.Strategy) {
		return fmt.Errorf(`strategy %.60q is not a name; use up to 128 letters, digits, ".", "_" and "-"`, p.Strategy)
	}
	if canonical := getCanonicalName(p.Strategy); canonical != p.Strategy {
		return fmt.Errorf("strategy %q is spelled %q here", p.Strategy, canonical)
	}
	if p.Strategy == Rotate && count != 1 {
		return newRotateCountError(count)
	}
	if _, err := parseSelector(p.Selector); err != nil {
		return err
	}
	for _, item := range slices.Sorted(maps.Keys(p.Static)) {
		if item < 0 || item >= count {
			return fmt.Errorf("static item %d does not exist; the items are 0 to %d", item, count-1)
		}
		if strings.TrimSpace(p.Static[item]) == "" {
			return fmt.Errorf("static item %d has an empty value; name an instance id or a host", item)
		}
	}
	return nil
}

// getCanonicalName returns the built-in strategy of which name is another spelling, or else name. Such a name would
// be taken for a custom strategy, and the job would be placed by the fallback.
func getCanonicalName(name string) string {
	switch normalized := strings.ReplaceAll(strings.ToLower(name), "_", "-"); {
	case Builtin(normalized):
		return normalized
	case normalized == "avg-allocation":
		return Average
	case normalized == "single-sharding-balance":
		return Rotate
	default:
		return name
	}
}

func newRotateCountError(count int) error {
	return fmt.Errorf("strategy %q needs a job of 1 item, not %d", Rotate, count)
}

// Job is a strategy's input. Its slices and maps are shared: never modify them.
type Job struct {
	// Name is unique among the jobs.
	Name string
	// Count is the number of items.
	Count int
	// Placement is the job's own setting.
	Placement Placement
	// Instances are live, enabled and have the job, sorted by ID. Assign is fastest when jobs
	// with the same instances share one slice.
	Instances []Instance
	// Current is each item's instance id now. It may be shorter or longer than Count, and may
	// name instances that are gone.
	Current []string
	// Loads is each item's load, for Load. An item whose load is negative or missing counts as the mean of the others.
	Loads []float64
	// Frozen marks the items that Load must leave with their current instance, as long as that is eligible.
	Frozen []bool
	// Threshold is the fraction by which the busiest instance must exceed what moves can achieve before Load moves any
	// item. Among jobs with the same instances, the lowest applies. Zero: 0.07.
	Threshold float64
}

// Strategy is a custom placement. It returns an instance id, or "" for unassigned, for each of the job's items. It
// sees only the instances that match the selector, and there is at least one.
type Strategy func(job Job) []string

// Assignment is where one job's items should be.
type Assignment struct {
	// Owners is each item's instance id, or "" if the item is unassigned.
	Owners []string
	// Rotation is set for Rotate. It lists the instances in rotation order, starting with the owner; the holders
	// themselves hand the item over.
	Rotation []string
	// Problem is one sentence for operators if items are unassigned or the strategy failed.
	Problem string
}
