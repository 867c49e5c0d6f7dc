package console

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/html"
)

// crawledPage is a page that links lead to.
type crawledPage struct {
	path, name string
	// features has the page's name, and each combination of a tag and a class in its markup.
	features map[string]bool
}

// crawl follows the links from paths, and fails the test if one is broken. Of the links that differ only in a
// parameter's value, other than the namespace, the job or the id, it follows the first from each class of link.
func (s *site) crawl(paths ...string) (pages []crawledPage) {
	s.t.Helper()
	seen := map[string]bool{}
	for queue := slices.Clone(paths); len(queue) > 0; queue = queue[1:] {
		address := must(url.Parse(queue[0]))
		status, body := s.get(queue[0])
		if status != http.StatusOK && !slices.Contains(paths, queue[0]) {
			_, message, _ := strings.Cut(body, "data-error=")
			s.t.Errorf("a link leads to %s, which has status %d: %.200s", queue[0], status, message)
			continue
		}
		current := crawledPage{queue[0], address.Path, map[string]bool{address.Path: true}}
		for node := range must(html.Parse(strings.NewReader(body))).Descendants() {
			if node.Type != html.ElementNode {
				continue
			}
			class := getAttribute(node, "class")
			current.features[node.Data+"."+class] = true
			link := must(url.Parse(getAttribute(node, "href")))
			if node.Data != "a" || link.IsAbs() || link.Path == "" || strings.HasPrefix(link.Path, "api/") {
				continue
			}
			query := link.Query()
			jobOfRun, _, _ := strings.Cut(query.Get("id"), ":")
			if kind := fmt.Sprint(link.Path, slices.Sorted(maps.Keys(query)), query["namespace"], query["job"], jobOfRun, class); !seen[kind] {
				seen[kind], link.Fragment = true, ""
				queue = append(queue, link.String())
			}
		}
		pages = append(pages, current)
	}
	return pages
}

func getAttribute(node *html.Node, name string) string {
	if i := slices.IndexFunc(node.Attr, func(a html.Attribute) bool { return a.Key == name }); i >= 0 {
		return node.Attr[i].Val
	}
	return ""
}

// selectCoveringPages returns few of pages that together have all their features. It consumes pages.
func selectCoveringPages(pages []crawledPage) (selected []crawledPage) {
	for {
		best := slices.MaxFunc(pages, func(a, b crawledPage) int { return len(a.features) - len(b.features) })
		if len(best.features) == 0 {
			return selected
		}
		selected = append(selected, best)
		covered := maps.Clone(best.features)
		for _, page := range pages {
			maps.DeleteFunc(page.features, func(feature string, _ bool) bool { return covered[feature] })
		}
	}
}
