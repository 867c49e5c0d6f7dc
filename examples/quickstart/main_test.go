package main

import (
	"strings"
	"testing"
)

func TestTheQuickstartShowsItemsMoving(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), &out); err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(strings.TrimSpace(out.String()), "\n")
	first, last := lines[4], lines[len(lines)-1]
	if strings.Count(first, "A") != 12 || strings.Count(last, "B")+strings.Count(last, "D") != 12 {
		t.Errorf("the output is\n%s", &out)
	}
}
