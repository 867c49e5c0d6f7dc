package item

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// randomDriver applies random events to an item. Unlike with testDriver, they also occur while a write is in flight.
type randomDriver struct {
	*testDriver
	random *rand.Rand
	specs  []string

	write         *record.Change // in flight
	writeSettings *record.Active // what a guarded write requires
	isResolved    bool           // the store has applied or rejected write
	isApplied     bool

	ended        map[record.Time]bool // the scheduled fires that have a stored result
	startedFires map[record.Time]bool
	lastEnd      record.Time // of the stored runs that started
}

func TestRandomEventsLoseAndRepeatNoRun(t *testing.T) {
	const cron = `"cron":"@every 1s"`
	for name, specs := range map[string][]string{
		"cancel":      {cron + " overlap=cancel"},
		"allow":       {cron + " overlap=allow max-overlap=3"},
		"allow skip":  {cron + `,"misfire":"skip" overlap=allow max-overlap=2`},
		"all overlap": {cron, cron + " overlap=cancel", cron + `,"misfire":"run-all","retry":{"max":1} overlap=allow max-overlap=4`},
		"fixed delay": {`"retry":{"max":1} fixed-delay=1500ms`},
		"continuous":  {"continuous=true"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for seed := range uint64(100) {
				d := &randomDriver{
					testDriver: newTestDriver(t, specs[0]), random: rand.New(rand.NewPCG(seed, 0)), specs: specs,
					ended: map[record.Time]bool{}, startedFires: map[record.Time]bool{},
				}
				d.log, d.env.Limited = &strings.Builder{}, seed%3 == 0
				if d.run(); t.Failed() {
					t.Fatalf("seed %d:\n%s", seed, d.log)
				}
			}
		})
	}
}

func (d *randomDriver) run() {
	d.acquire()
	for i := 0; i < 400 && !d.tb.Failed(); i++ {
		d.applyRandomEvent()
		d.step()
	}
	d.logf("the faults end")
	d.setKey(record.KeyPaused, "")
	modes, lastFault := d.env.Timeline.Modes(), d.now
	for d.now < lastFault.Add(2*defaultMaxRestartDelay) && !d.tb.Failed() {
		d.advanceWrite()
		if len(d.queued) > 0 {
			d.admitQueuedRun(0)
		}
		if len(d.running) > 0 && (!modes.Continuous || d.running[0].cancelled != NoCause) {
			d.finishOldest(AttemptResult{})
		}
		if d.step(); d.write == nil && len(d.queued) == 0 && (len(d.running) == 0 || modes.Continuous) {
			if d.stored.Item.GetEndedThrough() > lastFault.Add(time.Second) || len(d.running) > 0 && d.assigned && d.running[0].cancelled == NoCause {
				d.checkNoFireIsMissing(d.stored.Item.Cursor)
				return
			}
			d.now = max(d.now+1, d.wakeTime)
		}
	}
	d.tb.Errorf("the item makes no progress: %s", record.Encode(&d.stored.Item))
}

func (d *randomDriver) applyRandomEvent() {
	switch event := d.random.IntN(100); {
	case event < 45:
		d.advanceWrite()
	case event < 65:
		d.now += record.Time(d.random.IntN(1200))
	case event < 75 && len(d.queued) > 0:
		d.admitQueuedRun(d.random.IntN(len(d.queued)))
	case event < 85 && len(d.running) > 0:
		status := [...]AttemptStatus{Done, Done, Errored, Yielded, Unstarted}[d.random.IntN(5)]
		index := d.random.IntN(len(d.running))
		d.logf("return %s with status %d", formatRun(d.running[index].Run), status)
		if run := d.running[index]; status == Unstarted && run.Request == "" && run.IsFirstAttempt() {
			delete(d.startedFires, run.Fire)
		}
		d.finishHandler(index, AttemptResult{Status: status})
	case event == 90:
		d.logf("crash")
		d.write = nil
		d.acquire()
	case event == 91, event == 92:
		d.logf("unassign")
		d.assigned = false
	case event == 93:
		d.logf("pause")
		d.setKey(record.KeyPaused, "true")
	case event == 94, event == 95:
		d.logf("resume")
		d.setKey(record.KeyPaused, "")
	case event == 96:
		spec := d.specs[d.random.IntN(len(d.specs))]
		d.logf("deploy %s", spec)
		d.setSpec(spec)
	case event == 97:
		d.logf("stop")
		d.submit(record.Request{Kind: record.KindStop, ID: fmt.Sprint("stop", d.rev)})
	case event == 98:
		d.logf("trigger")
		d.submit(record.Request{Kind: record.KindTrigger, ID: fmt.Sprint("trigger", d.rev), Fire: d.now})
	}
}

func (d *randomDriver) admitQueuedRun(index int) {
	d.machine.Admit(d.queued[index])
	d.queued = slices.Delete(d.queued, index, index+1)
}

// step steps the machine, checks each start, and sends the next write.
func (d *randomDriver) step() {
	d.env.SetRequests(d.requests, d.rev)
	var effects []Effect
	effects, d.wakeTime = d.machine.Step(&d.env, d.now, nil)
	for _, effect := range effects {
		if d.applyEffect(effect); effect.Action == Start && effect.Run.Request == "" {
			d.checkStart(effect.Run)
		}
	}
	if dirty, _ := d.machine.Dirty(); dirty {
		d.write, d.writeSettings, d.isResolved = new(d.machine.Write()), d.env.Active, false
	}
}

func (d *randomDriver) checkStart(r *Run) {
	modes, limit := d.env.Timeline.Modes(), 1
	if r.AllowOverlap {
		limit = max(modes.MaxOverlap, 4*min(len(d.specs)-1, 1)) // a run can be from before a deploy
	}
	others := slices.DeleteFunc(slices.Clone(d.running), func(other *Run) bool { return other == r || other.Request != "" })
	switch {
	case d.ended[r.Fire]:
		d.tb.Errorf("%s starts after its result", formatRun(r.Run))
	case d.startedFires[r.Fire] && r.IsFirstAttempt():
		d.tb.Errorf("%s starts again as a first attempt", formatRun(r.Run))
	case len(others) >= limit && (r.AllowOverlap || slices.ContainsFunc(others, func(other *Run) bool { return !other.AllowOverlap })):
		d.tb.Errorf("%s starts beside %d scheduled runs", formatRun(r.Run), len(others))
	case modes.FixedDelay != 0 && r.IsFirstAttempt() && d.now < d.lastEnd.Add(modes.FixedDelay):
		d.tb.Errorf("%s starts %v after the end of a run", formatRun(r.Run), d.now.Sub(d.lastEnd))
	}
	d.startedFires[r.Fire] = true
}

// advanceWrite resolves the write in flight in the store, or else delivers its response.
func (d *randomDriver) advanceWrite() {
	switch w := d.write; {
	case w == nil:
	case !d.isResolved:
		if d.isResolved, d.isApplied = true, !w.Guarded || d.writeSettings == d.env.Active; d.isApplied {
			d.store(*w)
			d.checkResults(w.Results)
		}
	default:
		d.write = nil
		if d.machine.CompleteWrite(d.isApplied); d.machine.Released() {
			d.logf("released")
			d.acquire()
		}
	}
}

func (d *randomDriver) checkResults(results []record.Result) {
	var inOrderThrough record.Time
	for _, result := range results {
		if result.Started != 0 {
			d.lastEnd = max(d.lastEnd, result.Ended)
		}
		if result.Request != "" {
			continue
		}
		for fire := result.Fire; fire <= max(result.Fire, result.Through); fire = fire.Add(time.Second) {
			if d.ended[fire] {
				d.tb.Errorf("fire %s has a second result", formatTime(fire))
			}
			d.ended[fire] = true
		}
		if !result.OutOfOrder {
			inOrderThrough = max(inOrderThrough, result.Fire)
		}
	}
	for fire := range d.startedFires {
		if d.stored.Item.HasEnded(fire) != d.ended[fire] {
			d.tb.Errorf("HasEnded(%s) is %v, which contradicts the ledger", formatTime(fire), !d.ended[fire])
		}
	}
	d.checkNoFireIsMissing(max(inOrderThrough, d.stored.Item.GetEndedThrough()))
}

// checkNoFireIsMissing requires a result for each fire up to through that is in the schedule or has started.
func (d *randomDriver) checkNoFireIsMissing(through record.Time) {
	fires := slices.Collect(maps.Keys(d.startedFires))
	for fire := d.env.Timeline.Next(midnight); fire != 0 && fire <= through; fire = d.env.Timeline.Next(fire) {
		fires = append(fires, fire)
	}
	for _, fire := range fires {
		if fire <= through && !d.ended[fire] {
			d.tb.Errorf("fire %s has no result", formatTime(fire))
		}
	}
}
