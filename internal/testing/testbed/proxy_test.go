package testbed

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"
)

func newEchoProxy(t *testing.T) *Proxy {
	t.Helper()
	listener, err := net.Listen("tcp", ReserveAddr(t))
	requireNoError(t, "listen", err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return NewProxy(t, listener.Addr().String())
}

func dialProxy(t *testing.T, proxy *Proxy) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", proxy.Addr())
	requireNoError(t, "dial", err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// ping sends a byte and waits for one.
func ping(conn net.Conn, timeout time.Duration) error {
	_, writeErr := conn.Write([]byte{1})
	deadlineErr := conn.SetReadDeadline(time.Now().Add(timeout))
	_, readErr := conn.Read(make([]byte, 1))
	return errors.Join(writeErr, deadlineErr, readErr)
}

func TestABlackholeBuffersTrafficUntilRestored(t *testing.T) {
	t.Parallel()
	proxy := newEchoProxy(t)
	old := dialProxy(t, proxy)
	requireNoError(t, "ping", ping(old, WaitTimeout))

	proxy.Blackhole()
	conns := []net.Conn{old, dialProxy(t, proxy)}
	for _, conn := range conns {
		if err := ping(conn, 100*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("ping through a blackhole = %v, want a timeout", err)
		}
	}
	proxy.Restore()
	for _, conn := range conns {
		requireNoError(t, "set a deadline", conn.SetReadDeadline(time.Now().Add(WaitTimeout)))
		requireNoError(t, "end the stream", conn.(*net.TCPConn).CloseWrite())
		if got, err := io.ReadAll(conn); err != nil || len(got) != 1 {
			t.Errorf("got %v, %v; want the held byte and the end of the stream", got, err)
		}
	}
}

func TestDisconnectClosesAndRefusesConnectionsUntilRestored(t *testing.T) {
	t.Parallel()
	proxy := newEchoProxy(t)
	conn := dialProxy(t, proxy)
	requireNoError(t, "ping", ping(conn, WaitTimeout))

	proxy.Disconnect()
	if err := ping(conn, WaitTimeout); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("ping after Disconnect = %v, want a closed connection", err)
	}
	WaitUntil(t, "the proxy to refuse connections", func() bool {
		conn, err := net.Dial("tcp", proxy.Addr())
		if err == nil {
			_ = conn.Close()
		}
		return err != nil
	})
	proxy.Restore()
	requireNoError(t, "ping", ping(dialProxy(t, proxy), WaitTimeout))
}

func TestADelayAppliesInEachDirection(t *testing.T) {
	t.Parallel()
	const delay = 50 * time.Millisecond
	proxy := newEchoProxy(t)
	proxy.Delay(delay)
	startTime := time.Now()
	requireNoError(t, "ping", ping(dialProxy(t, proxy), WaitTimeout))
	if elapsed := time.Since(startTime); elapsed < 2*delay {
		t.Errorf("a round trip took %v, want at least %v", elapsed, 2*delay)
	}
}
