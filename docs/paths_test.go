package docs

import (
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	// pathToken matches a whole word that may be a path, so that a URL or an etcd key is never matched from its middle.
	pathToken = regexp.MustCompile(`[\w./:<>…{}$*-]+`)
	// relativePath excludes the tokens that are absolute, or that contain a scheme or a placeholder.
	relativePath = regexp.MustCompile(`^(\./)?[\w.][\w.-]*(/[\w.-]+)*/?$`)
	linkTarget   = regexp.MustCompile(`\]\([^)\s]+\)`)
)

// readerFiles are the files that a reader of the manual creates, and that the module does not contain.
var readerFiles = []string{"main.go"}

// findSourcePaths returns the module paths that text names, in prose or in a code block. A source path is a Go file,
// or a path with a slash whose first element is in topLevelDirectories. Link targets are relative to their page, so
// TestRelativeLinksResolve checks those.
func findSourcePaths(text string, topLevelDirectories []string) (paths []string) {
	for _, token := range pathToken.FindAllString(linkTarget.ReplaceAllString(text, "]"), -1) {
		token = strings.TrimRight(token, ".:…") // also removes the "..." of a package pattern
		if !relativePath.MatchString(token) || strings.HasPrefix(token, "..") || slices.Contains(readerFiles, token) {
			continue
		}
		firstElement, _, _ := strings.Cut(strings.TrimPrefix(token, "./"), "/")
		if path.Ext(token) == ".go" || strings.Contains(token, "/") && slices.Contains(topLevelDirectories, firstElement) {
			paths = append(paths, path.Clean(token))
		}
	}
	return paths
}

func TestFindSourcePaths(t *testing.T) {
	t.Parallel()
	text := "See `internal/engine/holder.go`, gate.go and [the example](../examples/etl). Save `main.go`.\n" +
		"go test ./registry/... ./internal/missing\n" +
		"Not paths: `config/<job>/spec`, https://example.com/internal/a.go, /internal/a, ./export.sh, registry."
	got := findSourcePaths(text, []string{"examples", "internal", "registry"})
	want := []string{"internal/engine/holder.go", "gate.go", "registry", "internal/missing"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNamedSourcePathsExist(t *testing.T) {
	t.Parallel()
	entries, err := fs.ReadDir(module, ".")
	requireNoError(t, err)
	var topLevelDirectories []string
	for _, entry := range entries {
		if entry.IsDir() {
			topLevelDirectories = append(topLevelDirectories, entry.Name())
		}
	}
	pathCount := 0
	for _, p := range readPages(t) {
		for _, name := range findSourcePaths(p.text, topLevelDirectories) {
			pathCount++
			if _, err := fs.Stat(module, name); err != nil {
				t.Errorf("%s names %s, which does not exist", p.name, name)
			}
		}
	}
	if pathCount == 0 {
		t.Error("found no source path on any page")
	}
}
