package sharding

import (
	"cmp"
	"math"
	"slices"
)

// An extraRef identifies one extra of one plan.
type extraRef struct {
	plan  *plan
	index int
}

func (s extraRef) holder() *node { return s.plan.extras[s.index] }

func (s extraRef) moveTo(n *node) {
	s.holder().addLoad(-1)
	s.plan.extras[s.index] = n
	n.addLoad(1)
}

// A moveScope selects the allowed moves of extras.
type moveScope int

const (
	// freeMoves reassign an extra without moving an additional item.
	freeMoves moveScope = iota
	// directMoves skip an extra that the least loaded candidate cannot take. Giving it to the next candidate tends
	// to need another move later.
	directMoves
	allMoves
)

// balance assigns the extras of each plan. It first finds the best balance that needs no more moves than the jobs
// need individually, and only then moves items to balance across jobs. It ends when no single move lowers the cost,
// which depends on the result alone, so the result is a fixed point.
func (f *cluster) balance(plans []plan) {
	var open []*plan
	for i := range plans {
		if p := &plans[i]; p.keptCount < p.share.extras {
			open = append(open, p)
		}
	}
	// Assigning the most constrained plans first leaves fewer moves to make.
	slices.SortStableFunc(open, func(a, b *plan) int { return cmp.Compare(len(a.choices), len(b.choices)) })
	for _, p := range open {
		for len(p.extras) < p.share.extras {
			n := f.findLeastLoaded(p, p.choices)
			p.extras = append(p.extras, n)
			n.addLoad(1)
		}
	}
	for f.moveExtras(plans, freeMoves) {
	}
	for search := 1; f.moveChain(plans, search); search++ {
	}
	for f.moveExtras(plans, directMoves) || f.moveExtras(plans, allMoves) {
	}
}

// markExtras marks exactly the nodes that have an extra of p.
func (f *cluster) markExtras(p *plan) {
	f.generation++
	for _, n := range p.extras {
		n.mark = f.generation
	}
}

// findLeastLoaded returns the candidate without an extra of p that has the lowest addCost, or nil.
func (f *cluster) findLeastLoaded(p *plan, candidates []*node) *node {
	f.markExtras(p)
	var best *node
	cost := math.Inf(1)
	for _, n := range candidates {
		if n.addCost < cost && n.mark != f.generation {
			best, cost = n, n.addCost
		}
	}
	return best
}

// listExtras sets each node's extras. The free ones come first, so that they move first.
func (f *cluster) listExtras(plans []plan, s moveScope) {
	for _, n := range f.nodes {
		n.extras = n.extras[:0]
	}
	list := func(p *plan, from, to int) {
		for i := from; i < to; i++ {
			p.extras[i].extras = append(p.extras[i].extras, extraRef{p, i})
		}
	}
	for i := range plans {
		list(&plans[i], plans[i].keptCount, len(plans[i].extras))
	}
	if s != freeMoves {
		for i := range plans {
			list(&plans[i], 0, plans[i].keptCount)
		}
	}
}

// moveExtras tries each extra once, from the most loaded node to the least loaded eligible one, and reports whether
// any moved. In that order no move has to be undone.
func (f *cluster) moveExtras(plans []plan, s moveScope) (moved bool) {
	f.listExtras(plans, s)
	for source := f.findMostLoaded(); source != nil; source = f.findMostLoaded() {
		for len(source.extras) > 0 {
			offer := source.extras[0]
			source.extras = source.extras[1:]
			if n := f.findTarget(offer, s); n != nil {
				offer.moveTo(n)
				moved = true
				break
			}
		}
	}
	return moved
}

// findTarget returns the node to which moving offer lowers the cost most, or nil if no allowed move lowers it.
func (f *cluster) findTarget(offer extraRef, s moveScope) *node {
	candidates := offer.plan.share.eligibleNodes
	if s == freeMoves {
		candidates = offer.plan.choices
	}
	n := f.findLeastLoaded(offer.plan, candidates)
	if n == nil || n.addCost >= offer.holder().dropGain {
		return nil
	}
	if s == directMoves && slices.ContainsFunc(offer.plan.extras, func(other *node) bool { return other.addCost < n.addCost }) {
		return nil
	}
	return n
}

// findMostLoaded returns the most loaded node with untried extras, or nil if no move from it lowers the cost.
func (f *cluster) findMostLoaded() *node {
	var best *node
	gain, cost := math.Inf(-1), math.Inf(1)
	for _, n := range f.nodes {
		if n.dropGain > gain && len(n.extras) > 0 {
			best, gain = n, n.dropGain
		}
		if n.addCost < cost {
			cost = n.addCost
		}
	}
	if gain <= cost {
		return nil
	}
	return best
}

// moveChain searches for free extras that lower the cost only when moved together: from a to b in one job, from b to
// c in another. It applies one such chain and reports whether it found any. A node that a failed search from a more
// loaded source visited is useless to a less loaded one, so each is visited once.
func (f *cluster) moveChain(plans []plan, search int) bool {
	f.listExtras(plans, freeMoves)
	via := map[*node]extraRef{}
	for source := f.findMostLoaded(); source != nil; source = f.findMostLoaded() {
		source.lastSearch = search
		n := f.findChain(source, via, search)
		if n == nil {
			continue
		}
		for n != source {
			from := via[n].holder()
			via[n].moveTo(n)
			n = from
		}
		return true
	}
	return false
}

// findChain searches breadth first for a node to which source can shed load, consuming the extras of the nodes that
// it visits. It records in via the extra by which it reached each node.
func (f *cluster) findChain(source *node, via map[*node]extraRef, search int) *node {
	for queue := []*node{source}; len(queue) > 0; queue = queue[1:] {
		offers := queue[0].extras
		queue[0].extras = offers[:0]
		for _, offer := range offers {
			if offer.plan.lastSearch == search {
				continue
			}
			offer.plan.lastSearch = search
			f.markExtras(offer.plan)
			for _, n := range offer.plan.choices {
				if n.lastSearch == search || n.mark == f.generation {
					continue
				}
				n.lastSearch, via[n] = search, offer
				if n.addCost < source.dropGain {
					return n
				}
				queue = append(queue, n)
			}
		}
	}
	return nil
}
