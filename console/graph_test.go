package console

import (
	"fmt"
	"strings"
	"testing"
)

func TestDifferentNamesHaveDifferentLabels(t *testing.T) {
	t.Parallel()
	var nodes []node
	for index := range 200 { // each differs from the others in one byte
		nodes = append(nodes, node{Name: strings.Repeat("a", index) + "b" + strings.Repeat("a", 199-index)})
	}
	nodes = append(nodes, node{Name: "export-customers-to-warehouse-eu"}, node{Name: "export-customers-to-warehouse-us"}, node{Name: "short"})
	assignLabels(nodes)
	names := map[string]string{}
	for _, n := range nodes {
		if other := names[n.Label]; other != "" {
			t.Errorf("%s and %s have the label %s", other, n.Name, n.Label)
		}
		names[n.Label] = n.Name
	}
	if names["export-custome…-warehouse-eu"] == "" || names["short"] == "" {
		t.Errorf("the last labels are %+v", nodes[200:])
	}
}

func TestLayoutOrdersColumnsAndAcceptsCycles(t *testing.T) {
	t.Parallel()
	nodes := []node{{Name: "c"}, {Name: "a"}, {Name: "b"}, {Name: "d"}}
	d := layOutGraph("", nodes, []edge{{From: "a", To: "b"}, {From: "b", To: "c"}, {From: "c", To: "a"}, {From: "b", To: "d"}, {From: "d", To: "d"}, {From: "absent", To: "a"}})
	c, a, b, sibling := d.Nodes[0], d.Nodes[1], d.Nodes[2], d.Nodes[3]
	if a.X+a.Width >= b.X || b.X+b.Width >= c.X || sibling.X != c.X || sibling.Y < c.Y+nodeHeight || len(d.Edges) != 5 {
		t.Errorf("the drawing is %+v", d)
	}
}

func TestADenseGraphHasALimitedNumberOfEdges(t *testing.T) {
	t.Parallel()
	var nodes []node
	var edges []edge
	for i := range 50 {
		for _, parent := range nodes {
			edges = append(edges, edge{From: parent.Name, To: fmt.Sprint(i)})
		}
		nodes = append(nodes, node{Name: fmt.Sprint(i)})
	}
	if d := layOutGraph("", nodes, edges); len(d.Edges) != maxDrawnEdges || d.OmittedEdges != len(edges)-maxDrawnEdges {
		t.Errorf("it draws %d of %d edges, and reports %d as omitted", len(d.Edges), len(edges), d.OmittedEdges)
	}
}
