// Package slots shares an instance's execution slots among its runs.
package slots

import (
	"cmp"
	"container/heap"
	"container/list"
	"slices"
)

const (
	levels = 5
	// maxOvertakes is how many consecutive times a higher priority may overtake the oldest ticket.
	maxOvertakes = 32
)

// Rank orders by the priority first, and then by second. Both are from -2 to 2.
func Rank(first, second int) int {
	level := func(priority int) int { return min(max(priority+2, 0), levels-1) }
	return level(first)*levels + level(second)
}

// Ticket is a queue entry that holds a slot once it is granted.
type Ticket[T any] struct {
	Value T

	rank     int
	job      *job[T]       // nil once it is released
	subqueue *subqueue[T]  // set while it waits for a slot
	element  *list.Element // in subqueue, or else in Queue.isolationQueue
	arrival  *list.Element // in Queue.arrivals
	granted  bool
}

// job holds the tickets of one job.
type job[T any] struct {
	name        string
	ticketCount int
	slotCount   int
	subqueues   []*subqueue[T]
}

// subqueue is the FIFO queue of one job's tickets of one rank. It is never empty.
type subqueue[T any] struct {
	job       *job[T]
	rank      int
	tickets   list.List
	sequence  int64 // when it was created or last served
	heapIndex int
}

// subqueueHeap has the subqueue to serve next at index 0.
type subqueueHeap[T any] []*subqueue[T]

func (h subqueueHeap[T]) Len() int { return len(h) }

func (h subqueueHeap[T]) Less(i, j int) bool {
	a, b := h[i], h[j]
	return cmp.Or(cmp.Compare(b.rank, a.rank), cmp.Compare(a.job.slotCount, b.job.slotCount), cmp.Compare(a.sequence, b.sequence)) < 0
}

func (h subqueueHeap[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapIndex, h[j].heapIndex = i, j
}

func (h *subqueueHeap[T]) Push(value any) {
	sq := value.(*subqueue[T])
	sq.heapIndex, *h = len(*h), append(*h, sq)
}

func (h *subqueueHeap[T]) Pop() any {
	*h = slices.Delete(*h, len(*h)-1, len(*h))
	return nil
}

// Queue grants slots by rank. Within a rank, the job with the fewest slots goes first, and jobs with equally many go
// round-robin. One job's tickets of a rank are FIFO. It is not safe for concurrent use.
type Queue[T any] struct {
	// Limit is the number of slots; zero means no limit.
	Limit int

	jobs           map[string]*job[T]
	subqueues      subqueueHeap[T]
	arrivals       list.List // the tickets of all subqueues, oldest first
	isolationQueue list.List
	isolated       *Ticket[T] // the one ticket that has left isolationQueue
	used           int
	lastSequence   int64
	overtakes      int
}

// Waiting returns how many tickets have no slot yet.
func (q *Queue[T]) Waiting() int { return q.arrivals.Len() + q.isolationQueue.Len() }

// Free returns how many slots are not in use, where there is a limit.
func (q *Queue[T]) Free() int { return max(0, q.Limit-q.used) }

// Add queues a ticket of the named job. Only one ticket with isolated set has a slot at a time.
func (q *Queue[T]) Add(value T, jobName string, rank int, isolated bool) *Ticket[T] {
	j := q.jobs[jobName]
	if j == nil {
		if q.jobs == nil {
			q.jobs = map[string]*job[T]{}
		}
		j = &job[T]{name: jobName}
		q.jobs[jobName] = j
	}
	j.ticketCount++
	t := &Ticket[T]{Value: value, rank: rank, job: j}
	if isolated {
		t.element = q.isolationQueue.PushBack(t)
	} else {
		q.pushToSubqueue(t)
	}
	return t
}

func (q *Queue[T]) pushToSubqueue(t *Ticket[T]) {
	if i := slices.IndexFunc(t.job.subqueues, func(sq *subqueue[T]) bool { return sq.rank == t.rank }); i >= 0 {
		t.subqueue = t.job.subqueues[i]
	} else {
		q.lastSequence++
		t.subqueue = &subqueue[T]{job: t.job, rank: t.rank, sequence: q.lastSequence}
		t.job.subqueues = append(t.job.subqueues, t.subqueue)
		heap.Push(&q.subqueues, t.subqueue)
	}
	t.element, t.arrival = t.subqueue.tickets.PushBack(t), q.arrivals.PushBack(t)
}

func (q *Queue[T]) removeFromSubqueue(t *Ticket[T]) {
	sq := t.subqueue
	q.arrivals.Remove(t.arrival)
	if sq.tickets.Remove(t.element); sq.tickets.Len() == 0 {
		heap.Remove(&q.subqueues, sq.heapIndex)
		t.job.subqueues = slices.DeleteFunc(t.job.subqueues, func(other *subqueue[T]) bool { return other == sq })
	}
	t.subqueue, t.element, t.arrival = nil, nil, nil
}

// addSlots changes a job's slot count, which is part of the sort key of its subqueues.
func (q *Queue[T]) addSlots(j *job[T], count int) {
	q.used += count
	j.slotCount += count
	for _, sq := range j.subqueues {
		heap.Fix(&q.subqueues, sq.heapIndex)
	}
}

func getFront[T any](tickets *list.List) *Ticket[T] { return tickets.Front().Value.(*Ticket[T]) }

// Grant gives a slot to the next ticket and returns it, or returns nil if none can have one.
func (q *Queue[T]) Grant() *Ticket[T] {
	if q.Limit > 0 && q.used >= q.Limit {
		return nil
	}
	if q.isolationQueue.Len() > 0 && q.isolated == nil {
		q.isolated = q.isolationQueue.Remove(q.isolationQueue.Front()).(*Ticket[T])
		q.pushToSubqueue(q.isolated)
	}
	if len(q.subqueues) == 0 {
		return nil
	}
	best, oldest := getFront[T](&q.subqueues[0].tickets), getFront[T](&q.arrivals)
	if q.overtakes++; best == oldest || q.overtakes > maxOvertakes {
		best, q.overtakes = oldest, 0
	}
	q.lastSequence++
	best.subqueue.sequence = q.lastSequence
	heap.Fix(&q.subqueues, best.subqueue.heapIndex)
	q.removeFromSubqueue(best)
	best.granted = true
	q.addSlots(best.job, 1)
	return best
}

// GetIsolatedTicket returns the isolated ticket that has a slot, or nil.
func (q *Queue[T]) GetIsolatedTicket() *Ticket[T] {
	if q.isolated == nil || !q.isolated.granted {
		return nil
	}
	return q.isolated
}

// EndIsolation lets the next isolated ticket proceed while t keeps its slot.
func (q *Queue[T]) EndIsolation(t *Ticket[T]) {
	if q.isolated == t {
		q.isolated = nil
	}
}

// Release frees a ticket's slot or removes it from the queue. It is a no-op for a nil or released ticket.
func (q *Queue[T]) Release(t *Ticket[T]) {
	if t == nil || t.job == nil {
		return
	}
	q.EndIsolation(t)
	switch {
	case t.granted:
		t.granted = false
		q.addSlots(t.job, -1)
	case t.subqueue != nil:
		q.removeFromSubqueue(t)
	default:
		q.isolationQueue.Remove(t.element)
	}
	if t.job.ticketCount--; t.job.ticketCount == 0 {
		delete(q.jobs, t.job.name)
	}
	t.job = nil
}
