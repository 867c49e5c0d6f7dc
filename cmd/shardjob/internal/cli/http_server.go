package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/shardjob/shardjob/task"
)

// tokenFlags supply the token that authenticates HTTP requests to a runner or a console.
type tokenFlags struct{ token, file string }

func (t *tokenFlags) addFlags(f *pflag.FlagSet) {
	f.StringVar(&t.token, "http-token", "", "token for the console, the metrics and instances' logs; prefer SHARDJOB_HTTP_TOKEN or --http-token-file")
	f.StringVar(&t.file, "http-token-file", "", "file that contains the HTTP token")
}

// readToken returns "" if neither flag is set.
func (t *tokenFlags) readToken() (string, error) {
	if t.file == "" {
		return strings.TrimSpace(t.token), nil
	}
	token, err := task.Secret{File: t.file}.Read()
	if err != nil {
		return "", newExitError(exitUsage, "--http-token-file: %w", err)
	}
	return token, nil
}

// httpServer is a bound listener and its routes. It accepts requests once serve is called.
type httpServer struct {
	net.Listener
	mux *http.ServeMux
	// url is the advertised base URL, without a trailing slash.
	url string
	// token is explicitToken or, if that is empty, a random token.
	token, explicitToken string
}

// newHTTPServer listens on address. It rejects a non-loopback address unless flags supply a token.
func newHTTPServer(address, advertiseURL string, flags tokenFlags) (*httpServer, error) {
	token, err := flags.readToken()
	if err != nil {
		return nil, err
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, newExitError(exitUsage, "--listen takes host:port, as in 127.0.0.1:8080: %w", err)
	}
	if token == "" && !resolved.IP.IsLoopback() {
		return nil, newExitError(exitUsage, "--listen %s is not a loopback address, so set SHARDJOB_HTTP_TOKEN or --http-token-file", address)
	}
	listener, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --listen", err)
	}
	host, port, _ := net.SplitHostPort(listener.Addr().String())
	if resolved.IP == nil || resolved.IP.IsUnspecified() {
		if host, err = findAdvertisedHost(); err != nil {
			return nil, errors.Join(err, listener.Close())
		}
	}
	return &httpServer{
		Listener: listener, mux: http.NewServeMux(), token: cmp.Or(token, rand.Text()), explicitToken: token,
		url: strings.TrimSuffix(cmp.Or(advertiseURL, "http://"+net.JoinHostPort(host, port)), "/"),
	}, nil
}

// serve handles requests until stop is called, which waits up to one second for those in flight.
func (s *httpServer) serve(log *slog.Logger) (stop func()) {
	server := &http.Server{
		Handler: s.mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	go func() {
		if err := server.Serve(s); !errors.Is(err, http.ErrServerClosed) {
			log.Error("stopped serving HTTP", "error", err)
		}
	}()
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			_ = server.Close()
		}
	}
}

const hostLookupTimeout = 2 * time.Second

// findAdvertisedHost returns the host to advertise for a listener that binds all interfaces.
func findAdvertisedHost() (string, error) {
	hostname, err := os.Hostname()
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), hostLookupTimeout)
	defer cancel()
	addresses, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", hostname) // on failure, selectAdvertisedHost falls back to hostname
	return selectAdvertisedHost(hostname, addresses), nil
}

// selectAdvertisedHost prefers an address to hostname, because the name of a pod or a container
// resolves only inside it.
func selectAdvertisedHost(hostname string, addresses []netip.Addr) string {
	if i := slices.IndexFunc(addresses, netip.Addr.IsGlobalUnicast); i >= 0 {
		return addresses[i].Unmap().String()
	}
	return hostname
}
