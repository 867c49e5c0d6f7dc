package alert_test

import (
	"fmt"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/alert"
)

func ExampleAlert_deadline() {
	// A route sends this for shardjob.Job{Name: "settle", Cron: "0 2 * * *", Deadline: "06:00"}.
	fire := time.Date(2027, 1, 5, 2, 0, 0, 0, time.UTC)
	fmt.Println(alert.Alert{
		Kind: alert.Deadline, Namespace: "billing", Job: "settle", FireTime: fire, Deadline: fire.Add(4 * time.Hour),
		State: admin.Running, Message: "It is still running, on 2 of 8 items.",
	})
	// Output:
	// billing/settle missed its deadline (running)
	// Fire: 2027-01-05 02:00:00 UTC
	// Deadline: 2027-01-05 06:00:00 UTC
	// It is still running, on 2 of 8 items.
}
