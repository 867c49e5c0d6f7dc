package testbed

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardjob/shardjob/internal/backoff"
)

// Proxy forwards TCP connections to a target, and injects network faults. It is safe for concurrent use.
type Proxy struct {
	t            testing.TB
	addr, target string
	// findSender, if set, returns another proxy whose Blackhole also blocks the connection on which a client sent
	// the given bytes.
	findSender func([]byte) *Proxy
	delay      atomic.Int64
	workers    sync.WaitGroup

	mu             sync.Mutex
	blackholeEnded chan struct{} // closed when the blackhole ends; nil if there is none
	disconnect     func()        // closes the listener and every connection; nil while disconnected
}

// NewProxy starts a proxy to target, a "host:port".
func NewProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	return newProxy(t, target, nil)
}

func newProxy(t testing.TB, target string, findSender func([]byte) *Proxy) *Proxy {
	t.Helper()
	p := &Proxy{t: t, addr: ReserveAddr(t), target: target, findSender: findSender}
	p.Restore()
	t.Cleanup(func() {
		p.Disconnect()
		p.workers.Wait()
	})
	return p
}

// Addr returns the "host:port" to dial instead of the target.
func (p *Proxy) Addr() string { return p.addr }

// Blackhole buffers all traffic, in both directions and on new connections too. Restore delivers it; Disconnect
// drops it.
func (p *Proxy) Blackhole() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.blackholeEnded == nil {
		p.blackholeEnded = make(chan struct{})
	}
}

// Disconnect closes every connection and refuses new ones.
func (p *Proxy) Disconnect() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.disconnect != nil {
		p.disconnect()
		p.disconnect = nil
	}
}

// Delay adds the latency d in each direction. It does not limit throughput.
func (p *Proxy) Delay(d time.Duration) { p.delay.Store(int64(d)) }

// Restore undoes Blackhole, Disconnect and Delay.
func (p *Proxy) Restore() {
	p.t.Helper()
	p.Delay(0)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.blackholeEnded != nil {
		close(p.blackholeEnded)
		p.blackholeEnded = nil
	}
	if p.disconnect != nil {
		return
	}
	// A child between fork and exec can briefly keep the previous listener open.
	var listener net.Listener
	WaitUntilNoError(p.t, "the proxy's port", func() (err error) {
		listener, err = net.Listen("tcp", p.addr)
		return err
	})
	ctx, cancel := context.WithCancel(context.Background())
	p.disconnect = func() {
		cancel()
		_ = listener.Close()
	}
	p.workers.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.workers.Go(func() { p.serve(ctx, client.(*net.TCPConn)) })
		}
	})
}

// waitWhileBlackholed returns when p has no blackhole or ctx has ended.
func (p *Proxy) waitWhileBlackholed(ctx context.Context) {
	p.mu.Lock()
	held := p.blackholeEnded
	p.mu.Unlock()
	if held != nil {
		select {
		case <-held:
		case <-ctx.Done():
		}
	}
}

func (p *Proxy) serve(ctx context.Context, client *net.TCPConn) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = client.Close() })
	p.waitWhileBlackholed(ctx)
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.target)
	if err != nil {
		return
	}
	server := conn.(*net.TCPConn)
	context.AfterFunc(ctx, func() { _ = server.Close() })

	l := &proxyConn{proxy: p, close: cancel}
	toServer, toClient := make(chan packet, 1024), make(chan packet, 1024)
	var copiers sync.WaitGroup
	copiers.Go(func() { l.read(ctx, client, toServer) })
	copiers.Go(func() { l.write(ctx, toServer, server) })
	copiers.Go(func() { l.read(ctx, server, toClient) })
	copiers.Go(func() { l.write(ctx, toClient, client) })
	copiers.Wait()
}

// proxyConn is one connection through a proxy.
type proxyConn struct {
	proxy  *Proxy
	sender atomic.Pointer[Proxy]
	close  func()
}

// packet is a chunk of data in transit. An empty one is EOF, which is delayed and blackholed like data.
type packet struct {
	data []byte
	due  time.Time
}

func (l *proxyConn) read(ctx context.Context, from net.Conn, queue chan<- packet) {
	defer close(queue)
	buffer := make([]byte, 32<<10)
	for {
		n, _ := from.Read(buffer) // a TCP read returns bytes or an error, never both
		if l.proxy.findSender != nil && l.sender.Load() == nil {
			l.sender.CompareAndSwap(nil, l.proxy.findSender(buffer[:n]))
		}
		select {
		case queue <- packet{bytes.Clone(buffer[:n]), time.Now().Add(time.Duration(l.proxy.delay.Load()))}:
		case <-ctx.Done():
			return
		}
		if n == 0 {
			return
		}
	}
}

func (l *proxyConn) write(ctx context.Context, queue <-chan packet, to *net.TCPConn) {
	for next := range queue {
		if wait := time.Until(next.due); wait > 0 {
			backoff.Sleep(ctx, wait)
		}
		l.proxy.waitWhileBlackholed(ctx)
		if sender := l.sender.Load(); sender != nil {
			sender.waitWhileBlackholed(ctx)
		}
		err := ctx.Err()
		switch {
		case err != nil:
		case len(next.data) == 0:
			err = to.CloseWrite()
		default:
			_, err = to.Write(next.data)
		}
		if err != nil {
			l.close()
			return
		}
	}
}
