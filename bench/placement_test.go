package bench

import (
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/sharding"
)

const zipfJob, zipfItemCount, zipfInstanceCount = "zipf", 1000, 10

// BenchmarkPlacement runs the workload of ./zipfworker on ten processes under each strategy. It prints a row for each
// phase: after the start, with no change, and after the heaviest items have traded places with light ones. The load
// strategy makes its last moves about 150 s after a change, so it needs a -length of at least 50 s.
func BenchmarkPlacement(b *testing.B) {
	fmt.Println("| strategy | phase | busiest instance over the mean, % | items moved, % |")
	for _, strategy := range []string{sharding.Balanced, sharding.Load} {
		b.Run(strategy, func(b *testing.B) {
			d := startZipfDeployment(b, strategy)
			printPhase := func(phase string, duration time.Duration) {
				excess, moveCount := d.measurePhase(duration)
				fmt.Printf("| %s | %s | %.1f | %.1f |\n", strategy, phase, 100*excess, 100*float64(moveCount)/zipfItemCount)
			}
			printPhase("start", 3**length)
			printPhase("steady", *length)
			for _, w := range d.workers {
				w.Signal(syscall.SIGUSR1)
			}
			printPhase("hot spot shifted", 3**length)
			b.ReportMetric(0, "ns/op")
		})
	}
}

// zipfDeployment is the processes of one strategy.
type zipfDeployment struct {
	b       *testing.B
	admin   *admin.Client
	workers []*testbed.Process
	holders []string // of each item, when it last had one
}

// startZipfDeployment returns once every process holds items, and no item is moving.
func startZipfDeployment(b *testing.B, strategy string) *zipfDeployment {
	d, etcd := &zipfDeployment{b: b, holders: make([]string, zipfItemCount)}, startEtcd(b)
	var err error
	d.admin, err = admin.New(admin.Config{Etcd: testbed.NewClient(b, etcd.endpoints...), Namespace: "bench"})
	requireNoError(b, err)
	program := testbed.BuildProgram(b, "./zipfworker")
	for range zipfInstanceCount {
		cmd := exec.Command(program, "-endpoint", etcd.endpoints[0], "-strategy", strategy, "-items", strconv.Itoa(zipfItemCount))
		d.workers = append(d.workers, testbed.StartProcess(b, cmd))
	}
	testbed.WaitUntilNoError(b, "the items to be distributed", func() error {
		items, err := d.admin.Items(b.Context(), zipfJob)
		holders := map[string]bool{}
		for _, item := range items {
			if holders[item.Holder] = true; item.Holder == "" || item.Holder != item.Assigned {
				return fmt.Errorf("item %d is moving", item.Item)
			}
		}
		if err == nil && len(holders) < zipfInstanceCount {
			err = fmt.Errorf("only %d instances hold items", len(holders))
		}
		return err
	})
	d.countMoves()
	return d
}

// measurePhase counts the moves during duration. excess is the fraction by which the busiest process's handler time
// exceeds the mean in the last half of -length. No assignment is better than the mean.
func (d *zipfDeployment) measurePhase(duration time.Duration) (excess float64, moveCount int) {
	sampleMoves := func(duration time.Duration) {
		for range duration / time.Second {
			// The handlers have returned late in each second, so the samples have whole fires.
			time.Sleep(time.Until(time.Now().Add(150 * time.Millisecond).Truncate(time.Second).Add(900 * time.Millisecond)))
			moveCount += d.countMoves()
		}
	}
	sampleMoves(duration - *length/2)
	before := d.readBusyTimes()
	sampleMoves(*length / 2)
	busyTimes, total := d.readBusyTimes(), 0.0
	for i := range busyTimes {
		busyTimes[i] -= before[i]
		total += busyTimes[i]
	}
	return slices.Max(busyTimes)/(total/zipfInstanceCount) - 1, moveCount
}

// countMoves returns the number of items whose holder has changed since its last call.
func (d *zipfDeployment) countMoves() (moveCount int) {
	items, err := d.admin.Items(d.b.Context(), zipfJob)
	requireNoError(d.b, err)
	for _, item := range items {
		if item.Holder != "" && item.Holder != d.holders[item.Item] {
			d.holders[item.Item] = item.Holder
			moveCount++
		}
	}
	return moveCount
}

// readBusyTimes returns the last number that each process has printed.
func (d *zipfDeployment) readBusyTimes() (busyTimes []float64) {
	for _, w := range d.workers {
		lines := strings.Split(w.Stdout(), "\n") // the last one is empty or incomplete
		busyTime, err := strconv.ParseFloat(lines[max(len(lines)-2, 0)], 64)
		requireNoError(d.b, err)
		busyTimes = append(busyTimes, busyTime)
	}
	return busyTimes
}
