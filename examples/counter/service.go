package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
)

const (
	jobName = "counters"
	// itemHeader marks a forwarded request, which is never forwarded again. Its value is the key's item.
	itemHeader = "Counter-Item"
	// requestTimeout exceeds the lease TTL, so that a request outlasts the crash of its key's owner.
	requestTimeout = 30 * time.Second
	retryDelay     = 20 * time.Millisecond
)

// errNotOwner means that a request was not applied, so it is safe to send it again.
var errNotOwner = errors.New("the instance does not hold the key")

// counterState is a response: a counter's value, and the run of the handler that keeps it.
type counterState struct {
	Value    int64  `json:"value"`
	Instance string `json:"instance"`
	Token    int64  `json:"token"`
	Run      string `json:"run"`
}

// itemCounters is the memory of one item, for one run of its handler.
type itemCounters struct {
	shard  *shardjob.Shard
	values map[string]int64
}

type counterService struct {
	scheduler *shardjob.Scheduler
	router    *admin.Router

	mu    sync.Mutex
	items map[int]*itemCounters
}

// holdItem is the continuous handler. The item's next holder starts only after it has returned.
func (c *counterService) holdItem(ctx context.Context, s *shardjob.Shard) error {
	c.mu.Lock()
	if c.items == nil {
		c.items = map[int]*itemCounters{}
	}
	c.items[s.Item] = &itemCounters{s, map[string]int64{}}
	c.mu.Unlock()

	<-ctx.Done()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.items, s.Item)
	return context.Cause(ctx)
}

// incrementLocal increments key if this instance holds it.
func (c *counterService) incrementLocal(item int, key string) (counterState, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	counters := c.items[item]
	if _, isHeld := c.scheduler.Holds(jobName, key); !isHeld || counters == nil || !counters.shard.Owns(key) {
		return counterState{}, errNotOwner
	}
	counters.values[key]++
	return counterState{counters.values[key], counters.shard.Instance, counters.shard.Token, counters.shard.RunID()}, nil
}

// increment sends the request to the owner of key, and retries while the router's table is outdated.
func (c *counterService) increment(request *http.Request, key string) (counterState, error) {
	ctx, cancel := context.WithTimeout(request.Context(), requestTimeout)
	defer cancel()
	for {
		owner, err := c.router.Wait(ctx, key)
		if err != nil {
			return counterState{}, err
		}
		var state counterState
		if owner.Instance == c.scheduler.Config().InstanceID {
			state, err = c.incrementLocal(owner.Item, key)
		} else {
			state, err = forwardRequest(ctx, owner, request.URL.EscapedPath())
		}
		if !errors.Is(err, errNotOwner) || ctx.Err() != nil {
			return state, err
		}
		time.Sleep(retryDelay)
	}
}

func forwardRequest(ctx context.Context, owner admin.Owner, path string) (state counterState, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+owner.Address+path, nil)
	if err != nil {
		return state, err
	}
	request.Header.Set(itemHeader, strconv.Itoa(owner.Item))
	response, err := http.DefaultClient.Do(request)
	if opErr, isOpError := errors.AsType[*net.OpError](err); isOpError && opErr.Op == "dial" {
		return state, errNotOwner // the owner has crashed, and its lease has not expired yet
	} else if err != nil {
		return state, err // the owner may have applied the request, so only the client can decide to repeat it
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		err = json.NewDecoder(response.Body).Decode(&state)
		return state, err
	case http.StatusMisdirectedRequest:
		return state, errNotOwner
	}
	message, _ := io.ReadAll(io.LimitReader(response.Body, 1<<10))
	return state, fmt.Errorf("instance %s responded with %s: %s", owner.Instance, response.Status, message)
}

func (c *counterService) newHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /counters/{key}", func(w http.ResponseWriter, request *http.Request) {
		var state counterState
		item, err := strconv.Atoi(request.Header.Get(itemHeader))
		if isForwarded := err == nil; isForwarded {
			state, err = c.incrementLocal(item, request.PathValue("key"))
		} else {
			state, err = c.increment(request, request.PathValue("key"))
		}
		switch {
		case errors.Is(err, errNotOwner):
			http.Error(w, err.Error(), http.StatusMisdirectedRequest)
		case err != nil:
			http.Error(w, err.Error(), http.StatusBadGateway)
		default:
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(state) // it fails only if the client has disconnected
		}
	})
	return mux
}
