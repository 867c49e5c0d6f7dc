package etcdkv

import (
	"container/list"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A client publishes only its first few waiters of each priority, so the number of keys and the work for each permit
// do not depend on the number of waiters.
//
// Waiters are ranked by weighted fair queueing, which needs no clock. A waiter starts at the virtual time, or when
// its predecessor of that priority finishes, and lasts the priority's stride. The earliest finish ranks first.
//
// In a ranked semaphore, only the waiters that get the free permits contend, and the one after them, so that a single
// delete passes a permit. The other published waiters are candidates, whose keys only show their rank. A contender
// without a permit becomes a candidate again if a waiter outranks it.
const (
	priorityCount = 5
	// maxPublished is how many ungranted waiters of one client and priority have a key.
	maxPublished = 8
	// strideShift makes each priority get four times the permits of the one below it.
	strideShift = 2
	maxStride   = 1 << (strideShift * (priorityCount - 1))

	// ContendersDir follows the prefix of a ranked semaphore in the keys of its contenders.
	ContendersDir = "contenders/"
	candidatesDir = "candidates/"
)

// priorityClass is one client's ungranted waiters of one priority.
type priorityClass struct {
	backlog        list.List // of the waiters without a key, oldest first
	publishedCount int
	lastFinish     uint64
}

func (s *Semaphore) countBacklog() (count int) {
	for i := range s.classes {
		count += s.classes[i].backlog.Len()
	}
	return count
}

// publishWaiters ranks waiters from each backlog, up to maxPublished.
func (s *Semaphore) publishWaiters() {
	for level := range s.classes {
		class, stride := &s.classes[level], uint64(maxStride>>(strideShift*level))
		for class.backlog.Len() > 0 && class.publishedCount < min(s.limit, maxPublished) {
			waiter := class.backlog.Remove(class.backlog.Front()).(*Waiter)
			// The upper bound keeps waiters that left without a permit from delaying their successors.
			start := min(max(class.lastFinish, s.virtualTime), s.virtualTime+maxPublished*stride)
			class.lastFinish, class.publishedCount, s.sequence = start+stride, class.publishedCount+1, s.sequence+1
			waiter.rank = fmt.Sprintf("%016x-%016x%s%012d", class.lastFinish, start, s.id, s.sequence)
			s.published = append(s.published, waiter)
		}
	}
	slices.SortFunc(s.published, func(a, b *Waiter) int { return strings.Compare(a.rank, b.rank) })
}

func (s *Semaphore) unpublish(waiter *Waiter) {
	if index := slices.Index(s.published, waiter); index >= 0 {
		s.published = slices.Delete(s.published, index, index+1)
		waiter.class.publishedCount--
	}
}

// getRank returns the part of key that sorts like Waiter.rank.
func getRank(key string) string { return key[strings.LastIndexByte(key, '/')+1:] }

// parseStartTime returns the virtual start time in key, or zero if it has none.
func parseStartTime(key string) uint64 {
	_, rest, _ := strings.Cut(getRank(key), "-")
	text, _, _ := strings.Cut(rest, "-")
	start, _ := strconv.ParseUint(text, 16, 62) // a larger value is clamped, so that sums cannot overflow
	return start
}

// advanceVirtualTime moves the virtual time to the start of the newest holder. A new client that has seen no holder
// of the others yet catches up from their waiters, which it would otherwise outrank indefinitely.
func (s *Semaphore) advanceVirtualTime() {
	contenders := s.observed.contenders
	if holderCount := min(s.limit, len(contenders)); holderCount > 0 {
		s.virtualTime = max(s.virtualTime, parseStartTime(contenders[holderCount-1]))
	}
	const maxLead = maxPublished * maxStride
	for _, key := range s.listUngrantedKeys() {
		s.virtualTime = max(s.virtualTime, max(parseStartTime(key), maxLead)-maxLead)
	}
}

// listUngrantedKeys returns the keys of the other clients' waiters that have no permit.
func (s *Semaphore) listUngrantedKeys() []string {
	keys := slices.Concat(s.observed.contenders[min(s.limit, len(s.observed.contenders)):], s.observed.candidates)
	return slices.DeleteFunc(keys, func(key string) bool { return strings.Contains(key, s.id) })
}

// assignKeys makes each published waiter a contender or a candidate.
func (s *Semaphore) assignKeys() {
	if s.config.Ranked && s.observed.createRevs == nil {
		return // a rank from an outdated virtual time would precede all others
	}
	s.publishWaiters()
	var otherRanks []string
	window := len(s.published) // how many of the ungranted waiters contend
	if s.config.Ranked {
		window = max(s.limit-len(s.observed.contenders), 0) + 1
		for _, key := range s.listUngrantedKeys() {
			otherRanks = append(otherRanks, getRank(key))
		}
		slices.Sort(otherRanks)
	}
	for ownAhead, waiter := range s.published {
		othersAhead, _ := slices.BinarySearch(otherRanks, waiter.rank)
		isContender := strings.HasPrefix(waiter.key, s.contenderPrefix)
		switch shouldContend := ownAhead+othersAhead < window; {
		case shouldContend && !isContender:
			s.replaceKey(waiter, s.contenderPrefix)
		case !shouldContend && (waiter.key == "" || isContender && s.observed.createRevs[waiter.key] != 0): // an unobserved one may have a permit
			s.replaceKey(waiter, s.config.Prefix+candidatesDir)
		}
	}
}

func (s *Semaphore) replaceKey(waiter *Waiter, prefix string) {
	if waiter.key != "" {
		s.dropKey(waiter)
	}
	s.sequence++
	waiter.key, waiter.sent = prefix+waiter.rank+"-"+strconv.FormatInt(s.sequence, 10), false
	s.owned[waiter.key] = waiter
}
