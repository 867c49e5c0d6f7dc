package timer_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/timer"
)

func TestTimersCannotFillARealEtcd(t *testing.T) {
	const timerCount = 400 // their payloads have 1.5 times the quota
	for name, batchSize := range map[string]int{"Set": 1, "SetBatch": timerCount} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := testbed.StartCluster(t, testbed.Options{QuotaBytes: 16 << 20})
			q := newTestQueue(cluster.NewOn(t, etcd.NewClient(t), "test"))
			q.set(testTimer{ID: "stored", At: time.Now()}, testTimer{ID: "pending", At: time.Now().Add(time.Hour)})
			template, batch := testTimer{At: time.Now().Add(time.Hour), Payload: strings.Repeat("x", 60<<10)}, []testTimer(nil)
			var err error
			for i := 0; i < timerCount && err == nil; i++ {
				template.ID = fmt.Sprint(i)
				if batch = append(batch, template); len(batch) == batchSize {
					err, batch = q.client.SetBatch(q.Ctx, batch), nil
				}
			}
			requireErrorIs(t, err, timer.ErrQuota)
			if alarms := q.Must(q.Etcd.AlarmList(q.Ctx)).Alarms; len(alarms) > 0 {
				t.Fatalf("etcd has the alarms %v", alarms)
			}

			q.requireCancel("pending", true)
			q.RequireNoError(q.start(testConfig{}).Register(q.NewManualJob("invoices", 1, nil)))
			q.WaitForJob("invoices", func(admin.Job) bool { return true })
			q.RequireOutcome(q.SendTrigger("invoices", admin.TriggerOptions{}), admin.Succeeded)
			testbed.WaitUntil(t, "the stored timer has fired", func() bool { return len(q.getCalls("stored")) == 1 })
		})
	}
}
