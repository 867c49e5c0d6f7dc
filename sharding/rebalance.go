package sharding

import (
	"cmp"
	"slices"
)

// rebalance searches for a balanced placement. If that is better by b.threshold, it applies as many of the
// moves as the budget allows.
func (b *loadBalancer) rebalance() {
	for _, items := range b.movable {
		slices.SortStableFunc(items, compareLoads)
	}
	moves, utilization := b.search(false)
	if otherMoves, other := b.search(true); other*(1+balanceTolerance) < utilization {
		moves, utilization = otherMoves, other
	}
	if b.getMaxUtilization() <= utilization*(1+b.threshold) {
		return
	}
	for _, move := range moves[:min(len(moves), max(int(moveBudget*float64(b.itemCount)), minMoveBudget))] {
		*move.owner = move.target.id
		move.source.load -= move.load
		move.target.load += move.load
	}
}

// search returns moves, the most useful first, and the highest utilization after them. It changes no node's load.
// With heavyItemsFirst it escapes more local optima, but needs more moves.
func (b *loadBalancer) search(heavyItemsFirst bool) ([]loadMove, float64) {
	for i, n := range b.nodes {
		defer func(load float64) { n.load = load }(n.load)
		n.movable, n.fixedLoad = slices.Clone(b.movable[i]), n.load
		for _, item := range n.movable {
			n.fixedLoad -= item.load
		}
	}
	if b.moves = nil; heavyItemsFirst {
		b.placeHeavyItems()
	}
	for len(b.moves) < 2*b.itemCount && b.improve() {
	}
	return b.moves, b.getMaxUtilization()
}

func compareUtilizations(a, b *loadNode) int {
	return cmp.Compare(a.getUtilization(), b.getUtilization())
}

func (b *loadBalancer) getMaxUtilization() float64 {
	return slices.MaxFunc(b.nodes, compareUtilizations).getUtilization()
}

func (b *loadBalancer) move(source *loadNode, index int, target *loadNode) {
	item := source.remove(index)
	target.add(item)
	b.moves = append(b.moves, loadMove{item, source, target})
}

// placeHeavyItems gives each heavy item, heaviest first, an instance that it fits once lighter items have left.
// improve would not make those moves, since each overloads its target at first.
func (b *loadBalancer) placeHeavyItems() {
	var load, weight, limit float64
	reserved := map[*loadNode]float64{} // the fixed load, and that of the heavy items so far
	for _, n := range b.nodes {
		load, weight, reserved[n] = load+n.load, weight+n.weight, n.fixedLoad
	}
	type heavyItem struct {
		loadItem
		holder *loadNode
	}
	var heavy []heavyItem
	for _, n := range b.nodes {
		first, _ := slices.BinarySearchFunc(n.movable, loadItem{load: load / float64(len(b.nodes)) / 8}, compareLoads)
		for _, item := range n.movable[first:] {
			heavy = append(heavy, heavyItem{item, n})
		}
	}
	slices.SortStableFunc(heavy, func(x, y heavyItem) int { return cmp.Compare(y.load, x.load) })
	for _, item := range heavy {
		getReserved := func(n *loadNode) float64 { return (reserved[n] + item.load) / n.weight }
		best := slices.MinFunc(b.nodes, func(x, y *loadNode) int { return cmp.Compare(getReserved(x), getReserved(y)) })
		limit = max(limit, load/weight, getReserved(best))
		fits := func(n *loadNode) bool { return getReserved(n) <= limit*(1+balanceTolerance) }
		if fits(item.holder) {
			reserved[item.holder] += item.load
			continue
		}
		for _, n := range b.nodes {
			if fits(n) && (n.load+item.load)/n.weight < (best.load+item.load)/best.weight {
				best = n
			}
		}
		reserved[best] += item.load
		b.move(item.holder, slices.Index(item.holder.movable, item.loadItem), best)
	}
}

// improve unloads the busiest instance that is above balanceTolerance and has a useful move or swap. It reports
// whether there is one.
func (b *loadBalancer) improve() bool {
	sorted := slices.Clone(b.nodes)
	slices.SortStableFunc(sorted, compareUtilizations)
	for _, source := range slices.Backward(sorted) {
		if len(source.movable) == 0 {
			continue
		}
		// Light items stay beside a fixed load or a heavy item that dwarfs them, since moving them gains nothing.
		floor := max(sorted[0].getUtilization(), source.fixedLoad/source.weight, source.movable[len(source.movable)-1].load/b.maxWeight)
		if source.getUtilization() > floor*(1+balanceTolerance) && (b.tryMove(source) || b.trySwap(source)) {
			return true
		}
	}
	return false
}

// getIdealTransfer returns the load whose move from source to target would make them equally utilized.
func getIdealTransfer(source, target *loadNode) float64 {
	return (source.getUtilization() - target.getUtilization()) / (1/source.weight + 1/target.weight)
}

// getGain returns by how much the cost falls if load moves from source to target. It is zero if their utilizations are
// within balanceTolerance, or the target would become about as utilized as the source is now.
func getGain(source, target *loadNode, load float64) float64 {
	if max((target.load+load)/target.weight*(1+balanceTolerance/4), target.getUtilization()*(1+balanceTolerance)) >= source.getUtilization() {
		return 0
	}
	return load * (2*getIdealTransfer(source, target) - load) * (1/source.weight + 1/target.weight)
}

// tryMove makes the move from source with the highest gain, and reports whether any has one.
func (b *loadBalancer) tryMove(source *loadNode) bool {
	var bestTarget *loadNode
	bestIndex, bestGain := 0, 0.0
	for _, target := range b.nodes {
		above, _ := slices.BinarySearchFunc(source.movable, loadItem{load: getIdealTransfer(source, target)}, compareLoads)
		for index := max(above-1, 0); index <= min(above, len(source.movable)-1); index++ {
			if gain := getGain(source, target, source.movable[index].load); gain > bestGain {
				bestTarget, bestIndex, bestGain = target, index, gain
			}
		}
	}
	if bestTarget != nil {
		b.move(source, bestIndex, bestTarget)
	}
	return bestTarget != nil
}

// trySwap is tryMove for the exchange of an item of source with a lighter one.
func (b *loadBalancer) trySwap(source *loadNode) bool {
	var bestTarget *loadNode
	bestIndex, bestOther, bestGain := 0, 0, 0.0
	for _, target := range b.nodes {
		for index := max(len(source.movable)-maxSwapCandidates, 0); index < len(source.movable); index++ {
			load := source.movable[index].load
			above, _ := slices.BinarySearchFunc(target.movable, loadItem{load: load - getIdealTransfer(source, target)}, compareLoads)
			for other := max(above-1, 0); other <= min(above, len(target.movable)-1); other++ {
				if gain := getGain(source, target, max(load-target.movable[other].load, 0)); gain > bestGain {
					bestTarget, bestIndex, bestOther, bestGain = target, index, other, gain
				}
			}
		}
	}
	if bestTarget == nil {
		return false
	}
	lighter := bestTarget.remove(bestOther)
	b.move(source, bestIndex, bestTarget)
	source.add(lighter)
	b.moves = append(b.moves, loadMove{lighter, bestTarget, source})
	return true
}
