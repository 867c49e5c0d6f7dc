package console

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestKilledInstanceIsShownByAConsoleThatStartsLater(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		job := shardjob.Job{Name: "export", Shards: 4, Handler: cluster.Succeed}
		leader, other := s.StartInstance("a", job), s.StartInstance("b", job)
		synctest.Sleep(time.Second)
		leader.Crash()
		synctest.Sleep(time.Minute)
		s.requirePage("instances", "1 live instance", "Recent departures", "lease expired", "2 to b", `href="instance?id=a"`)
		s.requirePage("instance?id=a", "a departed", "It stopped without a drain", "Reassigned", "export items 0-1 b", `href="instance?id=b"`)

		other.Crash()
		synctest.Sleep(time.Minute)
		s.requirePage("instances", "No live instances", "4 unassigned", "2 to b")
		s.requirePage("instance?id=b", "Still assigned to it", "4 more assigned")

		s.StartInstance("b", job)
		s.RequireNoError(s.Admin.Shutdown(s.Ctx, "b"))
		s.requirePage("instance?id=b", "operator's shutdown", "lease expired restarted")
		if page := s.getData[instancesPage]("instances"); page.DepartureCount != 3 || page.Departures[0].Cause != admin.DepartureShutdown {
			t.Errorf("departures = %+v", page.Departures)
		}
		s.get("instance?id=never", http.StatusNotFound)
	})
}

func TestInstancesPageListsOlderDeparturesOnRequest(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		for i := range recentDepartureCount + 1 {
			s.PutKey(fmt.Sprintf("sessions/old-%02d/1", i), fmt.Sprintf(`{"v":1,"host":"<b>host</b>","cause":"stopped","last_seen":"1999-01-%02dT00:00:00Z"}`, i+1))
		}
		s.StartInstance("a")
		if text := s.requirePage("instances", "old-10", "clean stop", "&lt;b&gt;host", "Show all 11 departures"); strings.Contains(text, "old-00") {
			t.Error("the oldest departure is listed")
		}
		s.requirePage("instances?departures=all", "old-00")
	})
}

func TestInstancePageShowsWhatItHoldsAndItsLoad(t *testing.T) {
	runWithFakeClock(t, func(t *testing.T, s *fakeClockSite) {
		gate := s.NewGate()
		defer gate.Open()
		jobs := []shardjob.Job{{Name: "archive", Shards: 6, Handler: cluster.Succeed}, {Name: "export", Shards: 4, Handler: gate.Wait}}
		s.Start(shardjob.Config{InstanceID: "a", Host: "node-1", MaxConcurrent: 1, Labels: map[string]string{"zone": "eu"}}, jobs...)
		s.StartInstance("b", jobs...)
		synctest.Sleep(time.Second)
		s.SendTrigger("export", admin.TriggerOptions{})
		synctest.Sleep(5 * time.Second)
		s.requirePage("instance?id=a", "in service leader", "Items held 5 50% of 10", "zone=eu", "export 2 of 4", "1 running · 1 queued archive 3 of 6", "shardjob disable a")
		if page := s.getData[instancePage]("instance?id=b"); page.Instance.Running != 2 || page.Jobs[0].Name != "export" || page.Jobs[1].Held != 3 {
			t.Errorf("page = %+v", page)
		}

		s.RequireNoError(s.Admin.Disable(s.Ctx, "node-1"))
		if text := s.requirePage("instance?id=a", "disabled", "moving away", "shardjob enable node-1"); strings.Contains(text, "shardjob disable") {
			t.Error("a disabled instance has a command that disables it")
		}
		const warning = "Every instance is disabled"
		if strings.Contains(s.requirePage("instances"), warning) {
			t.Error("the warning is shown while b is in service")
		}
		s.RequireNoError(s.Admin.Disable(s.Ctx, "b"))
		s.requirePage("instances", warning, "shardjob enable b")
		s.requirePage("jobs", warning)
	})
}
