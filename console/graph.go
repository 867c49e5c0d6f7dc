package console

import (
	"cmp"
	"fmt"
	"slices"
)

// The sizes in a drawn graph, in pixels. Labels are in a monospace font, which makes their width known.
const (
	minNodeWidth, nodeHeight, nodePadding = 150, 54, 12
	columnGap, rowGap, graphMargin        = 52, 22, 6
	labelRuneWidth, subtitleRuneWidth     = 8, 7
)

// maxLabelLength is the length above which a name is shortened, and maxDrawnEdges limits a dense graph.
const maxLabelLength, maxDrawnEdges = 28, 1000

// drawing is a graph with the positions of its nodes.
type drawing struct {
	// Description is its accessible name.
	Description   string
	Width, Height int
	Nodes         []node
	Edges         []edge
	// OmittedNodes and OmittedEdges count what is over a limit. The edges of omitted nodes are not counted.
	OmittedNodes, OmittedEdges int
}

// node is a step or a job. layOutGraph sets the fields from Label on.
type node struct {
	Name, Subtitle, URL, Class string
	// Progress is the completed fraction that a bar shows. Zero: no bar.
	Progress float64
	// IsFocus is set for the node that is scrolled into view.
	IsFocus bool
	// IsLast puts a node without parents in the column after the nodes that precede the first such node.
	IsLast bool

	Label                      string
	X, Y, Width, ProgressWidth int
}

// edge joins two nodes, by name. layOutGraph sets Path.
type edge struct {
	From, To, Class, Title string
	Path                   string
}

// layOutGraph puts each node one column after its last parent, in the first free row from its parents' mean row. It
// drops the edges that lack a node. An edge that closes a cycle leads backward.
func layOutGraph(description string, nodes []node, edges []edge) drawing {
	d := drawing{Description: description, Nodes: nodes}
	indexes, parents := make(map[string]int, len(nodes)), make([][]int, len(nodes))
	for i, n := range nodes {
		indexes[n.Name] = i
	}
	for _, e := range edges {
		from, hasFrom := indexes[e.From]
		if to, hasTo := indexes[e.To]; hasFrom && hasTo {
			parents[to], d.Edges = append(parents[to], from), append(d.Edges, e)
		}
	}
	d.OmittedEdges = max(0, len(d.Edges)-maxDrawnEdges)
	d.Edges = d.Edges[:len(d.Edges)-d.OmittedEdges]
	assignLabels(nodes)
	d.placeNodes(assignCells(nodes, parents))
	for i, e := range d.Edges {
		d.Edges[i].Path = getEdgePath(&nodes[indexes[e.From]], &nodes[indexes[e.To]])
	}
	return d
}

type gridCell struct{ column, row int }

// assignCells returns the cell of each node. parents has indexes of nodes, and may have cycles.
func assignCells(nodes []node, parents [][]int) []gridCell {
	cells, occupied := make([]gridCell, len(parents)), map[gridCell]bool{}
	isVisited, isPlaced := make([]bool, len(parents)), make([]bool, len(parents))
	columnCount, lastColumn := 0, 0
	var visit func(index int)
	visit = func(index int) {
		if isVisited[index] {
			return
		}
		isVisited[index] = true
		var cell gridCell
		if nodes[index].IsLast {
			lastColumn = cmp.Or(lastColumn, columnCount)
			cell.column = lastColumn
		}
		parentCount := 0
		for _, parent := range parents[index] {
			if visit(parent); isPlaced[parent] {
				cell.column, cell.row = max(cell.column, cells[parent].column+1), cell.row+cells[parent].row
				parentCount++
			}
		}
		for cell.row /= max(parentCount, 1); occupied[cell]; {
			cell.row++
		}
		cells[index], occupied[cell], isPlaced[index] = cell, true, true
		columnCount = max(columnCount, cell.column+1)
	}
	for index := range parents {
		visit(index)
	}
	return cells
}

// placeNodes makes each column as wide as its longest text.
func (d *drawing) placeNodes(cells []gridCell) {
	widths, offsets := make([]int, len(cells)), make([]int, len(cells)+1) // by column
	for i, n := range d.Nodes {
		textWidth := max(len([]rune(n.Label))*labelRuneWidth, len([]rune(n.Subtitle))*subtitleRuneWidth)
		widths[cells[i].column] = max(widths[cells[i].column], minNodeWidth, textWidth+2*nodePadding)
	}
	offsets[0] = graphMargin + columnGap/4 // a backward edge enters from the left
	for column, width := range widths {
		offsets[column+1] = offsets[column] + width + columnGap
	}
	for i, cell := range cells {
		n := &d.Nodes[i]
		n.X, n.Y, n.Width = offsets[cell.column], graphMargin+cell.row*(nodeHeight+rowGap), widths[cell.column]
		n.ProgressWidth = int(n.Progress * float64(n.Width-2*nodePadding))
		d.Width, d.Height = max(d.Width, n.X+n.Width+columnGap/4+graphMargin), max(d.Height, n.Y+nodeHeight+rowGap/2+graphMargin)
	}
}

// assignLabels shortens long names. Names that would have the same label are shortened less, until they differ.
func assignLabels(nodes []node) {
	pending := make([]*node, len(nodes))
	for i := range nodes {
		pending[i] = &nodes[i]
	}
	for length := maxLabelLength; len(pending) > 0; length += 8 {
		counts := map[string]int{}
		for _, n := range pending {
			n.Label = shortenName(n.Name, length)
			counts[n.Label]++
		}
		pending = slices.DeleteFunc(pending, func(n *node) bool { return counts[n.Label] == 1 || n.Label == n.Name })
	}
}

// shortenName replaces the middle of an ASCII name that is longer than length.
func shortenName(name string, length int) string {
	if len(name) <= length {
		return name
	}
	return name[:length/2] + "…" + name[len(name)-length/2+1:]
}

// getEdgePath routes an edge that spans columns, or leads backward, through the gap between two rows and not behind
// nodes.
func getEdgePath(from, to *node) string {
	const arrowLength = 6
	x, y, toY := from.X+from.Width, from.Y+nodeHeight/2, to.Y+nodeHeight/2
	lane := y + (nodeHeight+rowGap)/2
	path := fmt.Sprintf("M%d %d", x, y)
	if to.X <= from.X {
		return path + fmt.Sprintf("h%dV%dH%dV%dH%d", columnGap/4, lane, to.X-columnGap/3, toY, to.X-arrowLength)
	}
	formatCurve := func(x, y, toY int) string {
		return fmt.Sprintf("C%d %d %d %d %d %d", x+columnGap/2, y, x+columnGap/2-arrowLength, toY, x+columnGap-arrowLength, toY)
	}
	if to.X-x > columnGap {
		path += formatCurve(x, y, lane) + fmt.Sprintf("H%d", to.X-columnGap)
		y = lane
	}
	return path + formatCurve(to.X-columnGap, y, toY)
}

// neighborhood is a set of at most limit nodes, in the order in which they were added.
type neighborhood struct {
	limit    int
	names    []string
	contains map[string]bool
	// isPartial is set once the limit has excluded a node.
	isPartial bool
}

func newNeighborhood(limit int) *neighborhood {
	return &neighborhood{limit: limit, contains: map[string]bool{}}
}

func (n *neighborhood) add(name string) {
	switch {
	case n.contains[name]:
	case len(n.names) < n.limit:
		n.names, n.contains[name] = append(n.names, name), true
	default:
		n.isPartial = true
	}
}

// expand adds start and what is reachable from it, the nearest nodes first.
func (n *neighborhood) expand(start string, listNeighbors func(name string) []string) {
	index := len(n.names)
	for n.add(start); index < len(n.names) && !n.isPartial; index++ {
		for _, neighbor := range listNeighbors(n.names[index]) {
			n.add(neighbor)
		}
	}
}
