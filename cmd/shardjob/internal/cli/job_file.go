package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/internal/model/timeline"
	"github.com/shardjob/shardjob/jobfile"
)

// newInputCommand returns a command that reads its argument: a file, or "-" for standard input.
func newInputCommand(use, short string, read func(cmd *cobra.Command, name string, r io.Reader) error) *cobra.Command {
	return newCommand(use, short, func(cmd *cobra.Command, args []string) error {
		if args[0] == "-" {
			return read(cmd, "stdin", os.Stdin)
		}
		f, err := os.Open(args[0])
		if err != nil {
			return err
		}
		defer f.Close()
		return read(cmd, args[0], f)
	})
}

// reportFileErrors prints each error of a job file on its own line, as compilers do, and returns an error with their
// count. It returns any other err unchanged.
func (a *app) reportFileErrors(err error) error {
	fileErrors, ok := errors.AsType[jobfile.Diagnostics](err)
	if !ok {
		return err
	}
	for _, fileError := range fileErrors {
		a.out.printDiagnostic("%s", fileError.String())
	}
	return summarizeFileErrors(fileErrors)
}

// summarizeFileErrors returns an error with the count of fileErrors, or nil if there are none.
func summarizeFileErrors(fileErrors jobfile.Diagnostics) error {
	switch paths, count := listInvalidFiles(fileErrors), formatCount(len(fileErrors), "error"); len(paths) {
	case 0:
		return nil
	case 1:
		return fmt.Errorf("%s has %s", paths[0], count)
	default:
		return fmt.Errorf("%d files have %s", len(paths), count)
	}
}

func listInvalidFiles(fileErrors jobfile.Diagnostics) (paths []string) {
	for _, fileError := range fileErrors {
		paths = append(paths, fileError.File)
	}
	return slices.Compact(paths)
}

type checkedJob struct {
	Name   string    `json:"name"`
	Type   string    `json:"type"`
	Cron   string    `json:"cron,omitzero"`
	Shards int       `json:"shards"`
	Next   time.Time `json:"next,omitzero"`
	File   string    `json:"file"`

	Continuous bool           `json:"continuous,omitzero"`
	TimerQueue bool           `json:"timer_queue,omitzero"`
	Broadcast  bool           `json:"broadcast,omitzero"`
	FixedDelay admin.Duration `json:"fixed_delay,omitzero"`
	StartOn    string         `json:"start_on,omitzero"`
	Pool       string         `json:"pool,omitzero"`
}

func newCheckedJob(entry jobfile.Entry) checkedJob {
	job := entry.Job
	result := checkedJob{
		Name: job.Name, Type: entry.Type, Cron: job.Cron, Shards: max(job.Shards, 1),
		Continuous: job.Continuous, Broadcast: job.Broadcast, FixedDelay: admin.Duration(job.FixedDelay), Pool: job.Pool, TimerQueue: entry.IsTimerQueue(),
		StartOn: entry.StartOn, File: entry.File,
	}
	schedule, _ := timeline.Compile(record.Schedule{ // the file is valid
		Cron: job.Cron, Zone: job.TimeZone, Start: record.At(job.Start), End: record.At(job.End), Exclude: job.Exclude,
	})
	if schedule != nil {
		result.Next = schedule.Next(time.Now().In(schedule.Location()))
	}
	return result
}

func (a *app) newCheckCommand() *cobra.Command {
	return newCommand("check FILE|DIRECTORY", "Validate a job file or a directory of them, and report every error with its line number", func(_ *cobra.Command, args []string) (err error) {
		reduceGCFrequency()
		result := struct {
			Jobs   []checkedJob        `json:"jobs"`
			Errors jobfile.Diagnostics `json:"mistakes"`
		}{[]checkedJob{}, jobfile.Diagnostics{}}
		name, file := args[0], (*jobfile.File)(nil)
		if name == "-" {
			name = "stdin"
			file, err = jobfile.Parse(name, os.Stdin, jobfile.Builtin())
		} else {
			file, err = jobfile.Read(name, jobfile.Builtin())
		}
		if errors.As(err, &result.Errors) {
			return errors.Join(a.out.printValue(result, func() {}), a.reportFileErrors(err))
		} else if err != nil {
			return err
		}
		for _, path := range file.SkippedDirectories {
			a.out.printDiagnostic("note: the YAML files in the subdirectory %s are not loaded", path)
		}
		rows := [][]string{{"NAME", "TYPE", "CRON", "SHARDS", "NEXT"}}
		if file.IsDirectory {
			rows[0] = append(rows[0], "FILE")
		}
		for _, entry := range file.Entries {
			job := newCheckedJob(entry)
			result.Jobs = append(result.Jobs, job)
			schedule := cmp.Or(textIf(job.TimerQueue, queueSchedule), formatStartOn(job.StartOn), formatSchedule(job.Cron, job.Continuous, time.Duration(job.FixedDelay)))
			shards := cmp.Or(textIf(job.Broadcast, "broadcast"), strconv.Itoa(job.Shards))
			row := []string{job.Name, job.Type, schedule, shards, formatTime(job.Next, job.Next.Location()), filepath.Base(job.File)}
			rows = append(rows, row[:len(rows[0])])
		}
		return a.out.printValue(result, func() {
			a.out.printResult("%s is valid.\n", name)
			a.out.printTable(rows)
		})
	})
}

func (a *app) newCrontabCommand() *cobra.Command {
	var crontab jobfile.Crontab
	cmd := newInputCommand("crontab FILE", "Convert a crontab to a job file", func(cmd *cobra.Command, name string, r io.Reader) error {
		a.zone = cmp.Or(a.zone, "local")
		c, err := a.newTimeCodec("")
		if err != nil {
			return err
		}
		crontab.TimeZone, crontab.Home = c.zone.String(), os.Getenv("HOME")
		if path, err := filepath.Abs(name); err == nil && !cmd.Flags().Changed("system") {
			crontab.System = path == "/etc/crontab" || filepath.Base(filepath.Dir(path)) == "cron.d"
		}
		file, notes, err := crontab.Convert(name, r)
		for _, note := range notes {
			a.out.printDiagnostic("%s:%d: note: %s", note.File, note.Line, note.Message)
		}
		_, _ = a.out.Write(file)
		return a.reportFileErrors(err)
	})
	cmd.Long = "Convert a crontab to a job file. Its times are in this machine's zone, or in that of --zone."
	cmd.Example = "  crontab -l | shardjob crontab - > jobs.yaml"
	cmd.Flags().BoolVar(&crontab.System, "system", false, "each line has a user column (default: for /etc/crontab and files in cron.d)")
	cmd.Flags().BoolVar(&crontab.SkipUnsupported, "skip-unsupported", false, "omit lines that cannot become a job, such as @reboot, and list them")
	return cmd
}

func (a *app) newSchemaCommand() *cobra.Command {
	return newCommand("schema", "Print the job file's JSON Schema, for editors", func(*cobra.Command, []string) error {
		schema, err := jobfile.Schema(jobfile.Builtin())
		_, _ = a.out.Write(schema)
		return err
	})
}
