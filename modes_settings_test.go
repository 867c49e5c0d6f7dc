package shardjob_test

import (
	"context"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/sharding"
)

func TestContradictorySettingsAreRefusedWithBothNames(t *testing.T) {
	beforeFire := func(context.Context, shardjob.Fire) error { return nil }
	for expected, job := range map[string]shardjob.Job{
		"Cron: it cannot be combined with Continuous":              {Continuous: true, Cron: "@hourly"},
		"Cron: it cannot be combined with FixedDelay":              {FixedDelay: time.Second, Cron: "@hourly"},
		"FixedDelay: it cannot be combined with Continuous":        {Continuous: true, FixedDelay: time.Second},
		"Timeout: it cannot be combined with Continuous":           {Continuous: true, Timeout: time.Second},
		"Pool: it cannot be combined with Continuous":              {Continuous: true, Pool: "warehouse"},
		"BeforeFire: it cannot be combined with FixedDelay":        {FixedDelay: time.Second, BeforeFire: beforeFire},
		"Shards: it cannot be combined with Broadcast":             {Broadcast: true, Shards: 1},
		"Placement.Strategy: it cannot be combined with Broadcast": {Broadcast: true, Placement: sharding.Placement{Strategy: sharding.Load}},
		"Misfire: it cannot be combined with Overlap":              {Overlap: shardjob.OverlapCancel, Misfire: shardjob.MisfireRunAll},
		`Overlap: "Cancel" is unknown`:                             {Overlap: "Cancel"},
		"Deadline: it cannot be combined with Continuous":          {Continuous: true, Deadline: "1h"},
		"Deadline: it cannot be combined with FixedDelay":          {FixedDelay: time.Second, Deadline: "06:00"},
		`Deadline: "6am" is neither`:                               {Deadline: "6am"},
		"MaxOverlap: it applies only":                              {MaxOverlap: 2},
		"MaxOverlap: 65 is not from 1 to 64":                       {Overlap: shardjob.OverlapAllow, MaxOverlap: 65},
		"FixedDelay: 10ns is not from 1ms":                         {FixedDelay: 10},
		"PauseAfterFailures: -1 is negative":                       {PauseAfterFailures: -1},
	} {
		job.Name, job.Handler = "job", cluster.Succeed
		if err := job.Validate(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("Validate returned %v, expected %q", err, expected)
		}
	}
}

func TestAJobNeedsADeclaredPoolAndKeepsTheCallersAnnotations(t *testing.T) {
	c := newTestCluster(t)
	scheduler := c.Must(shardjob.New(shardjob.Config{Etcd: c.Etcd, Namespace: "unused", Pools: map[string]int{"api": 1}}))
	job := shardjob.Job{Name: "job", Pool: "warehouse", Handler: cluster.Succeed, Annotations: map[string]string{"team": "billing"}}
	if err := scheduler.Register(job); err == nil || !strings.Contains(err.Error(), `Pool: pool "warehouse" is not in Config.Pools, which has ["api"]`) {
		t.Errorf("Register returned %v for an unknown pool", err)
	}
	if err := scheduler.SetPools(map[string]int{"warehouse": 0}); err == nil || !maps.Equal(scheduler.Config().Pools, map[string]int{"api": 1}) {
		t.Errorf("SetPools returned %v for size 0, and left %v", err, scheduler.Config().Pools)
	}
	c.RequireNoError(scheduler.SetPools(map[string]int{"warehouse": 3}))
	c.RequireNoError(scheduler.Register(job))
	if len(job.Annotations) != 1 {
		t.Errorf("Register changed the caller's annotations to %v", job.Annotations)
	}
}
