package etcdkv

import (
	"cmp"
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// etcd limits a response by key count only. So the first page of a range is small, and each later page is
// sized from the values of the page before it.
const (
	// firstPageKeys is the limit of a first page. The ranges of one read share it, down to minPageKeys each.
	firstPageKeys, minPageKeys = 256, 8
	// firstKeysOnlyPageKeys replaces firstPageKeys in a scan without values.
	firstKeysOnlyPageKeys = 2000
	// maxPageKeys is large because etcd counts the rest of the range for every page.
	maxPageKeys = 32_000
	// maxPageGrowth limits the error of a size estimate from few keys.
	maxPageGrowth = 16
	// targetResponseBytes is the target size of a response with later pages.
	targetResponseBytes = 8 << 20
)

// rangeCursor is the unread part of a range.
type rangeCursor struct {
	Range
	index          int   // of the range among the arguments of ReadAt
	limit          int64 // of keys in the next page
	estimatedBytes int64 // of the next page; zero for the first
}

func (cursor *rangeCursor) buildOptions(rev int64) []clientv3.OpOption {
	return []clientv3.OpOption{clientv3.WithRange(cursor.To), clientv3.WithRev(rev), clientv3.WithLimit(cursor.limit)}
}

// advance moves the cursor past page, and reports whether the range has more keys.
func (cursor *rangeCursor) advance(page *pb.RangeResponse) bool {
	if !page.GetMore() {
		return false
	}
	var pageBytes int64
	for _, kv := range page.Kvs {
		pageBytes += int64(len(kv.Key) + len(kv.Value) + OpOverhead)
	}
	keyCount := int64(len(page.Kvs))
	bytesPerKey := pageBytes / keyCount
	cursor.From = string(page.Kvs[keyCount-1].Key) + "\x00"
	cursor.limit = max(min(targetResponseBytes/bytesPerKey, maxPageGrowth*cursor.limit, maxPageKeys), minPageKeys)
	cursor.estimatedBytes = min(cursor.limit, page.Count-keyCount) * bytesPerKey
	return true
}

// Get sends one hedged Range request.
func (c *Client) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*pb.RangeResponse, error) {
	resp, err := HedgedKV{c.Etcd}.Get(ctx, key, opts...)
	return (*pb.RangeResponse)(resp), c.WrapError(err)
}

// Read returns the keys in each range, all as of one revision. It starts again if a compaction removes that
// revision between two requests.
func (c *Client) Read(ctx context.Context, ranges ...Range) (kvs [][]*mvccpb.KeyValue, rev int64, err error) {
	return c.ReadAt(ctx, 0, ranges...)
}

// ReadAt is Read as of rev, unless that is zero.
func (c *Client) ReadAt(ctx context.Context, rev int64, ranges ...Range) (kvs [][]*mvccpb.KeyValue, readRev int64, err error) {
	const maxAttempts = 3
	for range maxAttempts {
		if kvs, readRev, err = c.readAllPages(ctx, rev, ranges); rev != 0 || !errors.Is(err, ErrCompacted) {
			break
		}
	}
	return kvs, readRev, err
}

func (c *Client) readAllPages(ctx context.Context, rev int64, ranges []Range) ([][]*mvccpb.KeyValue, int64, error) {
	kvs, queue := make([][]*mvccpb.KeyValue, len(ranges)), make([]rangeCursor, len(ranges))
	for i, keys := range ranges {
		queue[i] = rangeCursor{Range: keys, index: i, limit: int64(max(firstPageKeys/len(ranges), minPageKeys))}
	}
	for len(queue) > 0 {
		cursorCount, estimatedBytes := 1, queue[0].estimatedBytes
		for ; cursorCount < min(len(queue), c.MaxTxnOps); cursorCount++ {
			if estimatedBytes += queue[cursorCount].estimatedBytes; estimatedBytes > targetResponseBytes {
				break
			}
		}
		cursors := queue[:cursorCount]
		pages, pageRev, err := c.readNextPages(ctx, rev, cursors)
		if err != nil {
			return nil, 0, err
		}
		rev, queue = pageRev, queue[cursorCount:]
		for i, cursor := range cursors {
			kvs[cursor.index] = append(kvs[cursor.index], pages[i].GetKvs()...)
			if cursor.advance(pages[i]) {
				queue = append(queue, cursor)
			}
		}
	}
	return kvs, rev, nil
}

// readNextPages returns one page for each cursor, as of rev or, if that is zero, now. It returns that revision.
func (c *Client) readNextPages(ctx context.Context, rev int64, cursors []rangeCursor) (pages []*pb.RangeResponse, _ int64, err error) {
	if len(cursors) > 1 {
		// The transaction stays flat, since etcd sends a nested one through its log even if it only reads.
		ops := make([]clientv3.Op, len(cursors))
		for i := range cursors {
			ops[i] = clientv3.OpGet(cursors[i].From, cursors[i].buildOptions(rev)...)
		}
		resp, err := callHedged(ctx, func(ctx context.Context) (*clientv3.TxnResponse, error) {
			return c.Txn(ctx, nil, ops, nil)
		})
		if err == nil {
			for _, op := range resp.Responses {
				pages = append(pages, op.GetResponseRange())
			}
			return pages, cmp.Or(rev, resp.Header.Revision), nil
		}
		// At its quota, etcd 3.4 rejects every transaction but still serves Range requests.
		if !errors.Is(err, ErrNoSpace) {
			return nil, 0, err
		}
	}
	for i := range cursors {
		page, err := c.Get(ctx, cursors[i].From, cursors[i].buildOptions(rev)...)
		if err != nil {
			return nil, 0, err
		}
		pages, rev = append(pages, page), cmp.Or(rev, page.Header.Revision)
	}
	return pages, rev, nil
}

// Scan passes the keys of a range to visit, a page at a time, as of rev or, if that is zero, now.
// It returns that revision.
func (c *Client) Scan(ctx context.Context, keys Range, rev int64, visit func(*mvccpb.KeyValue), opts ...clientv3.OpOption) (int64, error) {
	cursor := rangeCursor{Range: keys, limit: firstPageKeys}
	if clientv3.OpGet(keys.From, opts...).IsKeysOnly() {
		cursor.limit = firstKeysOnlyPageKeys
	}
	for {
		page, err := c.Get(ctx, cursor.From, slices.Concat(cursor.buildOptions(rev), opts)...)
		if err != nil {
			return 0, err
		}
		rev = cmp.Or(rev, page.Header.Revision)
		for _, kv := range page.Kvs {
			visit(kv)
		}
		if !cursor.advance(page) {
			return rev, nil
		}
	}
}

// Collect returns the keys that Scan visits.
func (c *Client) Collect(ctx context.Context, keys Range, rev int64, opts ...clientv3.OpOption) (kvs []*mvccpb.KeyValue, err error) {
	_, err = c.Scan(ctx, keys, rev, func(kv *mvccpb.KeyValue) { kvs = append(kvs, kv) }, opts...)
	return kvs, err
}

// Fetch is a key to read, and a callback for its value if it exists.
type Fetch struct {
	Key   string
	Found func(*mvccpb.KeyValue)
}

// Fetch reads keys in order, in chunks that bound the memory for the largest records.
func (c *Client) Fetch(ctx context.Context, fetches []Fetch) error {
	for chunk := range slices.Chunk(fetches, MinTxnOps) {
		keys := make([]Range, len(chunk))
		for i, f := range chunk {
			keys[i] = Key(f.Key)
		}
		found, _, err := c.Read(ctx, keys...)
		if err != nil {
			return err
		}
		for i, kvs := range found {
			for _, kv := range kvs {
				chunk[i].Found(kv)
			}
		}
	}
	return nil
}
