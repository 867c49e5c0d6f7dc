package main

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/shardjobtest"
	"github.com/shardjob/shardjob/shardjobtest/memetcd"
)

func TestShopExpiresUnpaidOrdersAndSendsReports(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var output strings.Builder
		instance := shardjobtest.NewClusterOn(t, memetcd.NewClient(t), "shop").Prepare(shardjob.Config{LeaseTTL: time.Minute})
		handler, err := newShopHandler(instance.Scheduler, slog.New(slog.NewTextHandler(&output, nil)))
		if err != nil {
			t.Fatal(err)
		}
		instance.Start(t.Context())
		sendRequest := func(method, path, body string, expectedStatus int) {
			t.Helper()
			response := httptest.NewRecorder()
			handler.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), method, path, strings.NewReader(body)))
			if response.Code != expectedStatus {
				t.Errorf("%s %s returned %d %s, expected %d", method, path, response.Code, response.Body, expectedStatus)
			}
		}
		const orderBody = `{"customer": "acme", "timeout": "30m"}`
		sendRequest("PUT", "/orders/paid", orderBody, http.StatusOK)
		sendRequest("PUT", "/orders/unpaid", orderBody, http.StatusOK)
		sendRequest("PUT", "/orders/unpaid", orderBody, http.StatusConflict)
		sendRequest("GET", "/orders/unpaid", "", http.StatusOK)
		sendRequest("POST", "/orders/paid/payment", "", http.StatusOK)
		sendRequest("PUT", "/reports/acme", `{"cron": "@hourly", "time_zone": "Berlin"}`, http.StatusBadRequest)
		sendRequest("PUT", "/reports/acme", `{"cron": "@hourly", "time_zone": "Europe/Berlin"}`, http.StatusOK)
		time.Sleep(150 * time.Minute)
		sendRequest("POST", "/orders/unpaid/payment", "", http.StatusConflict)
		sendRequest("GET", "/orders/unpaid", "", http.StatusNotFound)
		sendRequest("DELETE", "/reports/acme", "", http.StatusOK)
		time.Sleep(time.Hour)
		if err := instance.Stop(); err != nil {
			t.Fatal(err)
		}
		if text := output.String(); strings.Count(text, "order expired") != 1 || !strings.Contains(text, "order=unpaid") || strings.Count(text, "report sent") != 2 {
			t.Errorf("the output is\n%s", text)
		}
	})
}
