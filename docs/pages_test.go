// Package docs holds only tests, which check the manual against the code.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var module = os.DirFS("..")

// page is a Markdown file, named by its path in the module.
type page struct {
	name  string
	text  string
	prose string // text without its code blocks
	code  []block
}

// block is a fenced block of Go.
type block struct {
	page string
	line int
	text string
}

var (
	fence      = regexp.MustCompile("(?ms)^ *```(\\w*)\n(.*?)^ *```$")
	inlineCode = regexp.MustCompile("`[^`\n]*`")
	link       = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)`)
	notInSlug  = regexp.MustCompile(`[^\pL\pN _-]`)
	testName   = regexp.MustCompile("`(Test[A-Z]\\w*)`")
	testFunc   = regexp.MustCompile(`(?m)^func (Test\w+)\(`)
)

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readPage(t *testing.T, name string) page {
	t.Helper()
	data, err := fs.ReadFile(module, name)
	requireNoError(t, err)
	text := string(data)
	p := page{name: name, text: text, prose: fence.ReplaceAllString(text, "")}
	for _, indexes := range fence.FindAllStringSubmatchIndex(text, -1) {
		if text[indexes[2]:indexes[3]] == "go" {
			p.code = append(p.code, block{name, 1 + strings.Count(text[:indexes[4]], "\n"), text[indexes[4]:indexes[5]]})
		}
	}
	return p
}

// readPages returns the README, CONTRIBUTING.md and the pages in docs.
func readPages(t *testing.T) []page {
	t.Helper()
	names, err := fs.Glob(module, "docs/*.md")
	requireNoError(t, err)
	pages := []page{readPage(t, "README.md"), readPage(t, "CONTRIBUTING.md")}
	for _, name := range names {
		pages = append(pages, readPage(t, name))
	}
	return pages
}

// listAnchors returns the anchors that GitHub generates for the page's headings.
func (p page) listAnchors() (anchors []string) {
	for _, match := range heading.FindAllStringSubmatch(p.prose, -1) {
		anchors = append(anchors, strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return anchors
}

func TestRelativeLinksResolve(t *testing.T) {
	t.Parallel()
	for _, p := range append(readPages(t), readPage(t, "CHANGELOG.md")) {
		for _, match := range link.FindAllStringSubmatch(inlineCode.ReplaceAllString(p.prose, ""), -1) {
			if strings.Contains(match[1], "://") {
				continue
			}
			file, anchor, _ := strings.Cut(match[1], "#")
			target := p.name
			if file != "" {
				target = path.Join(path.Dir(p.name), file)
			}
			if _, err := fs.Stat(module, target); err != nil {
				t.Errorf("%s links to %s, which does not exist", p.name, target)
			} else if anchor != "" && !slices.Contains(readPage(t, target).listAnchors(), anchor) {
				t.Errorf("%s links to #%s, which is not a heading of %s", p.name, anchor, target)
			}
		}
	}
}

func TestReadmeAndIndexLinkToEveryPage(t *testing.T) {
	t.Parallel()
	readme, index := readPage(t, "README.md"), readPage(t, "docs/README.md")
	for _, p := range readPages(t) {
		baseName, isInDocs := strings.CutPrefix(p.name, "docs/")
		if !isInDocs {
			continue
		}
		if !strings.Contains(readme.prose, "]("+p.name+")") {
			t.Errorf("%s has no link to %s", readme.name, p.name)
		}
		if p.name != index.name && !strings.Contains(index.prose, "]("+baseName+")") {
			t.Errorf("%s has no link to %s", index.name, p.name)
		}
	}
}

func TestNamedTestsExist(t *testing.T) {
	t.Parallel()
	exists := map[string]bool{}
	requireNoError(t, fs.WalkDir(module, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case name == ".git" && entry.IsDir():
			return fs.SkipDir
		case !strings.HasSuffix(name, "_test.go"):
			return nil
		}
		source, err := fs.ReadFile(module, name)
		for _, match := range testFunc.FindAllStringSubmatch(string(source), -1) {
			exists[match[1]] = true
		}
		return err
	}))
	nameCount := 0
	for _, p := range readPages(t) {
		for _, match := range testName.FindAllStringSubmatch(p.prose, -1) {
			if nameCount++; !exists[match[1]] {
				t.Errorf("%s names %s, which does not exist", p.name, match[1])
			}
		}
	}
	if nameCount == 0 {
		t.Error("found no test name on any page")
	}
}
