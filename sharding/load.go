package sharding

import (
	"cmp"
	"math"
	"slices"
	"strings"
)

const (
	// defaultThreshold is for a Job.Threshold of zero.
	defaultThreshold = 0.07
	// balanceTolerance is the imbalance at which moves end. Its distance from the threshold absorbs noise.
	balanceTolerance = 0.02
	// One call moves at most moveBudget of the items, or minMoveBudget items if that is more.
	moveBudget, minMoveBudget = 0.04, 8
	// minRelativeLoad is the least that an item counts, as a fraction of the mean, so that idle items spread too.
	minRelativeLoad = 0.01
	// maxSwapCandidates is how many of an instance's heaviest items are tried in a swap.
	maxSwapCandidates = 32
)

// MaxLoad is the highest load of one item. Higher ones count as MaxLoad.
const MaxLoad = 1e30

// A loadPlan is one job that Load places.
type loadPlan struct {
	job    *Job
	group  *group
	owners []string
}

// A loadItem is an unpinned item of a loadPlan.
type loadItem struct {
	owner *string // in loadPlan.owners
	load  float64
}

func compareLoads(a, b loadItem) int { return cmp.Compare(a.load, b.load) }

// A loadNode is an instance with the load of all loadPlans.
type loadNode struct {
	id           string
	weight, load float64
	movable      []loadItem // sorted by load
	fixedLoad    float64    // the part of load that is not in movable
}

func (n *loadNode) getUtilization() float64 { return n.load / n.weight }

func (n *loadNode) add(item loadItem) {
	index, _ := slices.BinarySearchFunc(n.movable, item, compareLoads)
	n.movable, n.load = slices.Insert(n.movable, index, item), n.load+item.load
}

func (n *loadNode) remove(index int) loadItem {
	item := n.movable[index]
	n.movable, n.load = slices.Delete(n.movable, index, index+1), n.load-item.load
	return item
}

// getMeanLoad returns the mean of the known loads of the jobs that use Load, or zero.
func getMeanLoad(jobs []Job, order []int) float64 {
	var sum, count float64
	for _, i := range order {
		if job := &jobs[i]; job.Placement.Strategy == Load {
			for item := range min(job.Count, len(job.Loads)) {
				if load, known := job.getLoad(item); known {
					sum, count = sum+load, count+1
				}
			}
		}
	}
	return sum / max(count, 1)
}

func (j *Job) getLoad(item int) (load float64, known bool) {
	if item < len(j.Loads) && j.Loads[item] >= 0 {
		return min(j.Loads[item], MaxLoad), true
	}
	return 0, false
}

// placeByLoad fills in the owners of plans. Jobs with the same instances are balanced together, and the load of the
// others counts as fixed. An item with no known load counts as meanLoad.
func placeByLoad(plans []loadPlan, meanLoad float64) {
	nodes := map[*node]*loadNode{}
	byGroup, byInstances := map[*group]*loadBalancer{}, map[string]*loadBalancer{}
	var balancers []*loadBalancer
	for _, p := range plans {
		if byGroup[p.group] == nil {
			key := strings.Join(getInstanceOrder(p.job, p.group.instances), "\x00")
			if byInstances[key] == nil {
				byInstances[key] = newLoadBalancer(p.group, nodes)
				balancers = append(balancers, byInstances[key])
			}
			byGroup[p.group] = byInstances[key]
		}
		byGroup[p.group].addPlan(p, meanLoad)
	}
	for _, b := range balancers {
		b.placeUnowned()
	}
	for _, b := range balancers {
		b.rebalance()
	}
}

// A loadBalancer places the items of jobs that have the same instances. Like cluster, it minimizes the sum of
// load²/weight.
type loadBalancer struct {
	nodes     []*loadNode
	movable   [][]loadItem // by index in nodes
	unowned   []loadItem
	itemCount int
	maxWeight float64
	threshold float64
	moves     []loadMove
}

// A loadMove is a proposed change of an item's owner.
type loadMove struct {
	loadItem
	source, target *loadNode
}

func newLoadBalancer(g *group, nodes map[*node]*loadNode) *loadBalancer {
	b := &loadBalancer{movable: make([][]loadItem, len(g.nodes)), threshold: math.Inf(1)}
	for _, n := range g.nodes {
		if nodes[n] == nil {
			nodes[n] = &loadNode{id: n.id, weight: float64(n.weight)}
		}
		b.nodes, b.maxWeight = append(b.nodes, nodes[n]), max(b.maxWeight, nodes[n].weight)
	}
	return b
}

// addPlan leaves each of the plan's items with its current owner, if that is eligible.
func (b *loadBalancer) addPlan(p loadPlan, meanLoad float64) {
	b.itemCount += len(p.owners)
	b.threshold = min(b.threshold, cmp.Or(p.job.Threshold, defaultThreshold))
	for item := range p.owners {
		load, known := p.job.getLoad(item)
		if !known {
			load = meanLoad
		}
		it, isPinned := loadItem{&p.owners[item], max(load, minRelativeLoad*meanLoad)}, p.job.isPinned(item)
		if !isPinned {
			*it.owner = p.job.getCurrentOwner(item)
		}
		if index, isEligible := p.group.index[*it.owner]; isEligible {
			b.nodes[index].load += it.load
			if isFrozen := item < len(p.job.Frozen) && p.job.Frozen[item]; !isPinned && !isFrozen {
				b.movable[index] = append(b.movable[index], it)
			}
		} else if !isPinned {
			b.unowned = append(b.unowned, it)
		}
	}
}

// placeUnowned gives each item without an owner, heaviest first, to the instance that it leaves least utilized.
func (b *loadBalancer) placeUnowned() {
	slices.SortStableFunc(b.unowned, func(x, y loadItem) int { return compareLoads(y, x) })
	for _, item := range b.unowned {
		n := slices.MinFunc(b.nodes, func(x, y *loadNode) int {
			return cmp.Compare((x.load+item.load)/x.weight, (y.load+item.load)/y.weight)
		})
		*item.owner, n.load = n.id, n.load+item.load
	}
}
