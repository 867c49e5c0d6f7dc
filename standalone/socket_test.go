package standalone_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/standalone"
)

func TestDefaultEndpointIsAPrivateUnixSocket(t *testing.T) {
	parent, err := os.MkdirTemp("/tmp", "socket") // the path of t.TempDir may be too long
	requireNoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(parent) })
	t.Setenv("TMPDIR", filepath.Join(parent, strings.Repeat("t", 100)))
	for name, wantInDataDirectory := range map[string]bool{"short": true, strings.Repeat("long", 30): false, "a b,c?#%": false} {
		config := standalone.Config{Dir: filepath.Join(parent, name), UnsafeNoFsync: true}
		server, _ := startServer(t, config)
		path, isUnix := strings.CutPrefix(server.Endpoint(), "unix://")
		if !isUnix || strings.HasPrefix(path, config.Dir) != wantInDataDirectory {
			t.Fatalf("Dir %q has endpoint %q", config.Dir, server.Endpoint())
		}
		for _, file := range []string{path, filepath.Dir(path)} {
			info, err := os.Stat(file)
			if requireNoError(t, err); info.Mode().Perm()&0o077 != 0 {
				t.Errorf("%s has mode %v, want no access for other users", file, info.Mode())
			}
		}
		putKey(t, server, "k", "v")
		client := testbed.NewClient(t, server.Endpoint())
		server.Close()
		if _, err := os.Stat(filepath.Dir(path)); (err == nil) != wantInDataDirectory {
			t.Errorf("after Close, Stat(%q) = %v", filepath.Dir(path), err)
		}

		// A crash leaves the socket's file behind. The endpoint is the same after a restart.
		requireNoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		requireNoError(t, os.WriteFile(path, nil, 0o600))
		restarted, _ := startServer(t, config)
		if restarted.Endpoint() != server.Endpoint() {
			t.Fatalf("the endpoint changed from %q to %q", server.Endpoint(), restarted.Endpoint())
		}
		_, err := client.Get(t.Context(), "k")
		requireNoError(t, err)
	}
}

func TestSocketThatCannotBeCreatedInTheDataDirectoryUsesATemporaryOne(t *testing.T) {
	t.Parallel()
	directory, err := os.MkdirTemp("/tmp", "socket") // the path of t.TempDir may be too long
	requireNoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(directory) })
	// A non-empty directory at the socket's path simulates a file system without sockets.
	requireNoError(t, os.MkdirAll(filepath.Join(directory, "member", "etcd.sock", "entry"), 0o700))
	server, _ := startServer(t, standalone.Config{Dir: directory, UnsafeNoFsync: true})
	if !strings.HasPrefix(server.Endpoint(), "unix://") || strings.Contains(server.Endpoint(), directory) {
		t.Errorf("the endpoint is %q, expected a Unix socket outside %s", server.Endpoint(), directory)
	}
	putKey(t, server, "k", "v")
}
