//go:build unix

package console

import (
	"encoding/json"
	"fmt"
	"html"
	"maps"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// offer is one command line on a page.
type offer struct {
	description, line string
	path              string // of the first page that has it
}

func (o offer) getProgram() string { return strings.Fields(o.line)[0] }

var shellWordPattern = regexp.MustCompile(`(?:'[^']*'|\\'|[^\s'])+`)

// listWords does not support a word with a quote in it.
func (o offer) listWords() []string {
	words := shellWordPattern.FindAllString(o.line, -1)
	for i := range words {
		words[i] = strings.Trim(words[i], "'")
	}
	return words
}

// TestEveryOfferedCommandWorks runs each command on the pages of each of offerStates through a shell, and checks its
// entry of offerEffects. A command that changes anything gets its own copy of the state.
func TestEveryOfferedCommandWorks(t *testing.T) {
	t.Parallel()
	testbed.RequireProgram(t, "etcdctl")
	testbed.BuildProgram(t, "../cmd/shardjob") // before the timeout of any cluster begins
	var mu sync.Mutex
	var executed []offer
	completedStates := 0
	t.Cleanup(func() {
		if completedStates == len(offerStates) && !t.Failed() { // -run can select some states
			checkOfferCoverage(t, executed)
		}
	})
	for _, state := range offerStates {
		t.Run(state.name, func(t *testing.T) {
			t.Parallel()
			offers := testOffers(t, state)
			mu.Lock()
			defer mu.Unlock()
			executed, completedStates = append(executed, offers...), completedStates+1
		})
	}
}

func testOffers(t *testing.T, state offerState) []offer {
	shared := newOfferSite(t, state)
	offers := shared.crawl()
	for _, description := range slices.Concat(state.expected, state.only) {
		if !slices.ContainsFunc(offers, func(o offer) bool { return strings.HasPrefix(o.description, description) }) {
			t.Errorf("no page offers %q; the offers are %q", description, offers)
		}
	}
	var writeIndexes []int
	for i, o := range offers {
		if effect := findOfferEffect(t, o); effect.isReadOnly {
			shared.execute(o, effect)
		} else {
			writeIndexes = append(writeIndexes, i)
		}
	}
	for i, index := range writeIndexes {
		if i == 0 {
			shared.execute(offers[index], findOfferEffect(t, offers[index]))
			continue
		}
		t.Run(offers[index].description+" with "+offers[index].getProgram(), func(t *testing.T) {
			t.Parallel()
			s := newOfferSite(t, state)
			own := s.crawl()
			if len(own) != len(offers) || own[index].description != offers[index].description {
				t.Fatalf("two copies of the state differ:\n%q\n%q", own, offers)
			}
			s.execute(own[index], findOfferEffect(t, own[index]))
		})
	}
	return offers
}

func findOfferEffect(t *testing.T, o offer) offerEffect {
	t.Helper()
	prefixes := slices.DeleteFunc(slices.Sorted(maps.Keys(offerEffects)), func(prefix string) bool { return !strings.HasPrefix(o.description, prefix) })
	if len(prefixes) == 0 {
		t.Fatalf("offerEffects has no entry for %q", o)
	}
	return offerEffects[prefixes[len(prefixes)-1]]
}

// execute runs o as a user's shell would, requires exit code 0, and waits for effect.
func (s *offerSite) execute(o offer, effect offerEffect) {
	s.T.Logf("%s offers %q: %s", o.path, o.description, o.line)
	cmd := exec.Command("sh", "-c", `shardjob() { exec "$0" "$@"; }; `+o.line, testbed.BuildProgram(s.T, "../cmd/shardjob"))
	cmd.Dir, cmd.Env = s.home, []string{"HOME=" + s.home, "PATH=" + os.Getenv("PATH"), "SHARDJOB_HTTP_TOKEN=" + testToken}
	result := offerResult{offer: o, successCountBefore: s.countSuccesses()}
	if !effect.isReadOnly {
		s.isFixed.Store(true)
	}
	process := testbed.StartProcess(s.T, cmd)
	if effect.endsOpenRuns {
		s.gate.Open()
	}
	if !effect.isServer {
		if code := process.Wait(); code != 0 && (effect.isExpectedExit == nil || !effect.isExpectedExit(o, code)) {
			s.T.Fatalf("exit code %d: %s", code, process.Output())
		}
	}
	result.output = process.Output()
	testbed.WaitUntilNoError(s.T, "the effect of "+o.line, func() error { return effect.check(s, result) })
}

var (
	linkPattern        = regexp.MustCompile(`<a [^>]*href="([^"#]+)`)
	commandLinePattern = regexp.MustCompile(`(?s)<div class="line"><code[^>]*>(.*?)</code>`)
)

// crawl returns the distinct commands on the pages that links reach from the job list, in a deterministic order. It
// visits only the state's routes, and requires that each such link works.
func (s *offerSite) crawl() (offers []offer) {
	queue := append([]string{"jobs"}, s.state.paths...)
	for i := 0; i < len(queue); i++ {
		path := queue[i]
		code, body := s.getSite().get(path)
		if code != http.StatusOK {
			s.T.Fatalf("%s: status %d: %s", path, code, body)
		}
		for _, match := range linkPattern.FindAllStringSubmatch(body, -1) {
			link := must(url.Parse(html.UnescapeString(match[1])))
			query := link.Query()
			query.Del("namespace")
			target := strings.TrimSuffix(link.Path+"?"+query.Encode(), "?")
			if slices.Contains(s.state.routes, link.Path) && !slices.Contains(queue, target) {
				queue = append(queue, target)
			}
		}
		for _, o := range s.listPageOffers(path, body) {
			isSelected := s.state.only == nil || slices.ContainsFunc(s.state.only, func(prefix string) bool {
				return o.description == prefix || strings.HasPrefix(o.description, prefix+" ")
			})
			if isSelected && !slices.ContainsFunc(offers, func(other offer) bool { return other.line == o.line }) {
				offers = append(offers, o)
			}
		}
	}
	return offers
}

// listPageOffers returns the commands in a page's JSON, which have descriptions, and those that only its HTML has.
func (s *offerSite) listPageOffers(path, htmlBody string) (offers []offer) {
	_, body := s.getSite().get("api/" + path)
	var walk func(value any)
	walk = func(value any) {
		switch value := value.(type) {
		case []any:
			for _, element := range value {
				walk(element)
			}
		case map[string]any:
			for _, key := range slices.Sorted(maps.Keys(value)) {
				if line, isText := value[key].(string); isText && (key == "shardjob" || key == "etcdctl") {
					offers = append(offers, offer{fmt.Sprint(value["what"]), line, path})
				}
				walk(value[key])
			}
		}
	}
	var decoded any
	checkNoError(s.T, json.Unmarshal([]byte(body), &decoded))
	walk(decoded)
	for _, match := range commandLinePattern.FindAllStringSubmatch(htmlBody, -1) {
		if line := html.UnescapeString(match[1]); !slices.ContainsFunc(offers, func(o offer) bool { return o.line == line }) {
			offers = append(offers, offer{line, line, path})
		}
	}
	return offers
}
