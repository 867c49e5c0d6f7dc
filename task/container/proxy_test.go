//go:build linux

package container_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/container"
	"github.com/shardjob/shardjob/task/internal/tasktest"
)

func TestAContainerGetsOnlyTheProxyVariablesOfItsTask(t *testing.T) {
	t.Parallel()
	// The wrapper gives the engine the environment of a runner behind a proxy. Nothing is pulled.
	const runnerProxy = "http://runner:hunter22@proxy.invalid:3128"
	wrapper := filepath.Join(t.TempDir(), "engine")
	source := "#!/bin/sh\nfor name in http_proxy HTTP_PROXY https_proxy HTTPS_PROXY ftp_proxy FTP_PROXY; do export $name=" + runnerProxy + "; done\n"
	if err := os.WriteFile(wrapper, []byte(source+"exec "+newEngine(t)+` "$@"`), 0o700); err != nil {
		t.Fatal(err)
	}
	config := newScriptConfig(wrapper, `export -p; echo "task: $HTTPS_PROXY $https_proxy"`)
	config.Env = map[string]string{"HTTPS_PROXY": "http://task.invalid"}
	log, err := tasktest.Run(t, config, tasktest.NewShard())
	if err != nil || strings.Contains(log, "proxy.invalid") || !strings.Contains(log, "task: http://task.invalid http://task.invalid\n") {
		t.Errorf("got %q, %v", log, err)
	}
}

func TestTheEngineKeepsAProxyVariableThatAnotherTaskNamesAsASecret(t *testing.T) {
	t.Setenv("FTP_PROXY", "http://proxy.invalid:3128")
	task.Protect(task.Secret{Env: "FTP_PROXY"})
	engine := filepath.Join(t.TempDir(), "engine")
	if err := os.WriteFile(engine, []byte("#!/bin/sh\necho \"engine: $FTP_PROXY\" \"$@\"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	log, err := tasktest.Run(t, container.Config{Engine: engine, Image: "unused"}, tasktest.NewShard())
	if err != nil || !strings.Contains(log, "engine: [secret] ") || !strings.Contains(log, " --env=FTP_PROXY= ") {
		t.Errorf("got %q, %v", log, err)
	}
}
