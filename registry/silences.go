package registry

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// SilenceKey returns the key of the silence of a pattern; with an empty pattern, the prefix of all.
func (r *Registry) SilenceKey(pattern string) string {
	return r.Prefixes.Namespace + "silences/" + pattern
}

// Silences is a namespace's stored silences, including ended ones.
type Silences struct {
	List []*record.Silence // sorted by pattern
	// Unreadable has the error of each record that cannot be decoded, by pattern. It silences nothing.
	Unreadable map[string]error
	Rev        int64
}

// ReadSilences reads all silences.
func (r *Registry) ReadSilences(ctx context.Context) (silences Silences, err error) {
	prefix := r.SilenceKey("")
	silences.Unreadable = map[string]error{}
	silences.Rev, err = r.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		pattern := string(kv.Key[len(prefix):])
		silence, err := etcdkv.Decode[record.Silence](kv)
		if err != nil {
			silences.Unreadable[pattern] = err
			return
		}
		silence.Pattern, silence.Rev = pattern, kv.ModRevision
		silences.List = append(silences.List, silence)
	})
	return silences, err
}

// Find returns the silence that ends last among those that cover job and end after the given time, or nil.
func (s Silences) Find(job *Job, after record.Time) (found *record.Silence) {
	var workflow string
	if job.Active != nil {
		workflow = job.Active.Owner()
	}
	for _, silence := range s.List {
		if silence.End > after && record.MatchesJob(silence.Pattern, job.Name, workflow) {
			found, after = silence, silence.End
		}
	}
	return found
}
