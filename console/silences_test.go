package console

import (
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func TestAMatchingNameHasTheLiteralEndsOfItsPattern(t *testing.T) {
	const name = "pay-eu"
	for _, test := range []struct{ pattern, prefix, suffix string }{
		{"pay-eu", "pay-eu", ""}, {"*", "", ""}, {"pay-*", "pay-", ""}, {"*-eu", "", "-eu"}, {"p?y*u", "p", "u"},
		{"pay-[a-f]u", "pay-", "u"}, {"[^x]ay-e[u]", "", ""}, {`pay\-eu`, "pay", "-eu"},
	} {
		prefix, suffix := findLiteralEnds(test.pattern)
		if prefix != test.prefix || suffix != test.suffix {
			t.Errorf("findLiteralEnds(%q) = %q, %q, expected %q, %q", test.pattern, prefix, suffix, test.prefix, test.suffix)
		}
		if !record.MatchesJob(test.pattern, name, "") || !strings.HasPrefix(name, prefix) || !strings.HasSuffix(name, suffix) {
			t.Errorf("%q does not match %q, or lacks its ends %q and %q", name, test.pattern, prefix, suffix)
		}
	}
}
