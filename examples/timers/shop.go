package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/timer"
)

const maxBodyBytes = 4 << 10

var (
	errBadRequest = errors.New("the request is invalid")
	errNotPayable = errors.New("the order has expired, is paid or does not exist")
)

type order struct{ Customer string }

type report struct{ Email string }

type shop struct {
	orders  *timer.Queue[order]
	reports *timer.Queue[report]
}

// newShopHandler registers the shop's queues with sched, and returns its HTTP API. The timers' handlers write to output.
func newShopHandler(sched *shardjob.Scheduler, output *slog.Logger) (http.Handler, error) {
	retry := shardjob.Retry{Max: 5, Factor: 2}
	orders, ordersErr := timer.NewQueue(sched, timer.Config[order]{
		Name: "order-timeouts", Timeout: time.Minute, Retry: retry,
		Handler: func(_ context.Context, event timer.Event[order]) error {
			output.Info("order expired", "order", event.ID, "customer", event.Payload.Customer, "idempotency_key", event.RunID)
			return nil
		},
	})
	reports, reportsErr := timer.NewQueue(sched, timer.Config[report]{
		Name: "reports", Timeout: time.Minute, Retry: retry,
		Handler: func(_ context.Context, event timer.Event[report]) error {
			output.Info("report sent", "customer", event.ID, "email", event.Payload.Email, "fire", event.FireTime, "idempotency_key", event.RunID)
			return nil
		},
	})
	s, mux := &shop{orders, reports}, http.NewServeMux()
	mux.Handle("PUT /orders/{id}", endpoint(s.placeOrder))
	mux.Handle("GET /orders/{id}", endpoint(s.getOrder))
	mux.Handle("POST /orders/{id}/payment", endpoint(s.payOrder))
	mux.Handle("PUT /reports/{id}", endpoint(s.scheduleReport))
	mux.Handle("DELETE /reports/{id}", endpoint(s.cancelReport))
	return http.MaxBytesHandler(mux, maxBodyBytes), errors.Join(ordersErr, reportsErr)
}

func (s *shop) placeOrder(_ http.ResponseWriter, r *http.Request) error {
	var body struct{ Customer, Timeout string }
	decodeErr := json.NewDecoder(r.Body).Decode(&body)
	timeout, err := time.ParseDuration(body.Timeout)
	if err := errors.Join(decodeErr, err); err != nil {
		return fmt.Errorf("%w: %w", errBadRequest, err)
	}
	// Unlike Set, Create does not extend the deadline if the request is repeated.
	return s.orders.Create(r.Context(), timer.Timer[order]{ID: r.PathValue("id"), At: time.Now().Add(timeout), Payload: order{body.Customer}})
}

func (s *shop) getOrder(w http.ResponseWriter, r *http.Request) error {
	info, err := s.orders.Get(r.Context(), r.PathValue("id"))
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(info.Status)
}

// payOrder lets Cancel decide the race with the timeout, so that no order is both paid and expired.
func (s *shop) payOrder(_ http.ResponseWriter, r *http.Request) error {
	cancelled, err := s.orders.Cancel(r.Context(), r.PathValue("id"))
	if err == nil && !cancelled {
		return errNotPayable
	}
	return err
}

func (s *shop) scheduleReport(_ http.ResponseWriter, r *http.Request) error {
	var body struct {
		Cron, Email string
		TimeZone    string `json:"time_zone"`
	}
	if err := json.NewDecoder(r.Body).Decode(&body); err != nil {
		return fmt.Errorf("%w: %w", errBadRequest, err)
	}
	return s.reports.Set(r.Context(), timer.Timer[report]{ID: r.PathValue("id"), Cron: body.Cron, TimeZone: body.TimeZone, Payload: report{body.Email}})
}

func (s *shop) cancelReport(_ http.ResponseWriter, r *http.Request) error {
	_, err := s.reports.Cancel(r.Context(), r.PathValue("id"))
	return err
}

// endpoint is an HTTP handler whose error selects the status code.
type endpoint func(http.ResponseWriter, *http.Request) error

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch err := e(w, r); {
	case err == nil:
	case errors.Is(err, errBadRequest), errors.Is(err, timer.ErrInvalid):
		http.Error(w, err.Error(), http.StatusBadRequest)
	case errors.Is(err, timer.ErrNotFound):
		http.Error(w, err.Error(), http.StatusNotFound)
	case errors.Is(err, errNotPayable), errors.Is(err, timer.ErrExists):
		http.Error(w, err.Error(), http.StatusConflict)
	default:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	}
}
