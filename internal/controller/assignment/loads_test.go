package assignment

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/sharding"
)

var seedCount = flag.Uint64("seeds", 1, "the number of random workloads for each Zipf exponent")

// zipfWorkload drives a loadTracker with 1,000 items on 10 instances. Each sample is within 20% of its item's load.
type zipfWorkload struct {
	random  *rand.Rand
	tracker loadTracker
	input   sharding.Job
	loads   []float64
	round   int64
}

func newZipfWorkload(seed uint64, exponent float64) *zipfWorkload {
	w := &zipfWorkload{random: rand.New(rand.NewPCG(seed, 0)), input: sharding.Job{Name: "zipf", Count: 1000, Placement: sharding.Placement{Strategy: sharding.Load}}}
	for i := range 10 {
		w.input.Instances = append(w.input.Instances, sharding.Instance{ID: fmt.Sprint("i", i)})
	}
	for _, rank := range w.random.Perm(w.input.Count) {
		w.loads = append(w.loads, math.Pow(float64(rank+1), -exponent))
	}
	w.input.Current = sharding.Assign([]sharding.Job{w.input}, nil)[0].Owners
	return w
}

// runRounds returns the number of moves.
func (w *zipfWorkload) runRounds(count int) (moveCount int) {
	active := &record.Active{Counts: []record.ShardEpoch{{Epoch: 1, Shards: w.input.Count}}, Placement: record.Placement(w.input.Placement)}
	for range count {
		w.round++
		now := time.Unix(5*w.round, 0)
		job := &registry.Job{Name: w.input.Name, Active: active, Assignment: &record.Assignment{}}
		job.Assignment.SetOwners(w.input.Current)
		samples := map[string][]record.JobLoads{}
		for holder, items := range job.Assignment.Items.All {
			loads := record.JobLoads{Job: job.Name, Epoch: 1, Reported: true, Items: items, Windows: slices.Repeat([]int64{w.round}, len(items))}
			for _, item := range items {
				loads.Loads = append(loads.Loads, float32(w.loads[item]*(0.8+0.4*w.random.Float64())))
			}
			samples[holder] = []record.JobLoads{loads}
		}
		w.tracker.setJobs([]*registry.Job{job})
		w.tracker.startRound(samples, now)
		for item, owner := range w.tracker.assign([]sharding.Job{w.input}, nil, true, now)[0].Owners {
			if owner != w.input.Current[item] {
				w.input.Current[item], moveCount = owner, moveCount+1
			}
		}
	}
	return moveCount
}

// getImbalance returns the busiest instance's load, as a multiple of a lower bound for any assignment.
func (w *zipfWorkload) getImbalance() float64 {
	byInstance := map[string]float64{}
	var total, busiest float64
	for item, owner := range w.input.Current {
		byInstance[owner] += w.loads[item]
		total, busiest = total+w.loads[item], max(busiest, byInstance[owner])
	}
	return busiest / max(total/10, slices.Max(w.loads))
}

func TestANoisyZipfWorkloadBalancesStaysAndFollowsAHotSpot(t *testing.T) {
	for _, exponent := range []float64{0.8, 1} {
		for seed := range *seedCount {
			w := newZipfWorkload(seed, exponent)
			w.runRounds(60)
			imbalance, steadyMoves := w.getImbalance(), w.runRounds(120)

			hottest, other := slices.Index(w.loads, 1), w.random.IntN(len(w.loads))
			w.loads[hottest], w.loads[other] = w.loads[other], w.loads[hottest]
			shiftMoves := w.runRounds(60)
			if max(imbalance, w.getImbalance()) > 1.1 || steadyMoves > 0 || shiftMoves >= 50 {
				t.Errorf("exponent %v, seed %d: imbalance %.3f, then %d moves; after a shift, %d moves and imbalance %.3f; want at most 1.1, 0, 49 and 1.1",
					exponent, seed, imbalance, steadyMoves, shiftMoves, w.getImbalance())
			}
		}
	}
}

func TestLoadEstimate(t *testing.T) {
	for name, test := range map[string]struct {
		samples []float64
		want    float64
	}{
		"noise is averaged":                   {[]float64{8, 12, 9, 11}, 10},
		"a spike is clamped":                  {[]float64{10, 10, 10, 1000}, 12.5},
		"a rise replaces the estimate":        {[]float64{10, 10, 50, 90, 110}, 100},
		"a fall replaces the estimate":        {[]float64{100, 100, 10, 1, 3}, 2},
		"a rise from zero is a shift":         {[]float64{0, 0, 5, 5, 5}, 5},
		"outliers on both sides are no shift": {[]float64{8, 100, 0, 100}, 12.5},
	} {
		var estimate loadEstimate
		for _, sample := range test.samples {
			estimate.addSample(sample)
		}
		if math.Abs(estimate.load-test.want) > 1e-9 {
			t.Errorf("%s: samples %v give %v, want %v", name, test.samples, estimate.load, test.want)
		}
	}
}

func TestRecurringBurstsCountTowardALoadEstimate(t *testing.T) {
	for _, period := range [][]float64{{0, 100}, {0, 0, 0, 0, 100}, {1, 1, 1, 1, 100}, {1, 1, 1, 1, 1, 1, 1, 1, 100, 100}} {
		var estimate loadEstimate
		var mean float64
		for _, sample := range period {
			mean += sample / float64(len(period))
		}
		for index, sample := range slices.Repeat(period, 100) {
			if estimate.addSample(sample); index >= 5*smoothingSamples && math.Abs(estimate.load-mean) > mean/5 {
				t.Errorf("sample %d of the period %v gives %v, expected within 20%% of %v", index, period, estimate.load, mean)
				break
			}
		}
		for range 2 * smoothingSamples {
			estimate.addSample(1)
		}
		if math.Abs(estimate.load-1) > 1e-9 {
			t.Errorf("a constant load of 1 after the period %v gives %v", period, estimate.load)
		}
	}
}
