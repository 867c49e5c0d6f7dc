package registry

import "errors"

// ErrContinuous means that a request other than a stop was refused because the job is continuous.
var ErrContinuous = errors.New("a continuous job cannot be triggered, rerun or backfilled; stop it to restart its handlers")
