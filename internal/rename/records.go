package rename

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/shardjob/shardjob/internal/backup"
	"github.com/shardjob/shardjob/internal/fanoutstore"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/workflowstore"
)

// These match a path, which is a key without its namespace and its job's name, such as "execution/items/5/0".
var (
	// The revisions in these records are those of ledger pages, which keep them, or there are none.
	untranslatedPath = regexp.MustCompile(`^(execution/(followers/|following/|outcomes/|trimmed$)|fanouts/data/|timers/)`)
	itemPath         = regexp.MustCompile(`^execution/items/\d+/\d+$`)
)

func isWorkflowHead(path string) bool {
	return strings.HasPrefix(path, "execution/"+workflowstore.KeyPrefix+"heads/")
}

// getPath returns a key of job without its namespace and job.
func (m *mover) getPath(job, key string) string {
	directory, rest, _ := strings.Cut(key[len(m.reg.Prefixes.Namespace):], "/")
	return directory + rest[len(job):]
}

// translateRequestRevisions returns a key of job and its value with each revision of a request replaced.
func (m *mover) translateRequestRevisions(job, key string, value []byte, translate func(rev int64) int64) (newKey string, newValue []byte) {
	if untranslatedPath.MatchString(m.getPath(job, key)) {
		return key, value
	}
	namespace := m.reg.Prefixes.Namespace
	relativeKey, value := backup.TranslateRevisions([]byte(key[len(namespace):]), value, translate)
	return namespace + string(relativeKey), value
}

// addFormerName records the old name in a key of the new one, if ids were derived from it: those of runs, of a
// fan-out's tasks, and of a workflow's step requests. rev is the revision of the old key.
func (m *mover) addFormerName(key string, value []byte, rev int64) (newKey string, newValue []byte) {
	setName := func(formerJob *string) { *formerJob = cmp.Or(*formerJob, m.From) }
	switch path := m.getPath(m.To, key); {
	case strings.HasPrefix(path, "execution/runs/"):
		firstRev, isMoved := record.ParsePageRev([]byte(key), rev)
		prefix := m.reg.LedgerKey(m.To)
		if key = prefix + record.FormatMovedPageName(key[len(prefix):], firstRev); !isMoved {
			value = record.NestMovedPage(m.From, value)
		}
	case itemPath.MatchString(path):
		value = rewrite(value, func(item *record.Item) {
			item.Lease = 0 // a live lease would keep the item from its next holder
			for i := range item.Open {
				setName(&item.Open[i].FormerJob)
			}
			if item.LastFailure != nil {
				setName(&item.LastFailure.FormerJob)
			}
		})
	case strings.HasPrefix(path, "execution/checkpoints/"):
		value = rewrite(value, func(checkpoint *record.Checkpoint) { setName(&checkpoint.FormerJob) })
	case isWorkflowHead(path):
		value = rewrite(value, func(head *workflowstore.Head) { setName(&head.FormerJob) })
	case strings.HasPrefix(path, "fanouts/states/"):
		value = rewrite(value, func(state *fanoutstore.State) { setName(&state.FormerJob) })
	}
	return key, value
}

// rewrite returns value after change. An unreadable record stays as it is, and its reader reports it.
func rewrite[R record.Record](value []byte, change func(*R)) []byte {
	decoded, err := record.Decode[R](value)
	if err != nil {
		return value
	}
	change(decoded)
	return []byte(record.Encode(decoded))
}
