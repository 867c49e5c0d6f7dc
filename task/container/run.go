//go:build linux || darwin

package container

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/process"
)

// removeScript removes the container $2 with the engine $1. It kills first, since podman's rm would wait.
const removeScript = `"$1" kill "$2" >/dev/null 2>&1; "$1" rm --force --volumes "$2" >/dev/null` + "\n"

// removeOrphanScript tries twice, since the engine may still be creating the container.
const removeOrphanScript = removeScript + "sleep 2\n" + removeScript

const (
	removeTimeout       = time.Minute
	engineErrorExitCode = 125 // the exit code of both engines for their own errors
)

func (c Config) run(ctx context.Context, s *shardjob.Shard) error {
	engine, err := c.findEngine()
	if err != nil {
		return err
	}
	c = c.withExplicitProxies()
	redactor := task.NewRedactor()
	variables, err := c.Variables(ctx, s, redactor)
	if err != nil {
		return redactor.Error(err)
	}
	name := "shardjob-" + strings.ToLower(rand.Text())
	watchdog, err := process.StartWatchdog(removeOrphanScript, engine, name)
	if err != nil {
		return err
	}
	defer watchdog.Stop()
	output := redactor.Writer(runlog.Output(ctx, s))
	defer output.Close()

	// The engine's command forwards SIGTERM to the container. Its daemons serve other containers too.
	command := process.Command{Path: engine, Output: output, Grace: c.Grace, ExcludeDaemons: true}
	command.Args, command.Env = c.buildCommandLine(engine, name, task.RunID(ctx, s), variables)
	if err = command.Run(ctx, s); err == nil {
		return nil
	}
	// Ending the engine's command, or its failure, may leave the container running.
	if err := removeContainer(ctx, engine, name, output); err != nil {
		s.Logger().Warn("cannot remove the container", "container", name, "error", err)
	}
	if exit, exited := errors.AsType[*exec.ExitError](err); exited && exit.ExitCode() == engineErrorExitCode {
		err = fmt.Errorf("%s could not run the container; the log has the cause: %w", engine, err)
	}
	return redactor.Error(c.ClassifyError(err))
}

func removeContainer(ctx context.Context, engine, name string, output io.Writer) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", removeScript, "sh", engine, name)
	cmd.WaitDelay = time.Second
	engineOutput, err := cmd.CombinedOutput()
	if err == nil || strings.Contains(strings.ToLower(string(engineOutput)), "no such container") {
		return nil
	}
	_, _ = output.Write(engineOutput) // it never fails
	return err
}

func (c Config) findEngine() (string, error) {
	if c.Engine != "" {
		return exec.LookPath(c.Engine)
	}
	for _, name := range []string{"docker", "podman"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("neither docker nor podman is in PATH; install one, or set engine")
}

// buildCommandLine returns the engine's arguments and environment. Any user can read a process's arguments, so
// secrets and facts are passed by name, with their values in the environment. Plain variables are arguments, since a
// PATH or HOME in the environment would also apply to the engine.
func (c Config) buildCommandLine(engine, name, runID string, variables []string) (args, env []string) {
	args, env = []string{engine, "run", "--rm", "--name=" + name, "--label=shardjob.run=" + runID}, buildEngineEnvironment()
	addFlag := func(name, value string) {
		if value != "" {
			args = append(args, "--"+name+"="+value)
		}
	}
	for _, variable := range variables {
		key, value, _ := strings.Cut(variable, "=")
		if plain, ok := c.Env[key]; ok && plain == value {
			addFlag("env", variable)
			continue
		}
		addFlag("env", key)
		env = append(env, variable)
	}
	if c.CPUs > 0 {
		addFlag("cpus", strconv.FormatFloat(c.CPUs, 'f', -1, 64))
	}
	if c.Memory != "" {
		addFlag("memory", strconv.FormatInt(c.memoryBytes(), 10))
		addFlag("memory-swap", strconv.FormatInt(c.memoryBytes(), 10))
	}
	addFlag("workdir", c.Dir)
	addFlag("user", c.User)
	addFlag("network", c.Network)
	for _, volume := range c.Volumes {
		addFlag("volume", volume)
	}
	return slices.Concat(args, c.Options, []string{c.Image}, c.Command), env
}

// proxyVariables are the variables, in both letter cases, that an engine adds to a container unless
// they are set: podman from its own environment, and docker from ~/.docker/config.json.
var proxyVariables = []string{"HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY"}

// withExplicitProxies returns the config with every proxy variable set, so that the engine adds none.
// A variable that the task sets in one letter case gets the same value in the other, because some
// clients let an empty lowercase variable override the uppercase one. The others are empty.
func (c Config) withExplicitProxies() Config {
	env, secrets := maps.Collect(maps.All(c.Env)), maps.Collect(maps.All(c.Secrets))
	for _, upper := range proxyVariables {
		lower := strings.ToLower(upper)
		for name, otherCase := range map[string]string{upper: lower, lower: upper} {
			if _, isPlain := c.Env[name]; isPlain || !c.Secrets[name].IsZero() {
				continue
			}
			if secret := c.Secrets[otherCase]; !secret.IsZero() {
				secrets[name] = secret
			} else {
				env[name] = c.Env[otherCase]
			}
		}
	}
	c.Env, c.Secrets = env, secrets
	return c
}

// buildEngineEnvironment adds the runner's proxy variables to the inherited environment, which lacks
// those that any task names as a secret. The engine needs them to pull an image.
func buildEngineEnvironment() []string {
	env := task.InheritedEnvironment()
	for _, upper := range proxyVariables {
		for _, name := range []string{upper, strings.ToLower(upper)} {
			if value, isSet := os.LookupEnv(name); isSet {
				env = append(env, name+"="+value)
			}
		}
	}
	return env
}
