package task

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxSecretBytes = 64 << 10

// Secret is a reference to a secret. It never contains the value, so it is safe to print. Set one field.
type Secret struct {
	// Env names an environment variable of this process.
	Env string `yaml:"env,omitempty"`
	// File is the path of a file, such as one that Kubernetes or Docker mounts.
	File string `yaml:"file,omitempty" is:"path"`
}

// IsZero reports whether no source is set.
func (s Secret) IsZero() bool { return s == Secret{} }

// Validate checks that exactly one source is set.
func (s Secret) Validate() error {
	switch {
	case s.IsZero():
		return errors.New("set the secret's source, as {env: NAME} or {file: PATH}")
	case s.Env != "" && s.File != "":
		return errors.New("a secret comes from env or from file, not from both")
	case s.Env != "" && checkVariable(s.Env, "") != nil:
		// s.Env may be the secret's value by mistake, so the error does not quote it.
		return errors.New("env takes the name of a variable, with no '$', and not its value")
	}
	return nil
}

// Read returns the value without trailing line ends. A file is decoded according to its byte-order mark, if any. An
// empty value is an error.
func (s Secret) Read() (string, error) {
	if err := s.Validate(); err != nil {
		return "", err
	}
	value, source := os.Getenv(s.Env), "the environment variable "+s.Env
	if s.File != "" {
		data, err := readSecretFile(s.File)
		if err != nil {
			return "", fmt.Errorf("reading a secret: %w", err)
		}
		value, source = string(data), "the file "+s.File
	}
	Protect(s)
	if len(value) > maxSecretBytes {
		return "", fmt.Errorf("the secret in %s is over the limit of %d bytes", source, maxSecretBytes)
	}
	if value = strings.TrimRight(value, "\r\n"); value == "" {
		return "", fmt.Errorf("%s should contain a secret, but is empty or not set", source)
	}
	return value, nil
}

func readSecretFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxSecretBytes+1))
}

// protected has the names of the variables that hold secrets. It is process-global, like the environment.
var protected sync.Map

// Protect marks environment variables as secrets: [InheritedEnvironment] omits them, and every later
// [NewRedactor] masks their values. Tasks protect their own; call it for the process's other secrets.
func Protect(secrets ...Secret) {
	for _, secret := range secrets {
		if secret.Env != "" {
			protected.Store(secret.Env, true)
		}
	}
}

// InheritedEnvironment returns the environment for a child process: [os.Environ] without the
// variables given to [Protect], and without this process's trace context, to which no run belongs.
func InheritedEnvironment() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		_, isSecret := protected.Load(name)
		return isSecret || name == "TRACEPARENT" || name == "TRACESTATE"
	})
}
