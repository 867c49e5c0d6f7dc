// Package container runs a container as a job's handler, through the docker or podman command, on
// Linux and macOS.
//
// The container is removed when its attempt ends, even if this process is killed.
package container

import (
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
	"github.com/shardjob/shardjob/task/internal/process"
)

// Config is a container to run. Only Image is required. The container gets the run's facts as
// SHARDJOB_* variables, and nothing else of this process's environment.
type Config struct {
	// Image is the image's name.
	Image string `yaml:"image"`
	// Command is the arguments after the image. Empty: the image's own.
	Command []string `yaml:"command,omitempty"`
	// Engine is the name or path of the docker or podman command. Empty: docker if it is installed,
	// else podman.
	Engine string `yaml:"engine,omitempty"`

	// CPUs limits the processor time, in cores. Zero: no limit.
	CPUs float64 `yaml:"cpus,omitempty"`
	// Memory limits memory and swap together, as "512m" or "2GiB", in powers of 1,024. Empty: no limit.
	Memory string `yaml:"memory,omitempty"`

	// Dir and User are the working directory and the user in the container. Empty: the image's.
	Dir  string `yaml:"dir,omitempty"`
	User string `yaml:"user,omitempty"`
	// Network is the network to join, or "none". Empty: the engine's default.
	Network string `yaml:"network,omitempty"`
	// Volumes are mounts, as "SOURCE:TARGET" or "SOURCE:TARGET:ro".
	Volumes []string `yaml:"volumes,omitempty" is:"volume"`
	// Options are further flags of the engine's run command, such as "--pull=always".
	Options []string `yaml:"options,omitempty"`
	// Grace is the time from SIGTERM to SIGKILL. Zero: 5 s. A lost lease shortens it.
	Grace time.Duration `yaml:"grace,omitempty" is:"positive"`

	task.Environment `yaml:",inline"`
	task.ExitCodes   `yaml:",inline"`
}

// reservedOption matches the flags with which a container could outlive its attempt.
var reservedOption = regexp.MustCompile(`^(-[it]*d[it]*|--detach|--name|--restart|--sig-proxy)(=|$)`)

// Validate returns all errors, each as a [task.FieldError].
func (c Config) Validate() error {
	var m task.Mistakes
	if c.Image == "" {
		m.Addf("image", "the image is missing")
	} else if strings.HasPrefix(c.Image, "-") || strings.ContainsAny(c.Image, " \t\n") {
		m.Addf("image", "%q is not a valid image name; flags go in options, and arguments in command", c.Image)
	}
	if c.CPUs < 0 || math.IsNaN(c.CPUs) || math.IsInf(c.CPUs, 0) {
		m.Addf("cpus", "cpus is %v; use a number of cores, such as 0.5", c.CPUs)
	}
	if c.Memory != "" && c.memoryBytes() < 6<<20 {
		m.Addf("memory", "memory is %q; use a size of at least 6m, such as 512m or 2g", c.Memory)
	}
	for _, option := range c.Options {
		if reservedOption.MatchString(option) {
			m.Addf("options", "%s cannot be set, since the container must end with its attempt", option)
		}
	}
	m.Add("command", process.CheckArguments(c.Command))
	m.Add("options", process.CheckArguments(c.Options))
	m.Add("volumes", process.CheckArguments(c.Volumes))
	for _, field := range [][2]string{{"image", c.Image}, {"engine", c.Engine}, {"dir", c.Dir}, {"user", c.User}, {"network", c.Network}} {
		m.Add(field[0], process.CheckArgument(field[1]))
	}
	m.Add("", process.CheckCommon(slices.Concat(c.Command, c.Options, c.Volumes), c.Grace, c.Environment, c.ExitCodes))
	return m.Err()
}

// Handler returns the handler. Its error contains the exit status, and none of the output.
func (c Config) Handler() shardjob.Handler {
	task.Protect(slices.Collect(maps.Values(c.Secrets))...)
	return task.Checked(c, c.run)
}

var sizePattern = regexp.MustCompile(`^(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?$`)

// memoryBytes returns Memory in bytes, or 0 if it is not a size.
func (c Config) memoryBytes() int64 {
	parts := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(c.Memory)))
	if parts == nil {
		return 0
	}
	number, _ := strconv.ParseFloat(parts[1], 64) // the pattern has checked it
	return int64(min(math.Ldexp(number, 10*strings.Index(" kmgt", parts[2])), 1<<62))
}
