package standalone

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	"go.etcd.io/etcd/server/v3/storage/datadir"
)

const (
	socketName = "etcd.sock"
	// maxSocketPathLength is macOS's limit in bytes. Linux allows 107.
	maxSocketPathLength = 103
)

// listenUnix listens on a Unix socket that only the current user can reach, and sets s.endpoint.
// The caller holds the lock on dataDirectory.
func (s *Server) listenUnix(ctx context.Context, dataDirectory string) (net.Listener, error) {
	directory, err := filepath.Abs(datadir.ToMemberDir(dataDirectory))
	if err != nil {
		return nil, err
	}
	if isUsableSocketDirectory(directory) {
		// Some file systems, such as SMB shares, cannot hold a socket or set its mode.
		if listener, err := s.listenInDirectory(ctx, directory); err == nil {
			return listener, nil
		}
	}
	if directory, err = createTemporarySocketDirectory(directory); err != nil {
		return nil, fmt.Errorf("data directory %q cannot hold a Unix socket, and creating a temporary directory failed: %w", dataDirectory, err)
	}
	s.cleanups = append(s.cleanups, func() { _ = os.Remove(directory) }) // the next start removes a leftover
	return s.listenInDirectory(ctx, directory)
}

// listenInDirectory listens on a socket of mode 0600 in directory, and sets s.endpoint.
func (s *Server) listenInDirectory(ctx context.Context, directory string) (net.Listener, error) {
	path := filepath.Join(directory, socketName)
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) { // left by a crash
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	s.closeOnStop(listener)
	s.endpoint = "unix://" + path
	return listener, nil
}

// isUsableSocketDirectory reports whether the path of a socket in directory fits in a socket address,
// and is unchanged by parsing as a URL or as a list of endpoints.
func isUsableSocketDirectory(directory string) bool {
	return filepath.IsAbs(directory) && len(filepath.Join(directory, socketName)) <= maxSocketPathLength &&
		!strings.ContainsFunc(directory, func(c rune) bool {
			return unicode.IsSpace(c) || unicode.IsControl(c) || strings.ContainsRune(`,"?#%`, c)
		})
}

// createTemporarySocketDirectory creates a private directory with a short path. Its name is derived
// from memberDirectory, so that clients reconnect after a restart.
func createTemporarySocketDirectory(memberDirectory string) (string, error) {
	digest := sha256.Sum256([]byte(memberDirectory))
	name := fmt.Sprintf("shardjob-etcd-%x", digest[:6])
	parent := os.TempDir()
	if !isUsableSocketDirectory(filepath.Join(parent, name+"-4294967295")) { // MkdirTemp's longest suffix
		parent = "/tmp"
	}
	// An existing directory is never reused, since another user may own it.
	directory := filepath.Join(parent, name)
	if os.RemoveAll(directory) == nil && os.Mkdir(directory, 0o700) == nil {
		return directory, nil
	}
	return os.MkdirTemp(parent, name+"-")
}
