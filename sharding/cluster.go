package sharding

import (
	"fmt"
	"math"
)

// A cluster is all instances of all jobs, during one call of Assign.
type cluster struct {
	nodes      []*node
	byID       map[string]*node
	groups     map[groupKey]*group
	generation int // see node.mark
}

// A node is an instance with its load over all jobs.
//
// The cluster is balanced when its cost, the sum of load²/weight, is minimal. One more item would raise a node's
// term by addCost and one fewer would lower it by dropGain, so a move lowers the cost exactly when the target's
// addCost is below the source's dropGain.
type node struct {
	id                string
	weight, load      int64
	addCost, dropGain float64

	mark       int        // the node is marked while this equals cluster.generation
	itemCount  int        // scratch for counting one job's items; zero between jobs
	extras     []extraRef // scratch for the extras that can move from the node
	lastSearch int        // the last chain search that visited the node
}

func (n *node) addLoad(items int) {
	n.load += int64(items)
	n.addCost = float64(2*n.load+1) / float64(n.weight)
	n.dropGain = float64(2*n.load-1) / float64(n.weight)
}

// A group is the instances that a job may use. Jobs with the same slice of instances and the same selector share
// one, so that a small job costs little in a large cluster.
type group struct {
	instances []Instance
	nodes     []*node        // in the order of instances
	index     map[string]int // instance id -> index in nodes
	shares    map[int]*share // by count, for jobs without pins
	problem   string         // why there are no instances
}

type groupKey struct {
	first    *Instance
	length   int
	selector string
}

func (f *cluster) getGroup(job *Job) *group {
	key := groupKey{length: len(job.Instances), selector: job.Placement.Selector}
	if key.length > 0 {
		key.first = &job.Instances[0]
	}
	g := f.groups[key]
	if g == nil {
		g = f.newGroup(job.Instances, key.selector)
		f.groups[key] = g
	}
	return g
}

func (f *cluster) newGroup(instances []Instance, selectorText string) *group {
	if len(instances) == 0 {
		return &group{problem: "no live, enabled instance has the job"}
	}
	s, err := parseSelector(selectorText)
	if err != nil {
		return &group{problem: err.Error()}
	}
	g := &group{index: make(map[string]int, len(instances)), shares: map[int]*share{}}
	for _, instance := range instances {
		if s.matches(instance.Labels) {
			g.index[instance.ID] = len(g.nodes)
			g.instances = append(g.instances, instance)
			g.nodes = append(g.nodes, f.getNode(instance))
		}
	}
	if len(g.nodes) == 0 {
		g.problem = fmt.Sprintf("no instance that has the job matches the selector %q", selectorText)
	}
	return g
}

func (f *cluster) getNode(instance Instance) *node {
	n := f.byID[instance.ID]
	if n == nil {
		// The cap keeps count times weight from overflowing.
		n = &node{id: instance.ID, weight: int64(min(max(instance.Weight, 1), math.MaxInt32))}
		n.addLoad(0)
		f.byID[n.id] = n
		f.nodes = append(f.nodes, n)
	}
	return n
}

// resolvePin returns the instance whose id is target, or else the instances on the host of that name.
func (g *group) resolvePin(target string) []string {
	if _, ok := g.index[target]; ok {
		return []string{target}
	}
	var ids []string
	for _, instance := range g.instances {
		if instance.Host == target && target != "" {
			ids = append(ids, instance.ID)
		}
	}
	return ids
}

// addLoad counts items that balancing cannot move.
func (g *group) addLoad(owners []string) {
	for _, id := range owners {
		if id != "" {
			g.nodes[g.index[id]].addLoad(1)
		}
	}
}
