package sharding

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// newZipfJob returns a job of 1,000 items with Zipf loads in random order, as Balanced places it on instances of the
// given weights.
func newZipfJob(random *rand.Rand, exponent float64, weights []int) Job {
	job := Job{Name: "zipf", Count: 1000, Placement: Placement{Strategy: Load}}
	for i, weight := range weights {
		job.Instances = append(job.Instances, Instance{ID: fmt.Sprint("i", i), Weight: weight})
	}
	job.Current = Assign([]Job{job}, nil)[0].Owners
	for _, rank := range random.Perm(job.Count) {
		job.Loads = append(job.Loads, math.Pow(float64(rank+1), -exponent))
	}
	return job
}

// getImbalance returns the busiest instance's load per weight, as a multiple of a lower bound for any assignment.
func getImbalance(job Job) float64 {
	loads := map[string]float64{}
	var totalLoad, totalWeight, maxWeight, busiest float64
	for item, owner := range job.Current {
		loads[owner] += job.Loads[item]
		totalLoad += job.Loads[item]
	}
	for _, instance := range job.Instances {
		weight := float64(max(instance.Weight, 1))
		totalWeight, maxWeight, busiest = totalWeight+weight, max(maxWeight, weight), max(busiest, loads[instance.ID]/weight)
	}
	return busiest / max(totalLoad/totalWeight, slices.Max(job.Loads)/maxWeight)
}

func countChangedOwners(before, after []string) (count int) {
	for item := range before {
		if before[item] != after[item] {
			count++
		}
	}
	return count
}

// assignUntilStable feeds Assign's result back until it is a fixed point, and returns the number of moves.
func assignUntilStable(t *testing.T, job *Job) (moveCount int) {
	t.Helper()
	for range 20 {
		owners := Assign([]Job{*job}, nil)[0].Owners
		changed := countChangedOwners(job.Current, owners)
		if changed == 0 {
			return moveCount
		}
		job.Current, moveCount = owners, moveCount+changed
	}
	t.Fatal("Assign reached no fixed point in 20 calls")
	return 0
}

func TestLoadBalancesZipfItemsAndFollowsAHotSpot(t *testing.T) {
	for _, weights := range [][]int{slices.Repeat([]int{1}, 10), {1, 1, 1, 1, 1, 1, 2, 2, 3, 4}} {
		for _, exponent := range []float64{0.5, 0.8, 0.9, 1, 1.2} {
			worstImbalance, mostMoves := 0.0, 0
			for seed := range uint64(5) {
				random := rand.New(rand.NewPCG(seed, 0))
				job := newZipfJob(random, exponent, weights)
				assignUntilStable(t, &job)
				worstImbalance = max(worstImbalance, getImbalance(job))

				hottest, other := slices.Index(job.Loads, 1), random.IntN(job.Count)
				job.Loads[hottest], job.Loads[other] = job.Loads[other], job.Loads[hottest]
				mostMoves = max(mostMoves, assignUntilStable(t, &job))
				worstImbalance = max(worstImbalance, getImbalance(job))
			}
			t.Logf("weights %v, exponent %v: imbalance %.3f, %d moves after a shift", weights, exponent, worstImbalance, mostMoves)
			if worstImbalance > 1.1 || mostMoves >= 50 {
				t.Error("want an imbalance of at most 1.1, and under 50 moves")
			}
		}
	}
}

func TestLoadPlacement(t *testing.T) {
	ab := []Instance{{ID: "a"}, {ID: "b"}}
	for name, test := range map[string]struct {
		job  Job
		want string
	}{
		"without loads it is balanced":       {Job{Count: 4, Instances: ab, Current: []string{"a", "a", "a", "a"}}, "[a a b b]"},
		"zero loads are balanced":            {Job{Instances: ab, Loads: []float64{0, 0}}, "[a b]"},
		"unowned items go heaviest first":    {Job{Instances: ab, Loads: []float64{1, 1, 1, 3}}, "[b b b a]"},
		"an unknown load counts as the mean": {Job{Instances: ab, Loads: []float64{2, -1, math.NaN(), 2}}, "[a b a b]"},
		"an infinite load is capped":         {Job{Instances: ab, Loads: []float64{math.Inf(1), 1, 1}}, "[a b b]"},
		"a small imbalance moves nothing":    {Job{Instances: ab, Loads: []float64{100, 5, 95}, Current: []string{"a", "a", "b"}}, "[a a b]"},
		"a swap resolves what no move can":   {Job{Instances: ab, Loads: []float64{5, 5, 3, 3}, Current: []string{"a", "a", "b", "b"}}, "[b a a b]"},
		"a frozen item stays":                {Job{Instances: ab, Loads: []float64{1, 1}, Current: []string{"a", "a"}, Frozen: []bool{true}}, "[a b]"},
		"a frozen item fails over":           {Job{Instances: ab, Loads: []float64{1, 1}, Current: []string{"a", "gone"}, Frozen: []bool{true, true}}, "[a b]"},
		"a pinned item counts and stays": {Job{Instances: ab, Loads: []float64{1, 1, 2}, Current: []string{"a", "a", "b"},
			Placement: Placement{Static: map[int]string{2: "a"}}}, "[b b a]"},
		"the selector applies": {Job{Instances: []Instance{{ID: "a"}, {ID: "b", Labels: map[string]string{"gpu": ""}}}, Loads: []float64{1, 1},
			Current: []string{"a", "b"}, Placement: Placement{Selector: "gpu"}}, "[b b]"},
	} {
		test.job.Count, test.job.Placement.Strategy = max(test.job.Count, len(test.job.Loads)), Load
		if got := fmt.Sprint(Assign([]Job{test.job}, nil)[0].Owners); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

func TestLoadBalancesAcrossJobs(t *testing.T) {
	var jobs []Job
	for i, load := range []float64{3, 1, 1, 1} {
		jobs = append(jobs, Job{Name: fmt.Sprint(i), Count: 1, Placement: Placement{Strategy: Load},
			Instances: []Instance{{ID: "a"}, {ID: "b"}}, Current: []string{"a"}, Loads: []float64{load}})
	}
	var got []string
	for _, assignment := range Assign(jobs, nil) {
		got = append(got, assignment.Owners...)
	}
	if want := []string{"b", "a", "a", "a"}; !slices.Equal(got, want) {
		t.Errorf("got owners %v, want %v", got, want)
	}
}

func TestLoadMovesNoMoreThanItsBudgetInOneCall(t *testing.T) {
	job := newZipfJob(rand.New(rand.NewPCG(1, 0)), 0, []int{1, 1})
	job.Current = slices.Repeat([]string{"i0"}, job.Count)
	if got := countChangedOwners(job.Current, Assign([]Job{job}, nil)[0].Owners); got != 40 {
		t.Errorf("one call moved %d items, want 40", got)
	}
}

func BenchmarkAssignByLoad(b *testing.B) {
	job := Job{Name: "zipf", Count: 100_000, Placement: Placement{Strategy: Load}}
	for i := range 100 {
		job.Instances = append(job.Instances, Instance{ID: fmt.Sprint("i", i)})
	}
	job.Current = Assign([]Job{job}, nil)[0].Owners
	for item := range job.Count {
		job.Loads = append(job.Loads, math.Pow(float64(item+1), -0.5))
	}
	for b.Loop() {
		Assign([]Job{job}, nil)
	}
}
