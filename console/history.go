package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/fires"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/status"
	"github.com/shardjob/shardjob/registry/ledger"
)

const (
	// maxPageIndexes is how many jobs of a view keep the index of their ledger.
	maxPageIndexes = 8
	// fireTTL, listTTL and requestTTL are how long a fire, a list of fires and a request that has ended are cached.
	fireTTL, listTTL, requestTTL = 10 * time.Second, 2 * time.Second, time.Minute
)

// historyCache serves the fires that are older than the watch cache.
type historyCache struct {
	fires    readCache[fireReading]
	lists    readCache[fireListReading]
	requests readCache[*record.Request]

	mu      sync.Mutex
	indexes []*jobPageIndex // the most recently used last
}

type jobPageIndex struct {
	job   string
	mu    sync.Mutex // held while pages is in use
	pages ledger.PageIndex
}

// getIndex returns the index of job, which is empty at first.
func (c *historyCache) getIndex(job string) *jobPageIndex {
	c.mu.Lock()
	defer c.mu.Unlock()
	index := &jobPageIndex{job: job}
	if i := slices.IndexFunc(c.indexes, func(index *jobPageIndex) bool { return index.job == job }); i >= 0 {
		index = c.indexes[i]
		c.indexes = slices.Delete(c.indexes, i, i+1)
	} else if len(c.indexes) == maxPageIndexes {
		c.indexes = slices.Delete(c.indexes, 0, 1)
	}
	c.indexes = append(c.indexes, index)
	return index
}

// queryHistory calls query with the watch cache of j and, if that is incomplete, with etcd. cache then shares the
// result for ttl.
func queryHistory[T any](p *page, j *job, cache *readCache[T], ttl time.Duration, getKey func() string, query func(context.Context, *status.History) (T, error)) (T, error) {
	value, err := query(p.request.Context(), j.history)
	if !errors.Is(err, status.ErrNotCached) {
		return value, err
	}
	v := p.view
	value, err = cache.get(p.request.Context(), v, j.Name+" "+getKey(), ttl, func(ctx context.Context) (value T, err error) {
		index := v.history.getIndex(j.Name)
		index.mu.Lock()
		defer index.mu.Unlock()
		history, err := (*status.Reader)(v.client).ReadHistory(ctx, j.Name, &index.pages)
		if err != nil {
			return value, err
		}
		return query(ctx, history)
	})
	return value, p.ignoreUnreadable(err)
}

// fireReading is a fire with the fires before and after it, which can be nil.
type fireReading struct {
	status.FireDetail
	previous, next *admin.Fire
}

// getFire returns the fire that query names, without its neighbors.
func (p *page) getFire(j *job, query status.Query) (status.FireDetail, error) {
	getKey := func() string { return formatFireKey(j, query) }
	reading, err := queryHistory(p, j, &p.view.history.fires, fireTTL, getKey, func(ctx context.Context, history *status.History) (fireReading, error) {
		detail, err := history.ReadFire(ctx, query)
		return fireReading{FireDetail: detail}, err
	})
	return reading.FireDetail, err
}

// getFireWithNeighbors omits the neighbors if only the fire can be read, as while etcd is unreachable.
func (p *page) getFireWithNeighbors(j *job, query status.Query) (fireReading, error) {
	getKey := func() string { return "neighbors " + formatFireKey(j, query) }
	reading, err := queryHistory(p, j, &p.view.history.fires, fireTTL, getKey, func(ctx context.Context, history *status.History) (fireReading, error) {
		detail, unreadable := history.ReadFire(ctx, query)
		reading := fireReading{FireDetail: detail}
		if detail.FireTime.IsZero() || len(detail.Fires) == 0 {
			return reading, unreadable
		}
		var err error
		if reading.previous, err = findNeighbor(ctx, history, detail.Fires[0].Key, false); err == nil {
			reading.next, err = findNeighbor(ctx, history, detail.Fires[0].Key, true)
		}
		return reading, cmp.Or(err, unreadable)
	})
	if err != nil && !p.Etcd.Connected {
		reading.FireDetail, err = p.getFire(j, query)
	}
	return reading, err
}

// formatFireKey returns a key that changes with each new result of the fire, so that its rerun appears before fireTTL.
func formatFireKey(j *job, query status.Query) string {
	return fmt.Sprint(record.At(query.FireTime), query.Items, query.Request, j.history.CountCachedEntries(query))
}

// findNeighbor returns the nearest fire after or before key that has another page, or nil.
func findNeighbor(ctx context.Context, history *status.History, key fires.Key, isAfter bool) (*admin.Fire, error) {
	list, err := history.ListFires(ctx, status.ListQuery{Bound: key.Fire, IsAscending: isAfter, Limit: 2})
	if err != nil && !errors.Is(err, admin.ErrUnreadable) {
		return nil, err
	}
	isCurrent := func(f status.Fire) bool { return record.At(f.FireTime) == key.Fire && f.Request == key.Request }
	for _, f := range list.Fires[slices.IndexFunc(list.Fires, isCurrent)+1:] {
		if !isCurrent(f) {
			return new(admin.Fire(f)), nil
		}
	}
	return nil, nil
}

// getRequest returns a request of j that is open or has an outcome. If etcd does not respond, it returns one without
// a parameter, so that a page still has its commands during an outage.
func (p *page) getRequest(j *job, id string) (*record.Request, error) {
	if open := j.cached.Job.Request(id); open != nil {
		return open, nil
	}
	v := p.view
	request, err := v.history.requests.get(p.request.Context(), v, j.Name+" "+id, requestTTL, func(ctx context.Context) (*record.Request, error) {
		request, _, err := v.reg.ReadRequest(ctx, j.Name, id)
		if errors.Is(err, admin.ErrNoRequest) {
			return nil, nil // so that it is cached for requestTTL too
		}
		return request, err
	})
	switch {
	case err != nil:
		return &record.Request{ID: id}, nil
	case request == nil:
		return nil, admin.ErrNoRequest
	}
	return request, nil
}
