package sharding

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

func newNumberedInstances(n int) []Instance {
	instances := make([]Instance, n)
	for i := range instances {
		instances[i] = Instance{ID: fmt.Sprintf("i%03d", i), Weight: 1, Labels: map[string]string{"rack": fmt.Sprint(i % 3)}}
	}
	return instances
}

func newUniformJobs(n, count int) []Job {
	jobs := make([]Job, n)
	for i := range jobs {
		jobs[i] = Job{Name: fmt.Sprint("job", i), Count: count}
	}
	return jobs
}

type move struct{ from, to string }

// applyAssignment assigns jobs, stores the result in Current and returns the moves.
func applyAssignment(jobs []Job) (moves []move) {
	for i, a := range Assign(jobs, nil) {
		for item, id := range a.Owners {
			if from := jobs[i].getCurrentOwner(item); from != id {
				moves = append(moves, move{from, id})
			}
		}
		jobs[i].Current = a.Owners
	}
	return moves
}

func applyAssignmentOn(jobs []Job, instances []Instance) []move {
	for i := range jobs {
		jobs[i].Instances = instances
	}
	return applyAssignment(jobs)
}

func getLoads(jobs ...Job) map[string]int {
	load := map[string]int{}
	for _, job := range jobs {
		for _, id := range job.Current {
			load[id]++
		}
	}
	return load
}

// checkEvenLoad checks that instances of equal weight are within one item of each other.
func checkEvenLoad(t *testing.T, instances []Instance, jobs ...Job) {
	t.Helper()
	load, least, most := getLoads(jobs...), math.MaxInt, 0
	for _, instance := range instances {
		least, most = min(least, load[instance.ID]), max(most, load[instance.ID])
	}
	if most-least > 1 {
		t.Fatalf("uneven loads %v", load)
	}
}

func TestFourthInstanceTakesThreeOfTwelve(t *testing.T) {
	t.Parallel()
	jobs := newUniformJobs(1, 12)
	applyAssignmentOn(jobs, newLetterInstances("abc"))
	if got, want := applyAssignmentOn(jobs, newLetterInstances("abcd")), []move{{"a", "d"}, {"b", "d"}, {"c", "d"}}; !slices.Equal(got, want) {
		t.Errorf("on joining: moves %v, want %v", got, want)
	}
	if got, want := applyAssignmentOn(jobs, newLetterInstances("acd")), []move{{"b", "a"}, {"b", "c"}, {"b", "d"}}; !slices.Equal(got, want) {
		t.Errorf("on leaving: moves %v, want %v", got, want)
	}
}

func TestWeights(t *testing.T) {
	t.Parallel()
	instances := []Instance{{ID: "a", Weight: -1}, {ID: "b", Weight: 2}, {ID: "c", Weight: 3}}
	for _, jobs := range [][]Job{newUniformJobs(1, 600), newUniformJobs(600, 1), newUniformJobs(120, 5)} {
		applyAssignmentOn(jobs, instances)
		if got := getLoads(jobs...); !maps.Equal(got, map[string]int{"a": 100, "b": 200, "c": 300}) {
			t.Errorf("%d jobs: loads %v", len(jobs), got)
		}
	}
	jobs := newUniformJobs(1, 4)
	applyAssignmentOn(jobs, []Instance{{ID: "a", Weight: math.MaxInt}, {ID: "b", Weight: math.MaxInt}})
	if got := formatOwners(jobs[0].Current); got != "aabb" {
		t.Errorf("with huge weights: %s", got)
	}
}

func TestBalancedAccountsForOtherStrategies(t *testing.T) {
	t.Parallel()
	jobs := newUniformJobs(9, 1)
	jobs[7].Placement.Strategy = Average
	jobs[8].Placement.Static = map[int]string{0: "a"}
	applyAssignmentOn(jobs, newLetterInstances("abc"))
	checkEvenLoad(t, newLetterInstances("abc"), jobs...)
}

func TestSingleItemJobsMoveOnlyOnJoinAndLeave(t *testing.T) {
	t.Parallel()
	jobs, instances := newUniformJobs(1000, 1), newNumberedInstances(12)
	applyAssignmentOn(jobs, instances[:1])
	for n := 2; n <= len(instances); n++ {
		if moves := applyAssignmentOn(jobs, instances[:n]); len(moves) != len(jobs)/n {
			t.Fatalf("instance %d joins: %d moves, want %d", n, len(moves), len(jobs)/n)
		}
		checkEvenLoad(t, instances[:n], jobs...)
	}
	for ; len(instances) > 1; instances = instances[1:] {
		held := getLoads(jobs...)[instances[0].ID]
		if moves := applyAssignmentOn(jobs, instances[1:]); len(moves) != held {
			t.Fatalf("the holder of %d items leaves: %d moves", held, len(moves))
		}
		checkEvenLoad(t, instances[1:], jobs...)
	}
}

// getMinMoves tries every placement that is even within each job and across jobs.
func getMinMoves(jobs []Job, instances []Instance, total []int) int {
	if len(jobs) == 0 {
		if slices.Max(total)-slices.Min(total) > 1 {
			return math.MaxInt32
		}
		return 0
	}
	best, held := math.MaxInt32, getLoads(jobs[0])
	for extras := range 1 << len(instances) {
		next, items, moves := slices.Clone(total), 0, 0
		for i, instance := range instances {
			n := jobs[0].Count/len(instances) + extras>>i&1
			next[i], items, moves = next[i]+n, items+n, moves+max(n-held[instance.ID], 0)
		}
		if items == jobs[0].Count {
			best = min(best, moves+getMinMoves(jobs[1:], instances, next))
		}
	}
	return best
}

func TestMoveCountIsMinimal(t *testing.T) {
	t.Parallel()
	for seed := range uint64(600) {
		r := rand.New(rand.NewPCG(1, seed))
		jobs := newUniformJobs(1+r.IntN(5), 0)
		for i := range jobs {
			jobs[i].Count = 1 + r.IntN(9)
		}
		all := newNumberedInstances(5)
		applyAssignmentOn(jobs, all[:4])
		for _, instances := range [][]Instance{all[1:4], all[1:], all[2:], all[3:], all[2:]} {
			want := getMinMoves(jobs, instances, make([]int, len(instances)))
			if moves := applyAssignmentOn(jobs, instances); len(moves) != want {
				t.Fatalf("seed %d, %d instances: moves %v, but %d are enough", seed, len(instances), moves, want)
			}
			checkEvenLoad(t, instances, jobs...)
		}
	}
}

func TestEqualInstancesStayEvenThroughChurn(t *testing.T) {
	t.Parallel()
	for seed := range uint64(40) {
		r := rand.New(rand.NewPCG(2, seed))
		jobs := newUniformJobs(1+r.IntN(40), 1)
		for range 10 {
			for range 5 {
				jobs[r.IntN(len(jobs))].Count = 1 + r.IntN(30)
			}
			instances := randomSubset(r, newNumberedInstances(12))
			applyAssignmentOn(jobs, instances)
			checkEvenLoad(t, instances, jobs...)
			for _, job := range jobs {
				checkEvenLoad(t, instances, job)
			}
		}
	}
}

func randomSubset(r *rand.Rand, instances []Instance) []Instance {
	return slices.DeleteFunc(slices.Clone(instances), func(Instance) bool { return r.IntN(4) == 0 })
}

// randomJobs mixes weights, sets of instances, selectors, pins and strategies, from any Current.
func randomJobs(r *rand.Rand) []Job {
	all := newNumberedInstances(1 + r.IntN(9))
	for i := range all {
		all[i].Weight = 1 + r.IntN(4)
	}
	sets := [][]Instance{all, randomSubset(r, all), randomSubset(r, all)}
	jobs := newUniformJobs(1+r.IntN(25), 0)
	for i := range jobs {
		job := &jobs[i]
		job.Count, job.Instances = 1+r.IntN(1+r.IntN(20)), sets[r.IntN(len(sets))]
		for range r.IntN(job.Count + 3) {
			job.Current = append(job.Current, fmt.Sprintf("i%03d", r.IntN(len(all)+1)))
		}
		switch r.IntN(8) {
		case 0:
			job.Placement.Selector = "rack!=1"
		case 1:
			job.Placement.Strategy = []string{Average, Odevity, RoundRobin, Rotate}[r.IntN(4)]
		case 2:
			job.Placement.Static = map[int]string{0: "i000", r.IntN(job.Count): all[r.IntN(len(all))].ID}
		}
	}
	return jobs
}

func TestResultIgnoresOrderAndSharing(t *testing.T) {
	t.Parallel()
	for seed := range uint64(300) {
		r := rand.New(rand.NewPCG(3, seed))
		jobs := randomJobs(r)
		want, order := Assign(jobs, nil), r.Perm(len(jobs))
		shuffled := make([]Job, len(jobs))
		for i, from := range order {
			shuffled[i] = jobs[from]
			shuffled[i].Instances = slices.Clone(jobs[from].Instances)
		}
		for i, got := range Assign(shuffled, nil) {
			if !reflect.DeepEqual(got, want[order[i]]) {
				t.Fatalf("seed %d, %s: %v, but in another order %v", seed, shuffled[i].Name, want[order[i]], got)
			}
		}
	}
}

func TestResultIsABalancedFixedPoint(t *testing.T) {
	t.Parallel()
	for seed := range uint64(500) {
		jobs := randomJobs(rand.New(rand.NewPCG(4, seed)))
		applyAssignment(jobs)
		if moves := applyAssignment(jobs); len(moves) > 0 {
			t.Fatalf("seed %d: a second pass moves %v", seed, moves)
		}
		total := getLoads(slices.DeleteFunc(slices.Clone(jobs), func(job Job) bool {
			return job.Placement.Strategy == Rotate && job.Count == 1
		})...)
		for _, job := range jobs {
			if err := checkBalance(job, total); err != nil {
				t.Fatalf("seed %d, %s: %v", seed, job.Name, err)
			}
		}
	}
}

// checkBalance checks that each instance is within one item of its exact part of a job with the
// default placement, and that no move that keeps it so would even out the total loads.
func checkBalance(job Job, total map[string]int) error {
	if !reflect.DeepEqual(job.Placement, Placement{}) || len(job.Instances) == 0 {
		return nil
	}
	weight, load, placed := 0, getLoads(job), 0
	for _, instance := range job.Instances {
		weight, placed = weight+instance.Weight, placed+load[instance.ID]
	}
	if placed != job.Count {
		return fmt.Errorf("%d of %d items are placed", placed, job.Count)
	}
	excess := func(i Instance) int { return load[i.ID]*weight - job.Count*i.Weight }
	for _, a := range job.Instances {
		if max(excess(a), -excess(a)) >= weight {
			return fmt.Errorf("%s has %d of %d items with weight %d of %d", a.ID, load[a.ID], job.Count, a.Weight, weight)
		}
		for _, b := range job.Instances {
			if excess(a) > 0 && excess(b) < 0 && (2*total[b.ID]+1)*a.Weight < (2*total[a.ID]-1)*b.Weight {
				return fmt.Errorf("a move from %s to %s would even out %v", a.ID, b.ID, total)
			}
		}
	}
	return nil
}

func BenchmarkAssign(b *testing.B) {
	for _, size := range [][2]int{{10_000, 10}, {10_000, 100}, {100_000, 100}} {
		b.Run(fmt.Sprintf("%d-on-%d", size[0], size[1]), func(b *testing.B) { benchmarkAssign(b, size[0], size[1]) })
	}
}

func benchmarkAssign(b *testing.B, items, instances int) {
	equal, mixed := newNumberedInstances(instances), newNumberedInstances(instances)
	for i := range mixed {
		mixed[i].Weight = 1 + i%4
	}
	for _, count := range []int{10_000, 100, 1} {
		for _, c := range []struct {
			name          string
			before, after []Instance
			selectors     []string
		}{
			{"fresh", nil, equal, []string{""}},
			{"steady", equal, equal, []string{""}},
			{"join", equal[1:], equal, []string{""}},
			{"leave", equal, equal[1:], []string{""}},
			{"double", equal[instances/2:], equal, []string{""}},
			{"mixed-join", mixed[1:], mixed, []string{"", "rack=0", "rack!=1"}},
		} {
			b.Run(fmt.Sprintf("%dx%d/%s", items/count, count, c.name), func(b *testing.B) {
				jobs := newUniformJobs(items/count, count)
				for i := range jobs {
					jobs[i].Placement.Selector = c.selectors[i%len(c.selectors)]
				}
				applyAssignmentOn(jobs, c.before)
				for i := range jobs {
					jobs[i].Instances = c.after
				}
				b.ReportAllocs()
				for b.Loop() {
					Assign(jobs, nil)
				}
			})
		}
	}
}
