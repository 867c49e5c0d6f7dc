package follow

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry/ledger"
)

// requireFires delivers pages with and without a restart after each page and each fire, and compares the fires with
// expected.
func requireFires(t *testing.T, pages []ledger.Page, expected ...string) {
	t.Helper()
	for _, restarts := range []bool{false, true} {
		var actual []string
		b := newFireAggregator(record.Follower{})
		restart := func() {
			var position record.Follower
			if b.fillPosition(&position); restarts {
				decoded, err := record.Decode[record.Follower]([]byte(record.Encode(&position)))
				if err != nil {
					t.Fatal(err)
				}
				b = newFireAggregator(*decoded)
				b.addPages(pages[position.Rev:position.Read], position.Read, time.Now())
			}
		}
		for i := range pages {
			b.addPages(pages[i:i+1], pages[i].Rev, time.Now())
			for restart(); b.peekReady() != nil; restart() {
				fire := b.peekReady()
				line := formatFire(fire)
				if fire.SingleItem {
					line = fmt.Sprintf("item %d: %s", fire.Item, line)
				}
				actual = append(actual, line)
				b.popReady()
			}
		}
		if !slices.Equal(actual, expected) {
			t.Errorf("with restarts=%v the fires are\n%q, expected\n%q", restarts, actual, expected)
		}
	}
}

func TestSingleItemFiresWithOneTimeAreDeliveredSeparately(t *testing.T) {
	t.Parallel()
	newResult := func(item int, fire record.Time, state record.State) record.Result {
		result := newRunResult(item, fire, state)
		result.Total = 1
		return result
	}
	pages := newPages(3, newResult(0, 5000, record.Succeeded), newResult(2, 5000, record.Failed), newResult(1, 6000, record.Succeeded))
	pages[0].Add(newResult(1, 5000, record.Succeeded)) // it shares the entry of item 0
	requireFires(t, pages, "item 0: 5-0×0 succeeded map[succeeded:1]", "item 1: 5-0×0 succeeded map[succeeded:1]",
		"item 2: 5-0×0 failed map[failed:1]", "item 1: 6-0×0 succeeded map[succeeded:1]")
}

func TestAnOutOfOrderResultEndsNoOlderFire(t *testing.T) {
	t.Parallel()
	newOutOfOrderResult := func(item int, fire record.Time) record.Result {
		result := newRunResult(item, fire, record.Succeeded)
		result.OutOfOrder = true
		return result
	}
	requireFires(t, newPages(2,
		newRunResult(0, 1000, record.Succeeded), newRunResult(0, 2000, record.Succeeded), newRunResult(0, 3000, record.Succeeded),
		newOutOfOrderResult(1, 2000), newRunResult(1, 1000, record.Failed), newRunResult(1, 3000, record.Succeeded),
	), "2-0×0 succeeded map[succeeded:2]", "1-0×0 failed map[failed:1 succeeded:1]", "3-0×0 succeeded map[succeeded:2]")

	// Item 0's skip of the second fire is inside a span, which the third fire must not drop.
	requireFires(t, newPages(2,
		newSkipResult(0, 1000, 2000), newRunResult(1, 1000, record.Succeeded), newRunResult(0, 3000, record.Succeeded),
		newOutOfOrderResult(1, 3000), newRunResult(1, 2000, record.Succeeded),
	), "1-0×0 skipped map[skipped:1 succeeded:1]", "3-0×0 succeeded map[succeeded:2]", "2-0×0 skipped map[skipped:1 succeeded:1]")
}
