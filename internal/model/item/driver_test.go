package item

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
)

var midnight = record.At(time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC))

// testDriver holds item 0 of a job on a synchronous store, and logs each event.
type testDriver struct {
	tb  testing.TB
	log *strings.Builder // nil disables logging
	now record.Time
	rev int64

	keys                   map[string]string
	requests               []*record.Request
	stored                 Stored
	maxWriteBytes          int // as JSON; set if measureWrites is
	measureWrites          bool
	rejectNextGuardedWrite bool

	env         Env
	assigned    bool
	requestsLag bool // the cache shows no requests
	machine     *Machine
	wakeTime    record.Time
	running     []*Run
	started     map[*Run]record.Time
	queued      []*Run
	// immediateResult, if set, is what each handler returns as soon as it starts.
	immediateResult *AttemptResult
}

func newTestDriver(tb testing.TB, spec string) *testDriver {
	d := &testDriver{tb: tb, now: midnight, rev: 1, keys: map[string]string{}, assigned: true, immediateResult: &AttemptResult{}, started: map[*Run]record.Time{}}
	d.env = Env{Ready: true, IsAssigned: func(int, int64) bool { return d.assigned }}
	d.setSpec(spec)
	d.stored = Stored{Item: NewRecord(d.env.Active.Counts[0]), Parts: map[string]record.Part{}}
	return d
}

// modePattern matches the shorthand for a mode's annotation, such as fixed-delay=10s.
var modePattern = regexp.MustCompile(`(?:^| )([a-z-]+)=(\S+)`)

// setSpec deploys a spec, given as JSON members that the job's modes follow.
func (d *testDriver) setSpec(text string) {
	var spec record.Spec
	if err := json.Unmarshal([]byte(`{"v":1,"shards":1`+strings.TrimSuffix(","+modePattern.ReplaceAllString(text, ""), ",")+`}`), &spec); err != nil {
		d.tb.Fatal(err)
	}
	for _, mode := range modePattern.FindAllStringSubmatch(text, -1) {
		spec.Annotate("shardjob/"+mode[1], mode[2])
	}
	d.setKey(record.KeySpec, record.Encode(&spec))
}

// setKey applies an edit; an empty value deletes the key.
func (d *testDriver) setKey(key, value string) {
	if d.keys[key] = value; value == "" {
		delete(d.keys, key)
	}
	d.mergeConfig()
}

func (d *testDriver) mergeConfig() {
	for a := d.env.Active; a == nil || a.InputDigest != jobconfig.ComputeInputDigest(d.keys) || jobconfig.IsFutureDated(a, d.now); a = d.env.Active {
		d.rev++
		d.setActive(jobconfig.MergeConfig(jobconfig.Input{Keys: d.keys, Active: a, Epoch: d.rev, Now: d.now, Newest: jobconfig.GetNewestFire(&d.stored.Item, d.now)}))
	}
}

func (d *testDriver) setActive(active *record.Active, err error) {
	if err == nil {
		d.env.Active = active
		d.env.Timeline, err = timeline.New(active)
	}
	if err != nil {
		d.tb.Fatal(err)
	}
}

func (d *testDriver) submit(request record.Request) {
	d.rev++
	request.Rev, request.Epoch, request.Count, request.Created = d.rev, d.env.Active.Counts[0].Epoch, 1, d.now
	request.WhilePaused = d.env.Active.Paused
	d.requests = append(d.requests, &request)
}

// acquire gives the item to a new holder.
func (d *testDriver) acquire() {
	d.rev++
	d.stored.HolderCrashed = d.stored.Item.Holder != ""
	d.stored.Item = Acquire(d.stored.Item, "holder", d.rev)
	d.machine, d.running, d.queued = New(0, d.stored, d.rev), nil, nil
	d.env.Cancel, d.env.Draining, d.assigned = NoCause, false, true
}

// startNextCount does what the leader does once the running count is drained.
func (d *testDriver) startNextCount() {
	if !d.env.Timeline.Drained(&d.stored.Item) {
		d.tb.Fatalf("the count is not drained: %s", record.Encode(&d.stored.Item))
	}
	d.setActive(jobconfig.AdvanceCount(d.env.Active, jobconfig.CheckpointState{}, false), nil)
	d.stored = Stored{Item: NewRecord(d.env.Active.Counts[0]), Parts: map[string]record.Part{}}
	d.acquire()
}

// stepUntilIdle steps the machine until it has no work at the current time.
func (d *testDriver) stepUntilIdle() {
	for d.wakeTime = 0; d.machine != nil; {
		if d.requestsLag {
			d.env.SetRequests(nil, 0)
		} else {
			d.env.SetRequests(d.requests, d.rev)
		}
		var effects []Effect
		effects, d.wakeTime = d.machine.Step(&d.env, d.now, nil)
		for _, effect := range effects {
			d.applyEffect(effect)
		}
		if d.immediateResult != nil && len(d.running) > 0 {
			for len(d.running) > 0 {
				d.finishOldest(*d.immediateResult)
			}
		} else if dirty, _ := d.machine.Dirty(); dirty {
			d.commit(d.machine.Write())
		} else {
			return
		}
	}
}

func (d *testDriver) applyEffect(e Effect) {
	switch e.Action {
	case Start:
		d.running, d.started[e.Run] = append(d.running, e.Run), d.now
		if !slices.ContainsFunc(d.stored.Item.Open, func(s record.Run) bool { return s.Claimed && s.Fire == e.Run.Fire && s.Request == e.Run.Request }) {
			d.tb.Errorf("%s starts with no stored claim", formatRun(e.Run.Run))
		}
	case Enqueue, EnqueueIsolated:
		d.queued = append(d.queued, e.Run)
	}
	if d.log == nil {
		return
	}
	text := [...]string{"enqueue", "enqueue isolated", "dequeue", "start", "request yield", "cancel"}[e.Action] + " " + formatRun(e.Run.Run)
	if e.Action == Cancel {
		text += ": " + [...]string{"", "stop", "fence", "drain", "delete", "superseded", "job changed", "moved", "paused", "disabled", "count changed"}[e.Cause]
	}
	d.logf("%s", text)
}

// finishOldest ends the handler that started first.
func (d *testDriver) finishOldest(result AttemptResult) { d.finishHandler(0, result) }

// finishHandler ends the handler at an index of running.
func (d *testDriver) finishHandler(index int, result AttemptResult) {
	run := d.running[index]
	d.running, result.Started, result.Ended = slices.Delete(d.running, index, index+1), d.started[run], d.now
	delete(d.started, run)
	d.machine.Finish(&d.env, run, result)
}

func (d *testDriver) commit(w record.Change) {
	if d.rejectNextGuardedWrite && w.Guarded {
		d.logf("write refused")
		d.rejectNextGuardedWrite = false
		d.machine.CompleteWrite(false)
		return
	}
	d.store(w)
	if d.machine.CompleteWrite(true); d.machine.Released() {
		d.logf("released")
		d.machine, d.wakeTime = nil, 0
	}
}

func (d *testDriver) store(w record.Change) {
	d.stored.Item = w.Record
	maps.Copy(d.stored.Parts, w.Parts)
	if w.SaveCheckpoint {
		d.stored.Checkpoint = w.Checkpoint
	}
	if d.measureWrites {
		d.maxWriteBytes = max(d.maxWriteBytes, getEncodedSize(w))
	}
	if d.log != nil {
		d.logWrite(w)
	}
	d.requests = slices.DeleteFunc(slices.Clone(d.requests), func(q *record.Request) bool { return w.Parts[q.ID].Done })
}

func getEncodedSize(w record.Change) int {
	var page record.Page
	for _, result := range w.Results {
		page.Add(result)
	}
	n := len(record.Encode(&w.Record)) + len(record.Encode(&page))
	for _, part := range w.Parts {
		n += len(record.Encode(&part))
	}
	return n
}

func (d *testDriver) advanceTime(elapsed time.Duration) {
	end := d.now.Add(elapsed)
	for d.stepUntilIdle(); d.wakeTime != 0 && d.wakeTime <= end; d.stepUntilIdle() {
		d.now = d.wakeTime
	}
	d.now = end
}

func (d *testDriver) logf(format string, args ...any) {
	if d.log != nil {
		fmt.Fprintf(d.log, "%s %s\n", formatTime(d.now), fmt.Sprintf(format, args...))
	}
}

func (d *testDriver) logWrite(w record.Change) {
	for _, result := range w.Results {
		text := formatRun(record.Run{Fire: result.Fire, Request: result.Request})
		if result.Through != 0 {
			text += fmt.Sprintf(" to %s (%d fires)", formatTime(result.Through), result.Fires)
		}
		text += ": " + strings.TrimSpace(string(result.State)+" "+result.Reason)
		if result.IsSingleItemFire() {
			text += fmt.Sprintf(", single item, attempts %d", result.Attempts)
		}
		if result.Member != "" {
			text += ", member " + result.Member
		}
		if result.OutOfOrder {
			text += ", out of order"
		}
		d.logf("ledger %s", text)
	}
	for _, id := range slices.Sorted(maps.Keys(w.Parts)) {
		if part := w.Parts[id]; part.Done {
			d.logf("done with %s: %v", id, part.StateCounts)
		}
	}
}

// formatTime formats t as its offset from midnight.
func formatTime(t record.Time) string { return t.Sub(midnight).String() }

func formatRun(run record.Run) string {
	text := strings.TrimSpace(run.Request + " @" + formatTime(run.Fire))
	if run.Failures > 0 {
		text += fmt.Sprint(" attempt ", run.Failures+1)
	}
	if run.Recovered {
		text += " recovered"
	}
	return text
}
