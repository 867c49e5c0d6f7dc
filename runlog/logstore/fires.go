package logstore

import (
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/runlog/internal/logname"
)

// FireQuery selects a fire of Job. A zero FireTime or Request matches any.
type FireQuery struct {
	Job      string
	FireTime time.Time
	Request  string
}

// FireLog is a log, and the run that its name identifies.
type FireLog struct {
	Log
	FireTime time.Time
	Item     int
	// RunID is empty if the name lacks a part of it, as for a very long request id.
	RunID string

	request string // as in the name, which may be truncated
}

// runKeyPattern matches what follows the job's name in a run key.
var runKeyPattern = regexp.MustCompile(`^_(\d{8}T\d{6}(?:\.\d+)?Z)_(\d+)(?:_(.*))?\.[0-9a-f]{24}$`)

func parseFireLog(job string, log Log) (FireLog, bool) {
	parts := runKeyPattern.FindStringSubmatch(strings.TrimPrefix(log.RunKey, job))
	if parts == nil {
		return FireLog{}, false
	}
	fireTime, timeErr := time.Parse("20060102T150405Z", parts[1])
	item, itemErr := strconv.Atoi(parts[2])
	fireLog := FireLog{Log: log, FireTime: fireTime, Item: item, request: parts[3]}
	if id := record.RunID(job, record.At(fireTime), item, parts[3]); logname.FormatRunKey(id) == log.RunKey {
		fireLog.RunID = id
	}
	return fireLog, timeErr == nil && itemErr == nil
}

// FindFire returns the logs of the matching fire that started a log last, oldest first. It reads only the names of
// the logs, so it needs no etcd.
func (s *Store) FindFire(ctx context.Context, query FireQuery) ([]FireLog, error) {
	logs, err := s.listDistinct(ctx, query.Job+"_")
	var matches []FireLog
	for _, log := range logs {
		fireLog, ok := parseFireLog(query.Job, log)
		if !ok || !query.FireTime.IsZero() && !query.FireTime.Equal(fireLog.FireTime) {
			continue
		}
		if query.Request == "" || log.RunKey == logname.FormatRunKey(record.RunID(query.Job, record.At(fireLog.FireTime), fireLog.Item, query.Request)) {
			matches = append(matches, fireLog)
		}
	}
	if len(matches) == 0 {
		return nil, err
	}
	latest := matches[len(matches)-1]
	return slices.DeleteFunc(matches, func(log FireLog) bool { return !log.isSameFire(latest) }), nil
}

// isSameFire allows for truncated requests, whose length depends on the number of digits of Item.
func (l FireLog) isSameFire(other FireLog) bool {
	if l.RunID == "" && other.RunID == "" {
		length := min(len(l.request), len(other.request))
		l.request, other.request = l.request[:length], other.request[:length]
	}
	return l.FireTime.Equal(other.FireTime) && l.request == other.request
}
