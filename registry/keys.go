package registry

import "strconv"

const root = "/shardjob/"

// Prefixes is the table of a namespace's top-level key prefixes. Each includes Namespace.
type Prefixes struct {
	Namespace string

	Commits, Config, Execution, FanOuts, Followers, Leader, Loads, Parts, ProgressBatches, Sessions, Timers, Tombstones string
	// Every instance watches the range from Requests through Servers, so no other prefix may sort between them.
	Requests, Servers string
	// Retention is a single key.
	Retention string
}

func newPrefixes(namespace string) Prefixes {
	prefix := root + namespace + "/"
	return Prefixes{
		Namespace:       prefix,
		Commits:         prefix + "commits/",
		Config:          prefix + "config/",
		Execution:       prefix + "execution/",
		FanOuts:         prefix + "fanouts/",
		Followers:       prefix + "followers/",
		Retention:       prefix + "history-retention",
		Leader:          prefix + "leader/",
		Loads:           prefix + "loads/",
		Parts:           prefix + "parts/",
		Requests:        prefix + "requests/",
		Servers:         prefix + "servers/",
		Sessions:        prefix + "sessions/",
		ProgressBatches: prefix + "sheets/",
		Timers:          prefix + "timers/",
		Tombstones:      prefix + "tombstones/",
	}
}

// ConfigKey returns the key of one of a job's settings; with an empty name, their prefix.
func (r *Registry) ConfigKey(job, name string) string { return r.Prefixes.Config + job + "/" + name }

// RequestKey returns the key of an open request; with an empty id, the prefix of the job's requests.
func (r *Registry) RequestKey(job, id string) string { return r.Prefixes.Requests + job + "/" + id }

// PartsKey returns the prefix of the parts of a job's requests.
func (r *Registry) PartsKey(job string) string { return r.Prefixes.Parts + job + "/" }

// ExecutionKey returns the prefix of a job's items, checkpoints and ledger.
func (r *Registry) ExecutionKey(job string) string { return r.Prefixes.Execution + job + "/" }

// TimersKey returns the prefix of a job's timers. It is outside Execution, which the leader and the followers watch.
func (r *Registry) TimersKey(job string) string { return r.Prefixes.Timers + job + "/" }

// FanOutsKey returns the prefix of a job's fan-outs. Like TimersKey, it is outside Execution.
func (r *Registry) FanOutsKey(job string) string { return r.Prefixes.FanOuts + job + "/" }

// ListStatePrefixes returns every prefix of a job's keys outside config/, in the same order for each job.
func (r *Registry) ListStatePrefixes(job string) []string {
	return []string{r.ExecutionKey(job), r.RequestKey(job, ""), r.PartsKey(job), r.TimersKey(job), r.FanOutsKey(job)}
}

// ExpirationKey returns the key of the record.Expiration called name; with an empty name, the prefix of job's.
func (r *Registry) ExpirationKey(job, name string) string {
	return r.ExecutionKey(job) + "expirations/" + name
}

// ExpiringDataKey returns the prefix that is deleted with the record.Expiration called name.
func (r *Registry) ExpiringDataKey(job, name string) string {
	return r.FanOutsKey(job) + "data/" + name + "/"
}

// IsExtensionDirectory reports whether directory, the part of a key after its ExecutionKey up to and including the
// next slash, is free for an extension.
func IsExtensionDirectory(directory string) bool {
	switch directory {
	case "", "checkpoints/", "expirations/", "followers/", "following/", "gates/", "items/", "outcomes/", "permits/", "runs/":
		return false
	}
	return true
}

// LedgerKey returns the prefix of a job's ledger pages.
func (r *Registry) LedgerKey(job string) string { return r.ExecutionKey(job) + "runs/" }

// TrimmedKey returns the key of the watermark up to which a job's ledger was trimmed.
func (r *Registry) TrimmedKey(job string) string { return r.ExecutionKey(job) + "trimmed" }

// OutcomeKey returns the key of a request's outcome.
func (r *Registry) OutcomeKey(job, id string) string { return r.ExecutionKey(job) + "outcomes/" + id }

// ItemsKey returns the prefix of a job's item records in an epoch.
func (r *Registry) ItemsKey(job string, epoch int64) string {
	return r.ExecutionKey(job) + "items/" + strconv.FormatInt(epoch, 10) + "/"
}

// CheckpointsKey returns the prefix of a job's checkpoints in an epoch.
func (r *Registry) CheckpointsKey(job string, epoch int64) string {
	return r.ExecutionKey(job) + "checkpoints/" + strconv.FormatInt(epoch, 10) + "/"
}

// LiveKey returns the key of a live instance; with an empty id, their prefix.
func (r *Registry) LiveKey(instance string) string { return r.serversKey("live", instance) }

// DisabledKey returns the key that disables an instance or a host.
func (r *Registry) DisabledKey(name string) string { return r.serversKey("disabled", name) }

// ShutdownKey returns the key that stops an instance; with an empty id, their prefix.
func (r *Registry) ShutdownKey(id string) string { return r.serversKey("shutdown", id) }

// ReleasedKey returns the key that an instance puts whenever it releases items.
func (r *Registry) ReleasedKey(id string) string { return r.serversKey("released", id) }

// CatalogsKey returns the prefix of the job catalogs of all instances.
func (r *Registry) CatalogsKey() string { return r.serversKey("jobs", "") }

func (r *Registry) serversKey(kind, name string) string {
	return r.Prefixes.Servers + kind + "/" + name
}

func (r *Registry) assignmentKey(job string) string { return r.serversKey("sharding", job) }
func (r *Registry) catalogsKey(n int) string        { return r.serversKey("jobs", strconv.Itoa(n)+"/") }
func (r *Registry) tombstoneKey(job string) string  { return r.Prefixes.Tombstones + job }
