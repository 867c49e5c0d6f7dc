package record

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// AnnotationRenamedFrom names the job whose state this one takes over. In an Active it means that this has happened,
// or that there was no such state.
const AnnotationRenamedFrom = "shardjob/renamed-from"

// RenamedFrom returns the value of AnnotationRenamedFrom, or "".
func (s *Settings) RenamedFrom() string { return s.Annotations[AnnotationRenamedFrom] }

// Rename replaces the Active of both names while a job's keys move, and then stays under the old name until that is
// deleted. It does not decode as an Active, so no instance of any release runs, assigns or rewrites such a job.
type Rename struct {
	Format
	From string `json:"renamed_from"`
	To   string `json:"renamed_to"`
	// Notice has the member name of Active.Since, so that an older release quotes it in its decode error.
	Notice  string `json:"since"`
	Started Time   `json:"started"`
	// Ended is zero until every key has moved.
	Ended Time `json:"ended,omitzero"`
	// Owner is the old name of the job's owner, if both are renamed together.
	Owner string `json:"owner,omitzero"`
	// KeepsStartOn is set if both names start on the same job, which can have been renamed too.
	KeepsStartOn bool `json:"keeps_start_on,omitzero"`

	// Active is the job's last. Only the old name has it, until Ended.
	Active *Active `json:"active,omitzero"`
	// Lease is that of the instance that moves the keys. Only the new name has it.
	Lease int64 `json:"lease,omitzero"`
}

// NewRename returns a rename that starts now.
func NewRename(from, to string, now Time) Rename {
	return Rename{From: from, To: to, Started: now, Notice: "job " + from + " is renamed to " + to}
}

// DecodeRename returns the Rename in the value of an active key, or nil if it has none.
func DecodeRename(value []byte) *Rename {
	if !bytes.HasPrefix(value, []byte(`{"v":1,"renamed_from":`)) {
		return nil
	}
	rename, _ := Decode[Rename](value) // a damaged one is reported as an unreadable Active
	return rename
}

// IsMoving reports whether r, which may be nil, has started and not ended.
func (r *Rename) IsMoving() bool { return r != nil && r.Ended == 0 }

// KeyRenameWait is the key under config/<job>/ that holds a RenameWait.
const KeyRenameWait = "waiting"

// RenameWait says why a job with AnnotationRenamedFrom does not run yet. It is on the lease of Instance.
type RenameWait struct {
	Format
	From     string `json:"from"`
	Instance string `json:"instance"`
	// Reason completes the sentence "It does not run, because …".
	Reason string `json:"reason"`
	// IsConflict is set if only an operator or a change of the job can end the wait.
	IsConflict bool `json:"conflict,omitzero"`
}

// GetRunID returns the RunID of a result in the ledger of job.
func (r *Result) GetRunID(job string) string {
	return RunID(cmp.Or(r.FormerJob, job), r.Fire, r.Item, r.Request)
}

// MovedPage is the content of a page that a rename has moved. It is nested so that the followers of an older release,
// which would take it for a new page, find no result in it.
type MovedPage struct {
	// Job is the name under which Page was written.
	Job  string `json:"job"`
	Page *Page  `json:"page"`
}

// NestMovedPage returns the value of a page that was written under the name job, for its new name. An unreadable value
// stays as it is.
func NestMovedPage(job string, value []byte) []byte {
	page, err := Decode[Page](value)
	if err != nil {
		return value
	}
	outer := Encode(&Page{Instance: page.Instance, Epoch: page.Epoch, Count: page.Count})
	// value is copied as text, which keeps its buffered results compact.
	return fmt.Appendf(nil, `%s,"moved":{"job":%q,"page":%s}}`, strings.TrimSuffix(outer, "}"), job, value)
}

// expandMoved replaces p with the nested page.
func (p *Page) expandMoved() {
	if p.Moved == nil || p.Moved.Page == nil {
		return
	}
	job := p.Moved.Job
	*p = *p.Moved.Page
	p.expandBuffered()
	p.Moved = &MovedPage{Job: job}
	for i := range p.Entries {
		p.Entries[i].FormerJob = cmp.Or(p.Entries[i].FormerJob, job)
	}
}

// FormatMovedPageName returns the name of a moved page that was first written at rev. A zero rev stands for the
// revision of the page's key. name can be that of a moved page.
func FormatMovedPageName(name string, rev int64) string {
	written, rest, _ := strings.Cut(name, "-")
	lease, rest, _ := strings.Cut(rest, "-")
	lease, _, _ = strings.Cut(lease, "@")
	return fmt.Sprintf("%s-%s@%d-%s", written, lease, rev, rest)
}

// ParsePageRev returns the revision at which a page was first written, given its name or key and that key's revision.
// A follower's position refers to that revision.
func ParsePageRev(key []byte, keyRev int64) (rev int64, isMoved bool) {
	_, rest, isMoved := bytes.Cut(key[bytes.LastIndexByte(key, '/')+1:], []byte("@"))
	if !isMoved {
		return keyRev, false
	}
	digits, _, _ := bytes.Cut(rest, []byte("-"))
	rev, _ = strconv.ParseInt(string(digits), 10, 64) // zero if it is invalid
	return min(cmp.Or(rev, keyRev), keyRev), true
}
