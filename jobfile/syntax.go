package jobfile

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var lineEndingReplacer = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// readText returns the text in r without a byte-order mark, and with line endings normalized to LF.
func readText(name string, r io.Reader) (string, error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(r, transform.Chain(unicode.BOMOverride(transform.Nop), encoding.UTF8Validator)), maxFileBytes+1))
	if len(data) > maxFileBytes {
		return "", fmt.Errorf("%s is larger than the limit of %d MiB", name, maxFileBytes>>20)
	}
	text := lineEndingReplacer.Replace(string(data))
	if errors.Is(err, encoding.ErrInvalidUTF8) {
		return "", Diagnostics{{name, strings.Count(text, "\n") + 1, "this line is not valid UTF-8; save the file as UTF-8"}}
	}
	return text, err
}

// parseDocuments returns the root of each non-empty YAML document.
func parseDocuments(text string) (roots []*yaml.Node, err error) {
	for stream := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		if err := stream.Decode(&document); errors.Is(err, io.EOF) {
			return roots, nil
		} else if err != nil {
			return nil, err
		}
		if root := document.Content[0]; !isNull(root) {
			roots = append(roots, root)
		}
	}
}

// parse returns the file's only document, or reports an error and returns nil.
func (d *decoder) parse(text string) *yaml.Node {
	roots, err := parseDocuments(text)
	switch {
	case err != nil:
		d.reportSyntaxError(text, err)
	case len(roots) == 0:
		d.addErrorAtLine(1, "", `the file is empty; start it with "jobs:", or write "jobs: []" to run none`)
	case len(roots) > 1:
		d.addErrorAtLine(roots[1].Line, "", `a second document starts here; remove the "---" above and join the two`)
	default:
		if _, ok := d.measureExpansion(roots[0], map[*yaml.Node]expandedSize{}); ok {
			d.emptyTags = findEmptyTags(text)
			return roots[0]
		}
	}
	return nil
}

// findEmptyTags returns the position of each lone "!". The parser drops one that starts a value as an empty tag, so
// `shell: ! grep …` would run with its exit status inverted.
func findEmptyTags(text string) map[[2]int]bool {
	found := map[[2]int]bool{}
	line, column := 1, 1
	for i, c := range text {
		if c == '!' && (strings.HasPrefix(text[i:], "! ") || strings.HasPrefix(text[i:], "!\t")) {
			found[[2]int{line, column}] = true
		}
		if column++; strings.ContainsRune("\n\u0085\u2028\u2029", c) {
			line, column = line+1, 1
		}
	}
	return found
}

var (
	yamlErrorPrefix     = regexp.MustCompile(`^yaml: (line \d+: )?`)
	unicodeSpacePattern = regexp.MustCompile(`(^[ -]*|:)[\x{a0}\x{202f}\x{3000}]`)
	// syntaxHints are tried in order against the invalid line. The first match applies.
	syntaxHints = []struct {
		line *regexp.Regexp
		hint string
	}{
		{regexp.MustCompile(`^ *\t`), "indent with spaces, not tabs"},
		{regexp.MustCompile("^```"), "remove the fence lines that were copied with the text"},
		{regexp.MustCompile(`\bcron:\s*[*@?]`), `put the schedule in quotes, as in cron: "*/5 * * * *"`},
		{regexp.MustCompile(`^\s*([\d*/,-]+\s+){3}`), `if this is a crontab, convert it with "shardjob crontab"`},
		{regexp.MustCompile(`^[\s-]*\w+:\s+("[^"\\]*"|'[^']*')\s*(#.*)?$`), "check the indentation"},
		{regexp.MustCompile(`"[^"]*\\[^"]*"`), `a backslash in double quotes starts an escape; use single quotes`},
		{regexp.MustCompile(`\w:\s+([*@%!&\[{` + "`" + `"'].*|.*:(\s.*)?)$`), `if the value is one string, put all of it in quotes, or below a "|"`},
		{regexp.MustCompile(``), "check the indentation, and the quotes and brackets up to here"},
	}
)

// reportSyntaxError reports err at the end of the shortest prefix of text that produces it. The parser's own line
// number is often that of the enclosing block, or missing.
func (d *decoder) reportSyntaxError(text string, err error) {
	lines := strings.SplitAfter(text, "\n")
	lineIndex := sort.Search(len(lines)-1, func(i int) bool {
		_, prefixErr := parseDocuments(strings.Join(lines[:i+1], ""))
		return prefixErr != nil && prefixErr.Error() == err.Error()
	})
	// An unterminated quote causes an error only at the next quote.
	prefix := strings.Join(lines[:lineIndex], "")
	if _, unterminatedErr := parseDocuments(prefix); unterminatedErr != nil && strings.Contains(unterminatedErr.Error(), "end of stream") {
		d.reportSyntaxError(prefix, unterminatedErr)
		return
	}
	problem := yamlErrorPrefix.ReplaceAllString(err.Error(), "")
	switch {
	case strings.Contains(problem, "control characters"):
		d.addErrorAtLine(lineIndex+1, "", "%s; save the file as UTF-8 text", problem)
	case strings.Contains(problem, "unknown anchor"):
		d.addErrorAtLine(lineIndex+1, "", "%s; define it above with &, or put a string that starts with * in quotes", problem)
	case unicodeSpacePattern.MatchString(lines[lineIndex]) || lineIndex > 0 && unicodeSpacePattern.MatchString(lines[lineIndex-1]):
		d.addErrorAtLine(lineIndex+1, "", "this is not valid YAML (%s); this line or the one above has a no-break or wide space, so type its spaces again", problem)
	default:
		for _, h := range syntaxHints {
			if h.line.MatchString(strings.TrimSuffix(lines[lineIndex], "\n")) {
				d.addErrorAtLine(lineIndex+1, "", "this is not valid YAML (%s); %s", problem, h.hint)
				return
			}
		}
	}
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func resolveAlias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

type mappingEntry struct{ key, value *yaml.Node }

// listMappingEntries returns the entries of n, followed by those merged with "<<" that n does not override.
func (d *decoder) listMappingEntries(n *yaml.Node, path string) []mappingEntry {
	var entries []mappingEntry
	var merged []*yaml.Node
	lines := map[string]int{}
	for i := 0; i < len(n.Content); i += 2 {
		key, value := resolveAlias(n.Content[i]), n.Content[i+1]
		switch {
		case key.Kind != yaml.ScalarNode:
			d.addErrorAtLine(key.Line, path, "a key must be a scalar; put a string with braces in quotes")
		case key.ShortTag() == "!!merge" && resolveAlias(value).Kind == yaml.SequenceNode:
			merged = append(merged, resolveAlias(value).Content...)
		case key.ShortTag() == "!!merge":
			merged = append(merged, value)
		case lines[key.Value] != 0:
			d.addErrorAtLine(key.Line, path, "duplicate key %.40q, first set on line %d", key.Value, lines[key.Value])
		default:
			lines[key.Value], entries = key.Line, append(entries, mappingEntry{key, value})
		}
	}
	for _, source := range merged {
		if resolveAlias(source).Kind != yaml.MappingNode {
			d.addErrorAtLine(source.Line, path, `"<<" takes a mapping, as in "<<: *defaults"`)
			continue
		}
		for _, p := range d.listMappingEntries(resolveAlias(source), path) {
			if lines[p.key.Value] == 0 {
				lines[p.key.Value], entries = p.key.Line, append(entries, p)
			}
		}
	}
	return entries
}

// These limits reject recursive anchors and exponential alias expansion.
const (
	maxDepth  = 40
	maxValues = 2_000_000
)

// expandedSize is the size of a node with its aliases expanded. A long string counts as several values.
type expandedSize struct{ values, depth int }

// measureExpansion reports the first node that exceeds a limit and returns false. It visits each node once.
func (d *decoder) measureExpansion(n *yaml.Node, anchors map[*yaml.Node]expandedSize) (expandedSize, bool) {
	e := expandedSize{values: 1 + len(n.Value)/64}
	if n.Kind == yaml.AliasNode {
		if e = anchors[n.Alias]; e.values == 0 {
			d.addErrorAtLine(n.Line, "", "the anchor %.40q contains itself", n.Value)
		}
		return e, e.values > 0
	}
	for _, child := range n.Content {
		inner, ok := d.measureExpansion(child, anchors)
		if !ok {
			return e, false
		}
		if e = (expandedSize{e.values + inner.values, max(e.depth, inner.depth+1)}); e.values > maxValues || e.depth > maxDepth {
			d.addErrorAtLine(child.Line, "", "with its aliases expanded, this has more than %d values or %d levels", maxValues, maxDepth)
			return e, false
		}
	}
	if n.Anchor != "" {
		anchors[n] = e
	}
	return e, true
}
