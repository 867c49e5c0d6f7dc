// Command shardjob operates a namespace, and runs the jobs of a YAML file. docs/command.md is its
// manual.
package main

import (
	"os"
	_ "time/tzdata" // for machines without a zone database

	"github.com/shardjob/shardjob/cmd/shardjob/internal/cli"
)

func main() { os.Exit(cli.Main()) }
