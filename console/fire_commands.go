package console

import (
	"cmp"
	"slices"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/cron"
	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/internal/status"
)

// fireState is a fire with what decides its commands: the job's current settings and requests.
type fireState struct {
	status.FireDetail
	page       *page
	job        *job
	getRequest func(id string) (*record.Request, error)
}

func (p *page) newFireState(j *job, detail status.FireDetail) *fireState {
	return &fireState{detail, p, j, func(id string) (*record.Request, error) { return p.getRequest(j, id) }}
}

// buildFireCommandsAt returns the commands that stop or repeat a fire of j, or none if it cannot be read.
func (p *page) buildFireCommandsAt(j *job, fireTime time.Time, request string) []command {
	detail, err := p.getFire(j, status.Query{FireTime: fireTime, Request: request})
	if err != nil {
		return nil
	}
	return p.newFireState(j, detail).buildCommands(nil)
}

// suggestRepeatCommand returns the command that repeats a failed fire of j, or that waits for its rerun. It reads
// nothing from etcd, since the job list calls it for each row, so it assumes that the fire's request is not trimmed.
func (p *page) suggestRepeatCommand(j *job, target admin.Fire, failedItems record.Items) (command, bool) {
	f := &fireState{page: p, job: j, getRequest: func(id string) (*record.Request, error) { return &record.Request{ID: id}, nil }}
	key := fires.Key{Fire: record.At(target.FireTime), Request: target.Request}
	failed := &fires.Fire{Key: key, Count: cmp.Or(target.Count, j.Count), Results: map[int]record.Result{}}
	for _, item := range failedItems { // in case the fire is no longer cached
		failed.Results[item] = record.Result{State: admin.Failed, Member: j.cached.GetMember(min(item, j.Count-1))}
	}
	sameTime := slices.DeleteFunc(slices.Clone(j.history.CachedFires()), func(fire *fires.Fire) bool { return fire.Fire != key.Fire || fire.Through != 0 })
	for _, fire := range status.MergeSingleItemFires(sameTime) {
		if fire.Request == key.Request {
			failed = fire
		} else {
			f.Others = append(f.Others, fire)
		}
	}
	if open := f.findOpenRepeat(failed); open != nil {
		return f.buildWaitCommand(open), true
	}
	return f.buildRepeatCommand(failed, f.listRerunItems(failed))
}

// buildCommands returns the commands that stop the fire's open runs, and that run its unsuccessful ones again. With
// item, they are those that concern that item.
func (f *fireState) buildCommands(item *int) []command {
	list := []command{}
	addCommand := func(c command, isOffered bool) {
		if isOffered && !slices.Contains(list, c) {
			list = append(list, c)
		}
	}
	if f.job.IsQueue() || f.job.State == admin.JobDeleting {
		return list
	}
	for _, fire := range slices.Backward(f.Fires) {
		items := f.listRerunItems(fire)
		if open := f.findOpenRepeat(fire); open != nil && (len(items) > 0 || open.Kind == record.KindRerun) {
			addCommand(f.buildWaitCommand(open), true)
			addCommand(f.buildStopCommand(0, open.ID, nil), true)
			continue
		}
		if len(items) == 0 || item != nil && !items.Has(*item) {
			continue
		}
		// A run of a disabled item would be skipped again.
		if disabled := slices.DeleteFunc(slices.Clone(items), func(index int) bool { return !record.Items(f.job.Disabled).Has(index) }); len(disabled) > 0 {
			addCommand(command{Description: "Enable its disabled items", Shardjob: f.page.formatShardjob("resume", f.job.Name, "--items", disabled.String())}, true)
			continue
		}
		if addCommand(f.buildRepeatCommand(fire, items)); f.FireTime.IsZero() { // of a backfill, only the newest such fire
			break
		}
	}
	for _, run := range f.Runs {
		if !run.State.Final() && (item == nil || run.Item == *item) {
			addCommand(f.buildStopCommand(record.At(f.FireTime), run.Request, item), true)
		}
	}
	if open := f.job.cached.Job.Request(f.Request); open != nil && item == nil && (f.FireTime.IsZero() || open.Kind != record.KindBackfill) {
		addCommand(f.buildStopCommand(0, open.ID, nil), true)
	}
	if len(list) == 0 && len(f.Fires) == 1 && f.mayRerunAll(f.Fires[0]) {
		addCommand(f.buildRerunAllCommand(f.Fires[0]), true)
	}
	return list
}

// buildDetailCommands returns the commands that print more about the fire.
func (f *fireState) buildDetailCommands(flags ...string) (list []command) {
	p, j := f.page, f.job
	hasStarted := slices.ContainsFunc(f.Runs, func(run status.Run) bool { return run.Attempts > 0 || run.State == admin.Interrupted })
	flags = append(getFireFlags(f.FireTime, f.Request), flags...)
	switch {
	case j.IsWorkflow() && len(f.Runs) > 0:
		list = append(list, p.buildShowStepsCommand("Show its steps", j.Name, f.FireTime, f.Request))
	case hasStarted && p.hasLogSource():
		list = append(list, command{Description: "Print its output", Shardjob: p.formatShardjob("logs", j.Name, flags...)})
	}
	if j.IsQueue() {
		list = append(list, p.buildListFailedCommand(j.Name))
	}
	return list
}

// hasLogSource reports whether any log can be read.
func (p *page) hasLogSource() bool {
	return p.console.config.LogStore != nil || slices.ContainsFunc(p.snapshot.instances, func(i instance) bool { return i.LogURL != "" })
}

// buildStopCommand stops the runs of request or, if that is empty, of the scheduled fire.
func (f *fireState) buildStopCommand(fire record.Time, request string, item *int) command {
	description := "Stop it"
	if open := f.job.cached.Job.Request(request); request != "" && (open == nil || open.Kind != record.KindBackfill) {
		fire = 0 // the request has one fire
	}
	if request != f.Request {
		description = "Stop the request that repeats it"
	}
	flags := getFireFlags(fire.Time(), request)
	if item != nil && request == f.Request {
		flags = append(flags, "--items", record.Items{*item}.String())
	}
	return command{Description: description, Shardjob: f.page.formatShardjob("stop", f.job.Name, flags...)}
}

func (f *fireState) buildWaitCommand(open *record.Request) command {
	return command{Description: "Wait for the " + string(open.Kind) + " in progress", Shardjob: f.page.formatShardjob("wait", f.job.Name, open.ID)}
}

// buildRepeatCommand returns the command that runs items of fire again. It reports false if there is none.
func (f *fireState) buildRepeatCommand(fire *fires.Fire, items record.Items) (command, bool) {
	p, j := f.page, f.job
	if len(items) == 0 {
		return command{}, false
	}
	if resume, hasCaller := p.findCallerCommand(j, fire.Fire.Time(), fire.Request); hasCaller {
		return resume, true
	}
	if fire.Through != 0 {
		return f.buildBackfillCommand(fire, items)
	}
	switch obstacle := f.findRerunObstacle(fire, items); {
	case obstacle == "" && f.hasTrimmedSteps(fire): // a resume needs them
		return f.buildRerunAllCommand(fire), true
	case obstacle == "":
		return command{Description: "Rerun what did not succeed", Shardjob: p.formatShardjob("rerun", j.Name, getFireFlags(fire.Fire.Time(), fire.Request)...)}, true
	case fire.Request != "": // a trigger would need its parameter, which can be a secret
		return command{}, false
	}
	return f.buildTriggerCommand(fire.Fire), true
}

func (f *fireState) buildRerunAllCommand(fire *fires.Fire) command {
	flags := append(getFireFlags(fire.Fire.Time(), fire.Request), "--all")
	return command{Description: "Run the whole fire again", Shardjob: f.page.formatShardjob("rerun", f.job.Name, flags...)}
}

func (f *fireState) buildTriggerCommand(fire record.Time, flags ...string) command {
	return command{Description: "Run the fire as a new request", Shardjob: f.page.formatShardjob("trigger", f.job.Name, append([]string{"--fire-time", fire.String()}, flags...)...)}
}

// buildBackfillCommand is for the oldest consecutive fires of span that have not succeeded since, so that it repeats no
// completed work.
func (f *fireState) buildBackfillCommand(span *fires.Fire, items record.Items) (command, bool) {
	var itemFlags []string
	if len(items) < span.Count && span.Count == f.job.Count {
		itemFlags = []string{"--items", items.String()}
	}
	schedule, isCurrent := findSpanSchedule(f.job.cached.Job.Active, span)
	if schedule == nil {
		return command{}, false
	}
	first, last := record.At(schedule.Next((span.Fire - 1).Time())), span.Through
	for _, completed := range f.listCompletedTimes(span) {
		if completed == first {
			first = record.At(schedule.Next(first.Time()))
		} else if completed > first {
			last = completed - 1
			break
		}
	}
	if last = record.At(schedule.Prev(last.Time())); first == 0 || first > last {
		return command{}, false
	}
	if !isCurrent { // a backfill would run the times of the current schedule
		return f.buildTriggerCommand(first, itemFlags...), true
	}
	flags := append([]string{"--from", first.String(), "--through", last.String()}, itemFlags...)
	return command{Description: "Backfill the skipped fires", Shardjob: f.page.formatShardjob("backfill", f.job.Name, flags...)}, true
}

// findSpanSchedule returns the job's newest schedule that has the fires of span, or nil, and whether it is in force.
func findSpanSchedule(active *record.Active, span *fires.Fire) (schedule *cron.Schedule, isCurrent bool) {
	for _, period := range slices.Backward(active.Periods()) {
		schedule, _ := timeline.Compile(period.Schedule)
		if schedule == nil {
			continue
		}
		count := schedule.Count((span.Fire - 1).Time(), span.Through.Time())
		if span.Fires == 0 || count == span.Fires && record.At(schedule.Prev(span.Fire.Time())) == span.Fire {
			return schedule, period.Equal(active.Schedule)
		}
	}
	return nil, false
}
