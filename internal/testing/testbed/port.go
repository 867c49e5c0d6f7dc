package testbed

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
)

// These ports are below the ephemeral range, so no outgoing connection binds one while its server is down.
const firstPort, portCount = 20000, 12000

// Test binaries share one file and lock one byte of it for each reserved port. The locks are released when the
// process exits.
var portLocks = sync.OnceValues(func() (*os.File, error) {
	name := fmt.Sprintf("shardjob-test-ports-%d", os.Getuid())
	return os.OpenFile(filepath.Join(os.TempDir(), name), os.O_RDWR|os.O_CREATE, 0o600)
})

var (
	portMu   sync.Mutex
	nextPort = rand.IntN(portCount)
)

// ReserveAddr returns an unused loopback "host:port" that no other test gets, in any test binary.
func ReserveAddr(t testing.TB) string {
	t.Helper()
	addr, err := reserveAddr()
	requireNoError(t, "find a free port", err)
	return addr
}

func reserveAddr() (string, error) {
	locks, err := portLocks()
	if err != nil {
		return "", err
	}
	portMu.Lock()
	defer portMu.Unlock()
	for range portCount {
		nextPort = (nextPort + 1) % portCount
		lock := syscall.Flock_t{Type: syscall.F_WRLCK, Start: int64(nextPort), Len: 1}
		if syscall.FcntlFlock(locks.Fd(), syscall.F_SETLK, &lock) != nil {
			continue
		}
		if port := firstPort + nextPort; canBind(port) {
			return fmt.Sprintf("127.0.0.1:%d", port), nil
		}
	}
	return "", fmt.Errorf("all %d ports from %d are in use", portCount, firstPort)
}

func canBind(port int) bool {
	// A child forked now would inherit the socket, and so hold the port.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	err = syscall.Bind(socket, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port})
	return errors.Join(err, syscall.Close(socket)) == nil
}
