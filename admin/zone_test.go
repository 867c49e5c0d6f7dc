package admin_test

import (
	"testing"
	"time"

	"github.com/shardjob/shardjob/admin"
)

func TestConvertTimesLeavesAHandlersErrorUnchanged(t *testing.T) {
	t.Parallel()
	const message = "no rate for 2027-01-31T06:00:00Z"
	status := admin.Status{Items: []admin.Item{{LastFailure: &admin.Run{Message: message}}}}
	got := status.ConvertTimes("Item 0 restarts at 2027-01-31 06:00:00 UTC, after consecutive failure 1: "+message+".", time.FixedZone("JST", 9*3600))
	if want := "Item 0 restarts at 2027-01-31 15:00:00 JST, after consecutive failure 1: " + message + "."; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
