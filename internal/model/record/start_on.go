package record

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"
)

// AnnotationStartOn names the job whose successes start this one.
const AnnotationStartOn = "shardjob/start-on"

// CapabilityStartOn is required by a job that has AnnotationStartOn.
const CapabilityStartOn = "start-on"

// StartOn returns the value of AnnotationStartOn, or "".
func (s *Settings) StartOn() string { return s.Annotations[AnnotationStartOn] }

// FindScheduleSource returns the settings of the job whose schedule gives job its fire times: it follows the owners of
// steps and AnnotationStartOn. It returns nil if lookup does for a job on that path, or if the path is a cycle.
func FindScheduleSource(job string, lookup func(job string) *Active) *Active {
	for visited := map[string]bool{}; !visited[job]; {
		visited[job] = true
		switch active := lookup(job); {
		case active == nil:
			return nil
		case active.Owner() != "":
			job = active.Owner()
		case active.StartOn() != "":
			job = active.StartOn()
		default:
			return active
		}
	}
	return nil
}

const startOnRequestPrefix = "start-on-"

// DeriveStartOnRequestID returns the ID of the request for the success of upstream's fire. upstreamRequest is the
// request that completed the fire, or empty for the schedule. The ID has no revision, so it is the same after a restore.
func DeriveStartOnRequestID(upstream string, fire Time, upstreamRequest string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %s", upstream, int64(fire), upstreamRequest))
	return startOnRequestPrefix + hex.EncodeToString(sum[:10])
}

// IsStartOnRequest reports whether id comes from DeriveStartOnRequestID.
func IsStartOnRequest(id string) bool { return strings.HasPrefix(id, startOnRequestPrefix) }

// StartOnFollowerPrefix, with the name of a job that has AnnotationStartOn, names that job's follower of the upstream
// ledger.
const StartOnFollowerPrefix = "start-on@"

// StartOnState says which upstream successes have started a job. It is stored at execution/<job>/start-on, in the
// transaction of each request, so a follower that replays the ledger repeats none.
type StartOnState struct {
	Format
	Upstream string `json:"upstream"`
	// Began is the revision at which the job got its AnnotationStartOn. Earlier successes start nothing.
	Began int64 `json:"began"`
	// Rev is the ledger revision of the newest success that has a request, and Fires has the fires of that revision
	// that have one.
	Rev   int64  `json:"rev,omitzero"`
	Fires []Time `json:"fires,omitempty"`
}
