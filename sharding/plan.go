package sharding

// A share splits a job's unpinned items by weight. Each instance gets its exact part rounded down, its base. The
// remaining items are extras: an instance whose part was rounded may have one. Any assignment of the extras is
// balanced within the job, so it can be chosen for stickiness and for the balance across jobs.
type share struct {
	base          []int  // by index in the group
	rounded       []bool // by index in the group
	baseIndexes   []int  // the indexes whose base is not zero
	eligibleNodes []*node
	extras        int
}

// newShare splits items, given the number of pinned items at each index of g.
func newShare(g *group, items int, pins []int) *share {
	// An instance whose pins exceed its part gets no more, which shrinks the others' parts.
	full := make([]bool, len(g.nodes))
	var total, weight int64
	for changed := true; changed; {
		total, weight, changed = int64(items), 0, false
		for i, n := range g.nodes {
			if !full[i] {
				total, weight = total+int64(pins[i]), weight+n.weight
			}
		}
		for i, n := range g.nodes {
			if !full[i] && int64(pins[i]) > total*n.weight/weight {
				full[i], changed = true, true
			}
		}
	}

	s := &share{base: make([]int, len(g.nodes)), rounded: make([]bool, len(g.nodes)), extras: items}
	for i, n := range g.nodes {
		if full[i] {
			continue
		}
		if s.base[i] = int(total*n.weight/weight) - pins[i]; s.base[i] > 0 {
			s.baseIndexes = append(s.baseIndexes, i)
			s.extras -= s.base[i]
		}
		if s.rounded[i] = total*n.weight%weight != 0; s.rounded[i] {
			s.eligibleNodes = append(s.eligibleNodes, n)
		}
	}
	return s
}

// getShare returns the share of a job whose pinned items are in owners already.
func (g *group) getShare(job *Job, owners []string) *share {
	if len(job.Placement.Static) == 0 {
		if g.shares[len(owners)] == nil {
			g.shares[len(owners)] = newShare(g, len(owners), make([]int, len(g.nodes)))
		}
		return g.shares[len(owners)]
	}
	items, pins := 0, make([]int, len(g.nodes))
	for item, id := range owners {
		if !job.isPinned(item) {
			items++
		} else if id != "" {
			pins[g.index[id]]++
		}
	}
	return newShare(g, items, pins)
}

// A plan is one job that Balanced places.
type plan struct {
	job    *Job
	group  *group
	share  *share
	owners []string

	// extras lists the nodes that have an extra. Reassigning one of the first keptCount moves an item that could
	// have stayed. The others cost the same number of moves with any node of choices.
	extras    []*node
	keptCount int
	choices   []*node

	lastSearch int // the last chain search that visited the plan
}

// newPlan adds to the nodes' loads the job's bases and the extras that should not move.
func newPlan(job *Job, g *group, owners []string) plan {
	p := plan{job: job, group: g, share: g.getShare(job, owners), owners: owners}
	for _, i := range p.share.baseIndexes {
		g.nodes[i].addLoad(p.share.base[i])
	}

	var holders []*node // those that have an item beyond their base now, and may keep it
	for _, i := range p.currentOwners {
		n := g.nodes[i]
		if n.itemCount++; n.itemCount == p.share.base[i]+1 && p.share.rounded[i] {
			holders = append(holders, n)
		}
	}
	for _, i := range p.currentOwners {
		g.nodes[i].itemCount = 0
	}

	if len(holders) > p.share.extras {
		p.choices = holders
		return p
	}
	p.extras, p.keptCount, p.choices = holders, len(holders), p.share.eligibleNodes
	for _, n := range holders {
		n.addLoad(1)
	}
	return p
}

// currentOwners yields each unpinned item whose current owner is in the group, and that owner's index.
func (p *plan) currentOwners(yield func(item, index int) bool) {
	for item, id := range p.job.Current[:min(len(p.job.Current), len(p.owners))] {
		if i, ok := p.group.index[id]; ok && id != "" && !p.job.isPinned(item) && !yield(item, i) {
			return
		}
	}
}

// fillOwners leaves each item with its current owner if that has capacity, and assigns the rest.
func (p *plan) fillOwners() {
	receivers := make([]*node, 0, 8)
	for _, i := range p.share.baseIndexes {
		n := p.group.nodes[i]
		n.itemCount = p.share.base[i]
		receivers = append(receivers, n)
	}
	for _, n := range p.extras {
		n.itemCount++
		receivers = append(receivers, n)
	}
	for item, i := range p.currentOwners {
		if n := p.group.nodes[i]; n.itemCount > 0 {
			p.owners[item] = n.id
			n.itemCount--
		}
	}
	for item, id := range p.owners {
		if id != "" || p.job.isPinned(item) {
			continue
		}
		for receivers[0].itemCount == 0 {
			receivers = receivers[1:]
		}
		p.owners[item] = receivers[0].id
		receivers[0].itemCount--
	}
}
