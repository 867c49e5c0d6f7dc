package console

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
)

const poolsPerPage, runsPerPool, jobsPerPool = 20, 10, 20

type poolsPage struct {
	// Pools has those with waiting runs first.
	Pools  []poolRow `json:"pools"`
	Paging paging    `json:"paging"`
}

type poolRow struct {
	admin.Pool
	// Holders and Waiters have the oldest runs that hold a permit, and that wait for one.
	Holders  []admin.Run `json:"holders"`
	Waiters  []admin.Run `json:"waiters"`
	Commands []command   `json:"commands"`
}

func (*poolsPage) title() string { return "Pools" }

// FirstJobs returns those of Jobs that the page links to.
func (r poolRow) FirstJobs() []string { return r.Jobs[:min(len(r.Jobs), jobsPerPool)] }

func buildPoolsPage(p *page) (pageModel, error) {
	pools := slices.Clone(p.snapshot.getPools())
	if name := p.param("pool"); name != "" {
		pools = slices.DeleteFunc(pools, func(pool admin.Pool) bool { return pool.Name != name })
	}
	slices.SortStableFunc(pools, func(a, b admin.Pool) int { return b.Waiting - a.Waiting })
	shown, at, err := paginate(p, pools, poolsPerPage)
	m := &poolsPage{Pools: []poolRow{}, Paging: at}
	for _, pool := range shown {
		row := poolRow{Pool: pool, Commands: p.buildPoolCommands(pool)}
		row.Holders, row.Waiters = listPoolRuns(p.snapshot, pool)
		m.Pools = append(m.Pools, row)
	}
	return m, err
}

func listPoolRuns(s *snapshot, pool admin.Pool) (holders, waiters []admin.Run) {
	var holding, waiting []*admin.Run
	waitReason := record.WaitingForPermit + record.WaitingForPool + pool.Name
	for _, name := range pool.Jobs {
		j := s.byName[name]
		if j == nil {
			continue
		}
		for i := range j.cached.OpenRuns {
			if run := (*admin.Run)(&j.cached.OpenRuns[i]); run.State == admin.Running {
				holding = append(holding, run)
			} else if run.Message == waitReason && run.Instance != "" {
				waiting = append(waiting, run)
			}
		}
	}
	return selectOldestRuns(holding), selectOldestRuns(waiting)
}

func selectOldestRuns(runs []*admin.Run) []admin.Run {
	slices.SortFunc(runs, func(a, b *admin.Run) int {
		return cmp.Or(a.FireTime.Compare(b.FireTime), cmp.Compare(a.Job, b.Job), a.Item-b.Item)
	})
	oldest := []admin.Run{}
	for _, run := range runs[:min(len(runs), runsPerPool)] {
		oldest = append(oldest, *run)
	}
	return oldest
}

// buildPoolCommands offers the size in force, which also replaces an invalid one.
func (p *page) buildPoolCommands(pool admin.Pool) []command {
	if record.CheckName(pool.Name) != nil { // a mistyped key
		return []command{}
	}
	list := []command{{Description: "Resize the pool " + pool.Name, Shardjob: p.formatShardjob("pool", pool.Name, strconv.Itoa(max(pool.Size, 1)))}}
	if pool.Overridden && len(pool.Declared) > 0 {
		list = append(list, command{Description: "Restore its declared size", Shardjob: p.formatShardjob("pool", pool.Name, "--reset")})
	}
	return list
}
