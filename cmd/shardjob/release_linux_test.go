package main

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func readRepositoryFile(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("../..", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// manifest is the fields of a Kubernetes object that the command interprets.
type manifest struct {
	Data map[string]string
	Spec struct {
		Template struct {
			Spec struct {
				Containers []struct {
					Args []string
					Env  []struct{ Name string }
				}
			}
		}
	}
}

// readLastManifest returns the last object of a file in deploy/kubernetes.
func readLastManifest(t *testing.T, name string) (last manifest) {
	t.Helper()
	for decoder := yaml.NewDecoder(strings.NewReader(readRepositoryFile(t, "deploy/kubernetes/"+name))); ; {
		var next manifest
		if err := decoder.Decode(&next); errors.Is(err, io.EOF) {
			return last
		} else if err != nil {
			t.Fatal(err)
		}
		last = next
	}
}

func TestDeploymentFilesUseTheCommandsFlags(t *testing.T) {
	t.Parallel()
	term := newTerminal(t)
	help := term.requireSuccess("run", "--help")
	for _, name := range []string{"deployment.yaml", "cluster.yaml"} {
		container := readLastManifest(t, name).Spec.Template.Spec.Containers[0]
		term.requireSuccess(append(container.Args, "--help")...)
		for _, variable := range container.Env {
			help.requireOutput("--" + strings.ToLower(strings.ReplaceAll(strings.TrimPrefix(variable.Name, "SHARDJOB_"), "_", "-")))
		}
	}
	_, start, _ := strings.Cut(readRepositoryFile(t, "deploy/systemd/shardjob.service"), "ExecStart=/usr/bin/shardjob ")
	start, _, _ = strings.Cut(start, "\n")
	term.requireSuccess(append(strings.Fields(start), "--help")...).requireOutput("Run a job file:")
	term.writeFile("jobs.yaml", readRepositoryFile(t, "deploy/systemd/jobs.yaml"))
	term.requireSuccess("check", "jobs.yaml")
	term.requireSuccess("version").requireOutput(runtime.Version(), "linux/"+runtime.GOARCH)
}

func TestImageWithoutABaseRunsAJob(t *testing.T) {
	t.Parallel()
	podman, term := testbed.NewPodman(t), newTerminal(t)
	term.writeFile("Dockerfile", readRepositoryFile(t, "Dockerfile"))
	term.writeFile("jobs.yaml", readLastManifest(t, "jobs.yaml").Data["jobs.yaml"])
	testbed.RunProcess(t, exec.Command("install", "-m", "755", term.binary, filepath.Join(term.home, "shardjob")))
	jobFile := filepath.Join(term.home, "jobs.yaml")
	if err := os.Chmod(jobFile, 0o644); err != nil { // the image's user is not the test's
		t.Fatal(err)
	}
	testbed.RunProcess(t, exec.Command(podman, "build", "--pull=never", "--network=none", "--tag=shardjob", term.home))
	runner := testbed.StartProcess(t, exec.Command(podman, slices.Concat([]string{"run"}, testbed.PodmanLimits, []string{
		"--name=runner", "--pull=never", "--network=none", "--env=SHARDJOB_LISTEN=127.0.0.1:8080", "--volume=" + jobFile + ":/etc/shardjob/jobs.yaml:ro", "localhost/shardjob",
	})...))
	waitForProcessOutput(t, runner, "joined the namespace")
	runInContainer := func(args ...string) *exec.Cmd {
		return exec.Command(podman, append([]string{"exec", "runner", "shardjob"}, args...)...)
	}
	testbed.WaitUntilNoError(t, "the job to be registered", func() error { return runInContainer("status", "check").Run() })
	if output := testbed.RunProcess(t, runInContainer("trigger", "check", "--wait", "--json")); !strings.Contains(output, `"succeeded"`) {
		t.Errorf("the trigger printed %s", output)
	}
}
