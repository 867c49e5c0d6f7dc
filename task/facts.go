package task

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/model/jobconfig"
)

type (
	factsKey struct{}
	runIDKey struct{}
)

// DatePrefix starts the fact of each of a job's dates: the date "day" is the fact "date_day".
const DatePrefix = "date_"

// WithFacts adds to the facts of the tasks that run under the returned context, such as the outputs
// of a workflow's earlier steps. Names are in lower case, of letters, digits and '_'. They do not
// replace the run's own facts.
func WithFacts(ctx context.Context, facts map[string]string) context.Context {
	all := copyContextFacts(ctx)
	maps.Copy(all, facts)
	return context.WithValue(ctx, factsKey{}, all)
}

// WithRunID replaces the run id of the tasks that run under the returned context. A handler that runs a task several
// times with one Shard must give each call its own id, because receivers use it as an idempotency key.
func WithRunID(ctx context.Context, id string) context.Context {
	return context.WithValue(ctx, runIDKey{}, id)
}

// RunID returns the id from [WithRunID], or else that of s.
func RunID(ctx context.Context, s *shardjob.Shard) string {
	if id, _ := ctx.Value(runIDKey{}).(string); id != "" {
		return id
	}
	return s.RunID()
}

// FactUser is a [Task] whose config names facts.
type FactUser interface {
	// ListFacts returns those names.
	ListFacts() []string
}

// CheckDates returns an error for each date that t names and dates does not define.
func CheckDates(t Task, dates map[string]shardjob.Date) error {
	user, usesFacts := t.(FactUser)
	if !usesFacts {
		return nil
	}
	var errs []error
	for _, fact := range slices.Compact(slices.Sorted(slices.Values(user.ListFacts()))) {
		name, isDate := strings.CutPrefix(fact, DatePrefix)
		if _, isDefined := dates[name]; isDate && !isDefined {
			errs = append(errs, fmt.Errorf("the task uses %s, but the job's dates do not define %q", fact, name))
		}
	}
	return errors.Join(errs...)
}

func copyContextFacts(ctx context.Context) map[string]string {
	added, _ := ctx.Value(factsKey{}).(map[string]string)
	return maps.Collect(maps.All(added))
}

// Facts returns the metadata of a run that a task receives, by name. Times are RFC 3339 in UTC, and "fire_date" is
// the fire's date in "time_zone". Each valid date in s.Dates is a fact too; see [DatePrefix].
func Facts(ctx context.Context, s *shardjob.Shard) map[string]string {
	facts, localFireTime := copyContextFacts(ctx), s.LocalFireTime()
	maps.Copy(facts, map[string]string{
		"job":            s.Job,
		"item":           strconv.Itoa(s.Item),
		"count":          strconv.Itoa(s.Count),
		"fire_time":      formatTime(s.FireTime),
		"fire_unix":      strconv.FormatInt(s.FireTime.Unix(), 10),
		"fire_date":      localFireTime.Format(time.DateOnly),
		"time_zone":      localFireTime.Location().String(),
		"run_id":         RunID(ctx, s),
		"request":        s.Request,
		"attempt":        strconv.Itoa(s.Attempt),
		"recovered":      strconv.FormatBool(s.Recovered),
		"token":          strconv.FormatInt(s.Token, 10),
		"instance":       s.Instance,
		"parameter":      s.Parameter,
		"item_parameter": s.ItemParameter,
		"last_success":   formatTime(s.LastSuccess),
	})
	for name := range s.Dates {
		if text, err := s.Date(name); err == nil { // Register refuses an invalid date
			facts[DatePrefix+name] = text
		}
	}
	return facts
}

func formatTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339Nano)
}

// Environment is the variables that a command gets in addition to the run's facts.
type Environment struct {
	// Env sets variables to plain values.
	Env map[string]string `yaml:"env,omitempty"`
	// Secrets sets variables to secrets, which are read again for each attempt.
	Secrets map[string]Secret `yaml:"secrets,omitempty"`
}

// Validate returns all errors, each as a [FieldError].
func (e Environment) Validate() error {
	var m Mistakes
	for _, name := range slices.Sorted(maps.Keys(e.Env)) {
		m.Add("env."+name, checkVariable(name, e.Env[name]))
	}
	for _, name := range slices.Sorted(maps.Keys(e.Secrets)) {
		m.Add("secrets."+name, checkVariable(name, ""))
		m.Add("secrets."+name, e.Secrets[name].Validate())
		if _, both := e.Env[name]; both {
			m.Addf("secrets."+name, "%s is set in env too; remove one", name)
		}
	}
	return m.Err()
}

// Variables returns Env, Secrets and the run's facts as "NAME=value", sorted, and adds the secrets
// to r. The fact "item" becomes SHARDJOB_ITEM, and so on. A run in a trace also has TRACEPARENT and TRACESTATE.
func (e Environment) Variables(ctx context.Context, s *shardjob.Shard, r *Redactor) ([]string, error) {
	values := map[string]string{}
	if parent, state := s.TraceContext(); parent != "" { // an empty TRACESTATE replaces an inherited one, which belongs to another trace
		values["TRACEPARENT"], values["TRACESTATE"] = parent, state
	}
	maps.Copy(values, e.Env)
	for name, secret := range e.Secrets {
		var err error
		if values[name], err = r.Read(secret); err != nil {
			return nil, err
		}
	}
	for name, value := range Facts(ctx, s) {
		values["SHARDJOB_"+strings.ToUpper(name)] = value
	}
	var variables []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if err := checkVariable(name, values[name]); err != nil {
			return nil, shardjob.NoRetry(err)
		}
		variables = append(variables, name+"="+values[name])
	}
	return variables, nil
}

func checkVariable(name, value string) error {
	isInvalid := func(c rune) bool {
		return c != '_' && (c < '0' || c > '9') && (c < 'A' || c > 'Z') && (c < 'a' || c > 'z')
	}
	if name == "" || strings.ContainsFunc(name, isInvalid) || name[0] <= '9' {
		return fmt.Errorf("%q is not a valid variable name; use letters, digits and '_', and no digit first", name)
	}
	return jobconfig.CheckVariableValue(name, value)
}
