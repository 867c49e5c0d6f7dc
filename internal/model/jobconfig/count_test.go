package jobconfig

import (
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestAYieldThatRepeatsWorkIsDelayedUntilTheTimeout(t *testing.T) {
	t.Parallel()
	editTime := record.At(time.Date(2026, 3, 1, 0, 0, 0, 0, time.UTC))
	active := &record.Active{Counts: []record.ShardEpoch{{Epoch: 1, Shards: 2}, {Epoch: 2, Shards: 3, After: editTime}}}
	for _, test := range []struct {
		progress           CountProgress
		carriesCheckpoints bool
		elapsed, expected  time.Duration
	}{
		{},
		{progress: CountProgress{HasCheckpoint: true}, carriesCheckpoints: true},
		{progress: CountProgress{HasCheckpoint: true}, expected: 24 * time.Hour},
		{progress: CountProgress{HasSuccess: true}, carriesCheckpoints: true, elapsed: time.Hour, expected: 23 * time.Hour},
		{progress: CountProgress{HasSuccess: true, HasCheckpoint: true}, elapsed: 25 * time.Hour},
	} {
		if delay := ComputeYieldDelay(active, test.progress, test.carriesCheckpoints, editTime.Add(test.elapsed)); delay != test.expected {
			t.Errorf("%+v: the delay is %v", test, delay)
		}
	}
}
