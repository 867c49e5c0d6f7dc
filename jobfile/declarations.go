package jobfile

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

type declarationKind string

const (
	jobDeclaration     declarationKind = "job"
	routeDeclaration   declarationKind = "route"
	poolDeclaration    declarationKind = "pool"
	historyDeclaration declarationKind = "history"
)

type declarationKey struct {
	kind declarationKind
	name string
}

// declaration is a part of a file that concerns the whole namespace.
type declaration struct {
	declarationKey
	// value is empty if only one declaration can have the key. Otherwise all must have the same value.
	value string
	// path is the YAML path at which a conflict is reported.
	path string
}

// String returns the element of [ValidVersion.Declarations].
func (d declaration) String() string {
	return strings.TrimSpace(string(d.kind) + " " + d.name + " " + d.value)
}

// claim is a declaration with its file.
type claim struct {
	declaration
	owner *builder
}

func (b *builder) declare(kind declarationKind, name, value, path string) {
	d := declaration{declarationKey{kind, name}, value, path}
	b.declarations = append(b.declarations, d)
	b.claims[d.declarationKey] = append(b.claims[d.declarationKey], claim{d, b})
}

// checkDeclarations reports each declaration that contradicts the one with the highest rank, or else the first.
func (l *linker) checkDeclarations() {
	winners := map[declarationKey]claim{}
	for _, b := range l.builders {
		for _, d := range b.declarations {
			claims := l.claims[d.declarationKey]
			if len(claims) == 1 {
				continue
			}
			winner, isKnown := winners[d.declarationKey]
			if !isKnown {
				winner = slices.MaxFunc(claims, func(a, b claim) int { return cmp.Compare(a.getRank(), b.getRank()) })
				winners[d.declarationKey] = winner
			}
			if c := (claim{d, b}); c != winner && (d.value == "" || d.value != winner.value) {
				c.reportConflict(winner)
			}
		}
	}
}

// getRank is highest for the claim that is in effect, so that a new one never displaces it.
func (c claim) getRank() int {
	b := c.owner
	if _, wasDeclared := slices.BinarySearch(b.state.Files[b.version.getBaseName()].Declarations, c.String()); wasDeclared {
		return 3
	}
	if b.runningJobs == nil {
		b.runningJobs = map[string]bool{}
		for _, entry := range b.file.Entries {
			if digest := b.state.TaskDigests[entry.Job.Name]; digest != "" && digest == entry.TaskDigest() {
				b.runningJobs[entry.Job.Name], b.runningJobs[cmp.Or(entry.Workflow, entry.Job.Name)] = true, true
			}
		}
	}
	if c.kind == jobDeclaration && b.runningJobs[c.name] {
		return 2
	}
	return min(len(b.runningJobs), 1)
}

func (c claim) reportConflict(winner claim) {
	location := fmt.Sprintf("at %s:%d", winner.owner.version.path, winner.owner.findLine(winner.path))
	if winner.owner.version.isRetained {
		location += " in that file's last valid version"
	}
	switch b := c.owner; {
	case c.kind == poolDeclaration:
		b.addError(c.path, "the size %s conflicts with the size %s %s; declare the pool once, or with one size", c.value, winner.value, location)
	case c.kind == historyDeclaration:
		b.addError(c.path, "it differs from the history %s; a directory has one history, which covers all its files", location)
	case strings.HasSuffix(c.path, ".renamed_from"):
		b.addError(c.path, "the name %q is still used %s", c.name, location)
	case strings.HasSuffix(winner.path, ".renamed_from"):
		b.addError(c.path, "the name is reserved by renamed_from %s", location)
	default:
		b.addError(c.path, "the name is already used %s", location)
		b.markInvalid(strings.TrimSuffix(c.path, ".name")) // a workflow's steps are duplicates too
	}
}
