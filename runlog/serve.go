package runlog

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/runlog/internal/signature"
)

const (
	minTokenLength = 16
	// writeTimeout is how long a client may take to read the pending part of a log.
	writeTimeout = 5 * time.Minute
)

// Handler serves the logs to readers that have the token, of at least 16 characters. logURL is the
// instance's Config.LogURL. [github.com/shardjob/shardjob/runlog/logclient] sends a signature valid
// only there, and other clients can send "Authorization: Bearer <token>".
//
//	GET /attempts?run=RUN                          the run's logs, as JSON
//	GET /log?run=RUN&id=ID[&offset=N][&follow=1]   one log's bytes
//
// To serve it under a path, use [http.StripPrefix].
func (s *Store) Handler(token, logURL string) (http.Handler, error) {
	if token = strings.TrimSpace(token); len(token) < minTokenLength {
		return nil, fmt.Errorf("runlog: the log token has %d characters, and needs at least %d", len(token), minTokenLength)
	}
	if logURL == "" {
		return nil, errors.New("runlog: the handler needs the LogURL at which readers reach it")
	}
	expected := sha256.Sum256([]byte(token))
	mux := http.NewServeMux()
	mux.HandleFunc("GET /attempts", s.serveAttempts)
	mux.HandleFunc("GET /log", s.serveLog)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		scheme, given, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		got := sha256.Sum256([]byte(given))
		authentic, fresh := strings.EqualFold(scheme, "Bearer") && subtle.ConstantTimeCompare(got[:], expected[:]) == 1, true
		if strings.EqualFold(scheme, signature.Scheme) {
			authentic, fresh = signature.Verify(given, token, logURL, r.URL, time.Now())
		}
		switch {
		case !authentic:
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "the log token is missing or wrong", http.StatusUnauthorized)
		case !fresh:
			http.Error(w, "the request's timestamp exceeds the allowed clock skew", http.StatusPreconditionFailed)
		default:
			mux.ServeHTTP(w, r)
		}
	}), nil
}

func (s *Store) serveAttempts(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	attempts, _ := s.Attempts(r.Context(), r.FormValue("run")) // it never fails
	_ = json.NewEncoder(w).Encode(attempts)                    // fails only if the client has disconnected
}

func (s *Store) serveLog(w http.ResponseWriter, r *http.Request) {
	offset, offsetErr := strconv.ParseInt(cmp.Or(r.FormValue("offset"), "0"), 10, 64)
	follow, followErr := strconv.ParseBool(cmp.Or(r.FormValue("follow"), "false"))
	if offsetErr != nil || followErr != nil {
		http.Error(w, "offset must be a number of bytes, and follow true or false", http.StatusBadRequest)
		return
	}
	// The path comes from the index, never from the request.
	var file *os.File
	e, err := s.findEntry(r.FormValue("run"), r.FormValue("id")), fs.ErrNotExist
	if e != nil {
		file, err = os.Open(s.path(e))
	}
	if errors.Is(err, fs.ErrNotExist) {
		http.Error(w, "there is no such log", http.StatusNotFound)
		return
	} else if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	defer file.Close()
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	if !s.streamLog(w, r, e, file, offset, follow) {
		panic(http.ErrAbortHandler) // a normal end of the response would imply a complete log
	}
}

// streamLog sends a log, and reports whether it reached the end.
func (s *Store) streamLog(w http.ResponseWriter, r *http.Request, e *entry, file *os.File, offset int64, follow bool) bool {
	control := http.NewResponseController(w)
	for {
		size, changed := s.watch(e)
		if offset < 0 {
			offset = max(0, size+offset)
		}
		_ = control.SetWriteDeadline(time.Now().Add(writeTimeout)) // a wrapped writer may not support deadlines
		if offset < size {
			if _, err := io.CopyN(w, io.NewSectionReader(file, offset, size-offset), size-offset); err != nil {
				return false
			}
			offset = size
		}
		if !follow || changed == nil {
			return true
		}
		_ = control.Flush() // a disconnect cancels the request's context
		_ = control.SetWriteDeadline(time.Time{})
		select {
		case <-changed:
		case <-r.Context().Done():
			return false
		case <-s.closed:
			return false
		}
	}
}
