package timerstore

import (
	"bytes"
	"fmt"
	"strconv"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/sharding"
)

// PartitionCount is the number of hash partitions of every queue. It is part of the stored format.
const PartitionCount = 64

// FindPartition returns the partition of the timer id.
func FindPartition(id string) int { return sharding.FindItem(id, PartitionCount) }

// The names under a partition's prefix. The watermarks sort first, so a scan has them before it reads a timer.
const (
	claimedName    = "claimed"
	completedName  = "completed"
	timerDirectory = "id/"
)

// Keys is the prefix of one queue's keys.
type Keys string

func (k Keys) getPartitionKey(partition int, name string) string {
	return string(k) + string([]byte{'0' + byte(partition/10), '0' + byte(partition%10), '/'}) + name
}

// GetTimerKey returns the key of a timer's [Record].
func (k Keys) GetTimerKey(id string) string {
	return k.getPartitionKey(FindPartition(id), timerDirectory+id)
}

// getFailureKey returns the empty key that exists while a timer has a Failure. It is an index for counts and lists.
func (k Keys) getFailureKey(id string) string { return string(k) + "failed/" + id }

// GetRange returns the keys of the partitions from first up to, but not including, end.
func (k Keys) GetRange(first, end int) etcdkv.Range {
	return etcdkv.Between(k.getPartitionKey(first, ""), k.getPartitionKey(end, ""))
}

func (k Keys) getWatermarkRange(partition int) etcdkv.Range {
	return etcdkv.Between(k.getPartitionKey(partition, ""), k.getPartitionKey(partition, timerDirectory))
}

// ParseKey splits a key of GetRange. id is nil unless it is a timer's key, and partition is -1 for a foreign key.
func (k Keys) ParseKey(key []byte) (partition int, id []byte) {
	digits, name, _ := bytes.Cut(key[len(k):], []byte("/"))
	partition, err := strconv.Atoi(string(digits))
	if err != nil || len(digits) != 2 || partition < 0 || partition >= PartitionCount {
		return -1, nil
	}
	if id, isTimer := bytes.CutPrefix(name, []byte(timerDirectory)); isTimer {
		if len(id) == 0 || FindPartition(string(id)) != partition {
			return -1, nil
		}
		return partition, id
	}
	return partition, nil
}

// Watermark applies to the timers of a partition that were last written at or before Rev, up to the time Through.
type Watermark struct {
	Through record.Time
	Rev     int64
	// ModRev is the revision of the watermark's key, or zero if there is none.
	ModRev int64
	// Lease is that of the holder that wrote a claim.
	Lease int64
}

// Watermarks replace a write to each timer's record. Only the partition's holder writes them.
type Watermarks struct {
	// Claimed covers the attempts that may have started. Its Rev is the revision before its own write.
	Claimed Watermark
	// Completed covers the fires of recurring timers that have ended, unless the record is paused or has a Run.
	Completed Watermark
}

// formatTime has a fixed width, so that etcd's byte comparison of a watermark's value compares its time.
func formatTime(t record.Time) string { return fmt.Sprintf("%015d", t) }

// Update applies a put of a watermark's key, or its deletion, which has no value. It ignores other keys. After an
// error the watermark has only its ModRev, and so covers nothing.
func (w *Watermarks) Update(kv *mvccpb.KeyValue, isDeleted bool) (err error) {
	var parsed Watermark
	switch {
	case bytes.HasSuffix(kv.Key, []byte("/"+claimedName)):
		defer func() { w.Claimed = parsed }()
	case bytes.HasSuffix(kv.Key, []byte("/"+completedName)):
		defer func() { w.Completed = parsed }()
	default:
		return nil
	}
	if isDeleted {
		return nil
	}
	parsed.ModRev = kv.ModRevision
	value, leaseText, hasLease := bytes.Cut(kv.Value, []byte("@"))
	throughText, revText, hasRev := bytes.Cut(value, []byte(" "))
	rev := kv.ModRevision - 1
	through, err := strconv.ParseInt(string(throughText), 10, 64)
	if err == nil && hasRev {
		rev, err = strconv.ParseInt(string(revText), 10, 64)
	}
	if err == nil && hasLease {
		parsed.Lease, err = strconv.ParseInt(string(leaseText), 16, 64)
	}
	if err != nil {
		return &etcdkv.DecodeError{Key: string(kv.Key), Err: err}
	}
	parsed.Through, parsed.Rev = record.Time(through), rev
	return nil
}

// Covers reports whether the watermark applies to the time t of a record that was written at rev.
func (w Watermark) Covers(t record.Time, rev int64) bool { return t <= w.Through && rev <= w.Rev }

// buildGuard returns a condition that fails once the watermark covers t. It compares the value where it can, since a
// busy partition's watermark can change in every round trip.
func (w Watermark) buildGuard(key string, t record.Time) clientv3.Cmp {
	if w.Through != 0 && w.Through < t {
		return clientv3.Compare(clientv3.Value(key), "<", formatTime(t))
	}
	return etcdkv.ModifiedAt(key, w.ModRev)
}

// BuildClaim returns the write that replaces a partition's claim, which is current. A zero through deletes it.
func (k Keys) BuildClaim(partition int, current Watermark, through record.Time, lease int64) *etcdkv.Write {
	key := k.getPartitionKey(partition, claimedName)
	if through == 0 {
		return etcdkv.DeleteUnchanged(key, current.ModRev)
	}
	return buildWatermarkPut(key, current, formatTime(through)+"@"+strconv.FormatInt(lease, 16))
}

// BuildCompletion returns the write that replaces a partition's Completed watermark, which is current.
func (k Keys) BuildCompletion(partition int, current Watermark, through record.Time, rev int64) *etcdkv.Write {
	return buildWatermarkPut(k.getPartitionKey(partition, completedName), current, formatTime(through)+" "+strconv.FormatInt(rev, 10))
}

func buildWatermarkPut(key string, current Watermark, value string) *etcdkv.Write {
	write := &etcdkv.Write{}
	write.Guard(etcdkv.ModifiedAt(key, current.ModRev))
	write.Put(key, value)
	return write
}
