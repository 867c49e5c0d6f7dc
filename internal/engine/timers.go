package engine

import (
	"container/heap"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
)

// timerHeap is a min-heap of items by wake time.
type timerHeap []*assignedItem

func (t timerHeap) Len() int           { return len(t) }
func (t timerHeap) Less(i, j int) bool { return t[i].wakeTime < t[j].wakeTime }

func (t timerHeap) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].heapIndex, t[j].heapIndex = i, j
}

func (t *timerHeap) Push(it any) {
	it.(*assignedItem).heapIndex = len(*t)
	*t = append(*t, it.(*assignedItem))
}

func (t *timerHeap) Pop() any {
	last := len(*t) - 1
	it := (*t)[last]
	(*t)[last], *t, it.heapIndex = nil, (*t)[:last], -1
	return it
}

// set schedules an item's next step; a zero wakeTime cancels it.
func (t *timerHeap) set(it *assignedItem, wakeTime record.Time) {
	old := it.wakeTime
	switch it.wakeTime = wakeTime; {
	case wakeTime == 0 && it.heapIndex >= 0:
		heap.Remove(t, it.heapIndex)
	case wakeTime != 0 && it.heapIndex < 0:
		heap.Push(t, it)
	case wakeTime != 0 && wakeTime != old:
		heap.Fix(t, it.heapIndex)
	}
}

// peekDue returns an item whose wake time has passed, or nil. Stepping the item reschedules it.
func (t timerHeap) peekDue(now record.Time) *assignedItem {
	if len(t) == 0 || t[0].wakeTime > now {
		return nil
	}
	return t[0]
}

func (t timerHeap) getDelay(now time.Time) time.Duration {
	if len(t) == 0 {
		return noDeadline
	}
	return t[0].wakeTime.Time().Sub(now)
}
