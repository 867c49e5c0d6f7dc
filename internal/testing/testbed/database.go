package testbed

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
)

// StartPostgres starts a PostgreSQL server and returns the superuser's URL of an empty database. flags override the
// default settings, which disable fsync.
func StartPostgres(t testing.TB, flags ...string) string {
	t.Helper()
	initdb, postgres, isReady := RequireProgram(t, "initdb"), RequireProgram(t, "postgres"), RequireProgram(t, "pg_isready")
	env, addr := newServerEnvironment(t), ReserveAddr(t)
	host, port, _ := net.SplitHostPort(addr)

	RunProcess(t, env.newCommand(initdb, "--pgdata=data", "--username=postgres", "--auth=trust",
		"--encoding=UTF8", "--no-locale", "--no-sync"))
	server := StartProcess(t, env.newCommand(postgres, append([]string{"-D", "data", "-h", host, "-p", port,
		"--unix_socket_directories=", "--fsync=off", "--full_page_writes=off", "--shared_buffers=16MB"}, flags...)...))
	t.Cleanup(func() {
		server.Signal(syscall.SIGQUIT) // as fast as SIGKILL, and frees its shared memory
		server.Wait()
	})
	server.waitUntilReady(func() error {
		return exec.Command(isReady, "-h", host, "-p", port, "-U", "postgres").Run()
	})
	return fmt.Sprintf("postgres://postgres@%s/postgres?sslmode=disable", addr)
}

// StartMariaDB starts a MariaDB server and returns root's go-sql-driver/mysql DSN of an empty database.
func StartMariaDB(t testing.TB) string {
	t.Helper()
	install, mariadbd, client := RequireProgram(t, "mariadb-install-db"), RequireProgram(t, "mariadbd"), RequireProgram(t, "mariadb")
	env, addr := newServerEnvironment(t), ReserveAddr(t)
	host, port, _ := net.SplitHostPort(addr)
	flags := []string{
		"--no-defaults", "--datadir=" + filepath.Join(env.dir, "data"), "--tmpdir=" + env.dir,
		"--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M",
		"--innodb-flush-log-at-trx-commit=0", "--innodb-flush-method=nosync", "--debug-no-sync",
	}

	RunProcess(t, env.newCommand(install, append(flags, "--auth-root-authentication-method=normal", "--skip-test-db")...))
	server := StartProcess(t, env.newCommand(mariadbd, append(flags, "--bind-address="+host, "--port="+port,
		"--socket=socket", "--skip-name-resolve", "--character-set-server=utf8mb4")...))
	server.waitUntilReady(func() error {
		return exec.Command(client, "--no-defaults", "--protocol=tcp", "--host="+host, "--port="+port,
			"--user=root", "--execute=CREATE DATABASE IF NOT EXISTS test").Run()
	})
	return fmt.Sprintf("root@tcp(%s)/test", addr)
}

// serverEnvironment is the working directory and the user of a database server. Both servers refuse to run as root,
// so under root they run as nobody.
type serverEnvironment struct {
	dir  string
	user *syscall.Credential // nil for the current user
}

func newServerEnvironment(t testing.TB) serverEnvironment {
	t.Helper()
	dir, err := os.MkdirTemp("", "shardjob-test-") // another user cannot access t.TempDir
	requireNoError(t, "create the server directory", err)
	t.Cleanup(func() { requireNoError(t, "remove the server directory", os.RemoveAll(dir)) })
	if os.Geteuid() != 0 {
		return serverEnvironment{dir: dir}
	}
	nobody, err := user.Lookup("nobody")
	requireNoError(t, "find an unprivileged user", err)
	uid, _ := strconv.Atoi(nobody.Uid) // both are numbers on Unix
	gid, _ := strconv.Atoi(nobody.Gid)
	requireNoError(t, "chown the server directory", os.Chown(dir, uid, gid))
	return serverEnvironment{dir: dir, user: &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}
}

func (h serverEnvironment) newCommand(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Dir = h.dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: h.user}
	return cmd
}
