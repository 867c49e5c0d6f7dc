//go:build linux || darwin

package shell

import (
	"bufio"
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/task"
)

//go:embed ctl.sh
var controlScript []byte

// controlServer serves an attempt's SHARDJOB_CTL. That script writes a value to a file in the attempt's directory,
// sends its name on the pipe "requests", and reads a one-line response from its own pipe. It therefore works from
// any language and any depth of the process tree.
type controlServer struct {
	shard    *shardjob.Shard
	redactor *task.Redactor
	dir      *os.Root // the command may be another user, whose symlinks must not escape it
	requests *os.File
	previous [][]byte // the previous count's checkpoints, if the command gets them

	lastErrors map[string]error // the last request's error, by verb
}

const stopRequest = "end"

// open serves requests in directory until stop is called. Unless isNew is set, directory has the control files.
// stop reports whether it has only those, so that another attempt can use it.
func (c *controlServer) open(ctx context.Context, directory string, isNew bool, user *syscall.Credential) (stop func() bool, err error) {
	if c.dir, err = os.OpenRoot(directory); err != nil {
		return nil, err
	}
	if isNew {
		err = c.createControlFiles(user)
	}
	if err = errors.Join(err, c.writePreviousCheckpoints(user)); err == nil {
		c.requests, err = c.dir.OpenFile("requests", os.O_RDWR, 0)
	}
	if err != nil {
		c.removeControlFiles()
		c.dir.Close()
		return nil, err
	}

	// A command that is being stopped can still save a checkpoint.
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var serving sync.WaitGroup
	serving.Go(func() { c.serve(ctx) })
	return func() bool {
		defer c.dir.Close()
		cancel()
		fmt.Fprintf(c.requests, "\n%s\n", stopRequest) // on macOS, closing would not end the read
		serving.Wait()
		c.requests.Close()
		isReusable := c.isUnchanged()
		if !isReusable {
			c.removeControlFiles()
		}
		return isReusable
	}, nil
}

// removeControlFiles usually empties the directory, since os.RemoveAll needs a free descriptor for one that is not empty.
func (c *controlServer) removeControlFiles() { _, _ = c.dir.Remove("ctl"), c.dir.Remove("requests") }

// listVariables returns the environment variables that name the directory's files.
func (c *controlServer) listVariables() []string {
	previousDirectory := ""
	if len(c.previous) > 0 {
		previousDirectory = filepath.Join(c.dir.Name(), previousCheckpointsDirectory)
	}
	return []string{"SHARDJOB_CTL=" + filepath.Join(c.dir.Name(), "ctl"), "SHARDJOB_PREVIOUS_CHECKPOINTS=" + previousDirectory}
}

// joinErrors returns the errors of the last checkpoint and output requests, or nil.
func (c *controlServer) joinErrors() error {
	return errors.Join(c.lastErrors["checkpoint"], c.lastErrors["output"])
}

func (c *controlServer) createControlFiles(user *syscall.Credential) error {
	// A child that is forked while the script is open for writing would make its exec fail with ETXTBSY.
	syscall.ForkLock.RLock()
	err := c.dir.WriteFile("ctl", controlScript, 0o700)
	syscall.ForkLock.RUnlock()
	if err = errors.Join(err, syscall.Mkfifo(filepath.Join(c.dir.Name(), "requests"), 0o600)); err != nil {
		return err
	}
	return errors.Join(c.changeOwner("ctl", user), c.changeOwner("requests", user), c.changeOwner(".", user))
}

// isUnchanged reports whether the directory has only the control files, as createControlFiles made them.
func (c *controlServer) isUnchanged() bool {
	entries, err := fs.ReadDir(c.dir.FS(), ".")
	if err != nil || len(entries) != 2 || entries[0].Name() != "ctl" || entries[1].Name() != "requests" || entries[1].Type() != fs.ModeNamedPipe {
		return false
	}
	directory, directoryErr := c.dir.Stat(".")
	script, scriptErr := entries[0].Info()
	requests, requestsErr := entries[1].Info()
	if errors.Join(directoryErr, scriptErr, requestsErr) != nil || directory.Mode().Perm() != 0o700 || requests.Mode().Perm() != 0o600 ||
		script.Mode() != 0o700 || script.Size() != int64(len(controlScript)) {
		return false
	}
	text, err := c.dir.ReadFile("ctl")
	return err == nil && bytes.Equal(text, controlScript)
}

// changeOwner does nothing if user is nil.
func (c *controlServer) changeOwner(name string, user *syscall.Credential) error {
	if user == nil {
		return nil
	}
	return c.dir.Chown(name, int(user.Uid), int(user.Gid))
}

func (c *controlServer) serve(ctx context.Context) {
	for lines := bufio.NewScanner(c.requests); lines.Scan() && lines.Text() != stopRequest; {
		verb, id, _ := strings.Cut(lines.Text(), " ")
		if verb != "checkpoint" && verb != "output" && verb != "load" {
			continue
		}
		pipe, err := c.dir.OpenFile(id+".response", os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if err != nil { // the client has exited
			continue
		}
		response := "ok"
		if c.lastErrors[verb] = c.redactor.Error(c.applyRequest(ctx, verb, id)); c.lastErrors[verb] != nil {
			response = strings.ReplaceAll(c.lastErrors[verb].Error(), "\n", " ")
		}
		_, _ = c.dir.Remove(id+".value"), c.dir.Remove(id+".response") // what is left is removed with the directory
		fmt.Fprintln(pipe, response)
		pipe.Close()
	}
}

func (c *controlServer) applyRequest(ctx context.Context, verb, id string) error {
	limit := record.MaxCheckpoint
	if verb == "output" {
		limit = record.MaxOutput
	}
	file, err := c.dir.OpenFile(id+".value", os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	value, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if err != nil {
		return err
	}
	if len(value) > limit {
		return fmt.Errorf("the %s is over the limit of %d bytes", verb, limit)
	}
	switch value = bytes.TrimRight(value, "\n"); { // as $(…) does
	case bytes.IndexByte(value, 0) >= 0:
		return fmt.Errorf("the %s contains a NUL byte, which is invalid in an environment variable; encode it", verb)
	case c.redactor.Contains(value):
		return fmt.Errorf("the %s contains a secret, which etcd would store unencrypted", verb)
	case verb == "load":
		return c.reportLoad(string(value))
	case verb == "output":
		return c.shard.SetOutput(value)
	case len(value) == 0:
		value = nil
	}
	return c.shard.SaveCheckpoint(ctx, value)
}

func (c *controlServer) reportLoad(text string) error {
	load, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || load < 0 || math.IsNaN(load) || math.IsInf(load, 0) {
		return fmt.Errorf("the load %.40q is not a non-negative number such as 12.5", text)
	}
	c.shard.ReportLoad(load)
	return nil
}

const previousCheckpointsDirectory = "previous"

// writePreviousCheckpoints writes each of c.previous to a file that is named after its item, as one line.
func (c *controlServer) writePreviousCheckpoints(user *syscall.Credential) error {
	if len(c.previous) == 0 {
		return nil
	}
	err := errors.Join(c.dir.Mkdir(previousCheckpointsDirectory, 0o700), c.changeOwner(previousCheckpointsDirectory, user))
	for item := 0; err == nil && item < len(c.previous); item++ {
		name := filepath.Join(previousCheckpointsDirectory, strconv.Itoa(item))
		err = errors.Join(c.dir.WriteFile(name, append(c.previous[item], '\n'), 0o600), c.changeOwner(name, user))
	}
	return err
}
