package compat_test

import (
	"context"
	"regexp"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// A newer release may add members to any record. This test adds them to the fixture, makes this build
// rewrite the records, and reads every revision of them.
func TestRewrittenRecordsKeepUnknownMembers(t *testing.T) {
	t.Parallel()
	const recordMember, nestedMember = `"future":{"a":[1,"<"]}`, `"nested":12345678901234567890`
	nestedObject := regexp.MustCompile(`"(open|counts|past)":\[\{`)
	keys := readFixtureKeys(t)
	for i, key := range keys {
		if rest, isRecord := strings.CutPrefix(key.Value, `{"v":1,`); isRecord && !strings.HasSuffix(key.Key, "/spec") {
			keys[i].Value = `{"v":1,` + recordMember + "," + nestedObject.ReplaceAllString(rest, "${0}"+nestedMember+",")
		}
	}
	c := restoreKeyspace(t, keys)
	ctx := c.Ctx
	restoredRevision := c.Must(c.Etcd.Get(ctx, "padding")).Header.Revision
	startWorkload(t, c)
	c.RequireNoError(c.Admin.Resume(ctx, "edited"))
	c.RequireNoError(c.Admin.SetShards(ctx, "wide", 5))
	followerCtx, stopFollower := context.WithCancel(ctx)
	followerResult := make(chan error)
	go func() {
		options := admin.FollowOptions{Name: "audit", Logger: testbed.NewLog(t).Logger}
		followerResult <- c.Admin.FollowFires(followerCtx, options, func(context.Context, admin.Fire) error { return nil })
	}()
	defer func() { stopFollower(); requireNoError(t, <-followerResult) }()

	for _, test := range []struct {
		keyPrefix string
		lastValue string // part of the last value to check
		hasNested bool
	}{
		{"config/edited/active", `"basis"`, true},
		{"config/wide/active", `"previous"`, true},
		{"servers/sharding/wide", `"count":5`, false},
		{"execution/import/items/", `"holder":"current"`, true},
		{"execution/daily/items/", `"last_success":"2026-01-03`, false},
		{"parts/daily/", `"done":true`, false},
		{"execution/report/outcomes/timed", `"state"`, false},
		{"followers/audit", `"rev"`, false},
	} {
		t.Run(test.keyPrefix, func(t *testing.T) {
			watchCtx, cancel := context.WithCancel(ctx)
			defer cancel()
			for response := range c.Etcd.Watch(watchCtx, fixturePrefix+test.keyPrefix, clientv3.WithPrefix(), clientv3.WithRev(restoredRevision+1)) {
				for _, event := range response.Events {
					value := string(event.Kv.Value)
					if !strings.Contains(value, recordMember) || test.hasNested && !strings.Contains(value, nestedMember) {
						t.Fatalf("%s lost an unknown member: %s", event.Kv.Key, value)
					}
					if strings.Contains(value, test.lastValue) {
						return
					}
				}
			}
			t.Fatalf("no value with %s was written", test.lastValue)
		})
	}
}
