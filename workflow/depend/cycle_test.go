package depend

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"testing"
)

func newRandomCondition(random *rand.Rand, depth int) Condition {
	if depth == 0 || random.IntN(2) == 0 {
		return On(fmt.Sprint(random.IntN(8))).AnyIn([]Window{SameFire, Today, Today, Yesterday}[random.IntN(4)])
	}
	parts := make([]Condition, 1+random.IntN(3))
	for i := range parts {
		parts[i] = newRandomCondition(random, depth-1)
	}
	if random.IntN(3) == 0 {
		return Or(parts...)
	}
	return And(parts...)
}

func TestFindBlockedAgreesWithAFixedPointIteration(t *testing.T) {
	t.Parallel()
	random, cycles := rand.New(rand.NewPCG(1, 2)), 0
	for range 500 {
		g := graph{}
		for job := range 7 {
			g.addCondition(fmt.Sprint(job), newRandomCondition(random, 2))
		}
		want := maps.Clone(g)
		isSatisfiable := func(c Condition) bool { _, is := want[c.Job]; return !is || c.Window.isPast() }
		for range len(g) + 1 {
			for job := range want {
				var unmet bool
				if want[job], unmet = g[job].getUnmet(isSatisfiable); !unmet {
					delete(want, job)
				}
			}
		}
		if cycles += min(len(want), 1); !reflect.DeepEqual(g.findBlocked(), want) {
			t.Fatalf("findBlocked of %v = %v, want %v", g, g.findBlocked(), want)
		}
	}
	if cycles < 50 || cycles > 450 {
		t.Errorf("%d of 500 graphs had a cycle, want from 50 to 450", cycles)
	}
}
