package retention

import (
	"context"
	"time"

	"github.com/shardjob/shardjob/election"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

const silenceSweepInterval = 10 * time.Minute

// sweepSilences deletes each silence record.SilenceRetention after its end.
func sweepSilences(ctx context.Context, env election.Env) {
	reg := env.Term.Registry()
	for {
		silences, err := reg.ReadSilences(ctx)
		var writes []*etcdkv.Write
		for _, silence := range silences.List {
			if silence.End.Add(record.SilenceRetention) <= env.Now() {
				writes = append(writes, etcdkv.DeleteUnchanged(reg.SilenceKey(silence.Pattern), silence.Rev))
			}
		}
		if err == nil {
			_, _, err = env.Term.Apply(ctx, writes...)
		}
		if err != nil && ctx.Err() == nil { // no health problem, since record.MaxSilences bounds the keys anyway
			env.Log.Warn("cannot delete expired silences", "retry_in", silenceSweepInterval, "error", err)
		}
		if !backoff.Sleep(ctx, silenceSweepInterval) {
			return
		}
	}
}
