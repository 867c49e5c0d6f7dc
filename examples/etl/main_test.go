package main

import (
	"context"
	"os"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestDemonstration(t *testing.T) {
	want, err := os.ReadFile("testdata/demo.txt")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*testbed.WaitTimeout)
	defer cancel()
	var got strings.Builder
	if err := runDemo(ctx, &got, testbed.NewLog(t).Logger); err != nil || got.String() != string(want) {
		t.Errorf("it returned %v, and printed\n%s\nwant\n%s", err, &got, want)
	}
}
