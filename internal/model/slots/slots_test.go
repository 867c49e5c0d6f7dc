package slots

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
)

// drainQueue grants and releases every ticket, and returns their values in order.
func drainQueue(q *Queue[string]) (order []string) {
	for t := q.Grant(); t != nil; t = q.Grant() {
		order = append(order, t.Value)
		q.Release(t)
	}
	return order
}

func TestSlotsAreGrantedByPriorityThenFIFO(t *testing.T) {
	q := &Queue[string]{Limit: 1}
	q.Add("low", "job", Rank(-1, 2), false)
	q.Add("first", "job", Rank(0, 0), false)
	q.Add("second", "job", Rank(0, 0), false)
	q.Add("of a high job", "job", Rank(0, 1), false)
	q.Add("off the scale", "job", Rank(9, -9), false)
	if got, want := drainQueue(q), []string{"off the scale", "of a high job", "first", "second", "low"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestTheJobWithTheFewestSlotsGoesFirst(t *testing.T) {
	q := &Queue[string]{Limit: 3}
	var granted []*Ticket[string]
	for range 100 {
		q.Add("wide", "wide", 0, false)
	}
	for range q.Limit {
		granted = append(granted, q.Grant())
	}
	q.Add("narrow 1", "narrow", 0, false)
	q.Add("narrow 2", "narrow", 0, false)
	q.Add("other", "other", 0, false)
	q.Release(granted[0])
	if got, want := drainQueue(q)[:4], []string{"narrow 1", "other", "narrow 2", "wide"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestALowPriorityIsNotStarved(t *testing.T) {
	q := &Queue[string]{Limit: 1}
	q.Add("low", "job", Rank(-2, -2), false)
	for range 3 * maxOvertakes {
		q.Add("high", "job", Rank(2, 2), false)
	}
	if got := slices.Index(drainQueue(q), "low"); got != maxOvertakes {
		t.Errorf("it was overtaken %d times", got)
	}
}

func TestIsolatedTicketsRunOneAtATimeAndBlockNoOthers(t *testing.T) {
	q := &Queue[string]{}
	a, b, c := q.Add("a", "job", 0, true), q.Add("b", "job", 0, true), q.Add("c", "job", 0, true)
	q.Add("ordinary", "job", 0, false)
	if granted := []*Ticket[string]{q.Grant(), q.Grant()}; !slices.Contains(granted, a) || slices.Contains(granted, nil) || q.Grant() != nil {
		t.Fatal("want slots for the first isolated ticket and the ordinary one, and no more")
	}
	if q.EndIsolation(a); q.Grant() != b || q.Grant() != nil {
		t.Fatal("want the second isolated ticket after EndIsolation of the first")
	}
	if q.Release(a); q.Grant() != nil {
		t.Fatal("releasing a ticket after EndIsolation admitted another isolated ticket")
	}
	if q.Release(b); q.Grant() != c {
		t.Fatal("want the last isolated ticket after the second is released")
	}
}

func TestNoSlotIsLeakedOrGrantedTwice(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		q := &Queue[bool]{Limit: 1 + random.IntN(3)} // the value is true for an isolated ticket
		all := []*Ticket[bool]{nil}
		var waiting, granted []*Ticket[bool]
		for range 200 {
			switch random.IntN(3) {
			case 0:
				isolated := random.IntN(4) == 0
				ticket := q.Add(isolated, strconv.Itoa(random.IntN(3)), Rank(random.IntN(5)-2, 0), isolated)
				all, waiting = append(all, ticket), append(waiting, ticket)
			case 1:
				ticket := all[max(0, len(all)-1-random.IntN(8))]
				q.Release(ticket)
				same := func(other *Ticket[bool]) bool { return other == ticket }
				waiting, granted = slices.DeleteFunc(waiting, same), slices.DeleteFunc(granted, same)
			default:
				isolated := func(other *Ticket[bool]) bool { return other.Value }
				blocked := func(other *Ticket[bool]) bool { return other.Value && slices.ContainsFunc(granted, isolated) }
				eligible := slices.DeleteFunc(slices.Clone(waiting), blocked)
				if ticket := q.Grant(); ticket == nil && (len(eligible) == 0 || len(granted) == q.Limit) {
					continue
				} else if !slices.Contains(eligible, ticket) {
					t.Fatalf("seed %d: granted %+v, with %d eligible and %d slots in use", seed, ticket, len(eligible), len(granted))
				} else {
					i := slices.Index(waiting, ticket)
					waiting, granted = slices.Delete(waiting, i, i+1), append(granted, ticket)
				}
			}
			if q.Waiting() != len(waiting) || q.Free() != q.Limit-len(granted) {
				t.Fatalf("seed %d: %d wait and %d are free, want %d and %d", seed, q.Waiting(), q.Free(), len(waiting), q.Limit-len(granted))
			}
		}
	}
}
