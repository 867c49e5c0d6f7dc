//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

const fillerPrefix = "/filler/"

// exceedQuota writes live keys until etcd raises the NOSPACE alarm and its database file is larger than
// quotaBytes. From that size on, etcd 3.4 refuses read-only transactions too. Defragmenting then leaves at least
// 95% of quotaBytes, since the embedded etcd disarms the alarm below 90%.
func exceedQuota(t testing.TB, client *clientv3.Client, quotaBytes int64) {
	t.Helper()
	value, keyCount, endpoint := strings.Repeat("x", 256<<10), 0, client.Endpoints()[0]
	minLiveBytes, liveBytes := quotaBytes*95/100, int64(0)
	testbed.WaitUntilNoError(t, "etcd to exceed its quota", func() error {
		for ; ; keyCount++ {
			if _, err := client.Put(t.Context(), fmt.Sprint(fillerPrefix, keyCount), value); errors.Is(err, rpctypes.ErrNoSpace) {
				break
			} else if err != nil {
				return err
			}
		}
		if liveBytes < minLiveBytes {
			if _, err := client.Defragment(t.Context(), endpoint); err != nil {
				return err
			}
		}
		status, err := client.Status(t.Context(), endpoint)
		if err != nil || status.DbSize >= quotaBytes {
			return err
		}
		if liveBytes < minLiveBytes {
			liveBytes = status.DbSize
		}
		// etcd refused a put that would have crossed the quota. Smaller values fill the remainder.
		value = value[:max(len(value)/2, 64)]
		_, err = client.AlarmDisarm(t.Context(), &clientv3.AlarmMember{})
		return errors.Join(fmt.Errorf("the database has %d bytes, and quotaBytes is %d", status.DbSize, quotaBytes), err)
	})
}

// reclaimSpace undoes exceedQuota: it deletes the keys, compacts, defragments and disarms the alarm.
func reclaimSpace(t testing.TB, client *clientv3.Client) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.WaitTimeout)
	defer cancel()
	deleted, err := client.Delete(ctx, fillerPrefix, clientv3.WithPrefix())
	requireNoError(t, err)
	if _, err = client.Compact(ctx, deleted.Header.Revision, clientv3.WithCompactPhysical()); !errors.Is(err, rpctypes.ErrCompacted) {
		requireNoError(t, err)
	}
	_, err = client.Defragment(ctx, client.Endpoints()[0])
	requireNoError(t, err)
	_, err = client.AlarmDisarm(ctx, &clientv3.AlarmMember{})
	requireNoError(t, err)
}
