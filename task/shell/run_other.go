//go:build !linux && !darwin

package shell

import (
	"context"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task/internal/process"
)

func (Config) run(context.Context, *shardjob.Shard) error { return process.ErrUnsupported }
