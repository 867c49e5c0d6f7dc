package shardjob

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/sharding"
)

// Validate returns every error in the job, each with the name of its field. Register calls it.
func (j Job) Validate() error {
	var errs []error
	if err := record.CheckName(j.Name); err != nil {
		errs = append(errs, &jobconfig.FieldError{Field: "Name", Err: fmt.Errorf("the name %w", err)})
	}
	if err := record.CheckName(j.RenamedFrom); err != nil && j.RenamedFrom != "" {
		errs = append(errs, &jobconfig.FieldError{Field: "RenamedFrom", Err: fmt.Errorf("the name %w", err)})
	} else if err == nil && j.RenamedFrom == j.Name {
		errs = append(errs, &jobconfig.FieldError{Field: "RenamedFrom", Err: errors.New("it is the job's own name; set it to the previous one")})
	}
	if j.Handler == nil {
		errs = append(errs, &jobconfig.FieldError{Field: "Handler", Err: errors.New("the handler is missing")})
	}
	if err := checkCountPolicy(j.Handler); err != nil {
		errs = append(errs, &jobconfig.FieldError{Field: "Handler", Err: err})
	}
	errs = append(errs, checkDates(j.Dates)...)
	spec := j.buildSpec()
	if err := jobconfig.Check(&spec.Settings, j.listUnstoredFields()...); err != nil {
		errs = append(errs, err)
	} else if err := jobconfig.CheckJobParameters(&spec.Settings); err != nil {
		errs = append(errs, err)
	} else if size := len(record.Encode(spec)); size > record.MaxSpec {
		errs = append(errs, fmt.Errorf("its settings have %d bytes as JSON, and the limit is %d", size, record.MaxSpec))
	}
	if len(errs) > 0 {
		return fmt.Errorf("job %q: %w", record.TruncateText(j.Name, record.MaxName), errors.Join(errs...))
	}
	return nil
}

// listUnstoredFields names the nonzero fields that a mode can exclude, and that the stored settings do not reveal.
func (j Job) listUnstoredFields() (fields []string) {
	if j.Shards != 0 {
		fields = append(fields, "Shards")
	}
	if j.BeforeFire != nil {
		fields = append(fields, "BeforeFire")
	}
	return fields
}

// maxRegistrationBytes limits the configured part of the live record, which every instance receives at each heartbeat.
const maxRegistrationBytes = 256 << 10

func (c *Config) validate() error {
	var errs []error
	if err := record.CheckName(c.InstanceID); err != nil && c.InstanceID != "" {
		errs = append(errs, fmt.Errorf("InstanceID %q %w", record.TruncateText(c.InstanceID, 50), err))
	}
	if c.LeaseTTL != 0 && (c.LeaseTTL < time.Second || c.LeaseTTL > 24*time.Hour) {
		errs = append(errs, fmt.Errorf("LeaseTTL is %v, and must be from 1s to 24h", c.LeaseTTL))
	}
	if size := len(record.Encode(&record.Instance{Host: c.Host, Labels: c.Labels, LogURL: c.LogURL, Address: c.Address, Pools: c.Pools})); size > maxRegistrationBytes {
		errs = append(errs, fmt.Errorf("the fields Host, Address, Labels, Pools and LogURL have %d bytes as JSON, and the limit is %d", size, maxRegistrationBytes))
	}
	texts := map[string][]string{
		"Host": {c.Host}, "Address": {c.Address}, "LogURL": {c.LogURL}, "Labels": slices.AppendSeq(slices.Collect(maps.Keys(c.Labels)), maps.Values(c.Labels)),
	}
	for _, field := range slices.Sorted(maps.Keys(texts)) {
		if err := jobconfig.CheckUTF8(texts[field]...); err != nil {
			errs = append(errs, &jobconfig.FieldError{Field: field, Err: err})
		}
	}
	numbers := map[string]int64{
		"DrainTimeout": int64(c.DrainTimeout), "Weight": int64(c.Weight), "MaxConcurrent": int64(c.MaxConcurrent), "MaxQueue": int64(c.MaxQueue),
		"History": int64(c.History), "HistoryAge": int64(c.HistoryAge),
	}
	for _, field := range slices.Sorted(maps.Keys(numbers)) {
		if numbers[field] < 0 {
			errs = append(errs, fmt.Errorf("%s is negative", field))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Strategies)) {
		if sharding.Builtin(name) || c.Strategies[name] == nil {
			errs = append(errs, fmt.Errorf("strategy %q is nil, or has the name of a built-in one", name))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Pools)) {
		if err := jobconfig.CheckPool(name, c.Pools[name]); err != nil {
			errs = append(errs, &jobconfig.FieldError{Field: "Pools", Err: err})
		}
	}
	if slices.ContainsFunc(c.Middleware, func(m Middleware) bool { return m == nil }) {
		errs = append(errs, errors.New("a Middleware is nil"))
	}
	return errors.Join(errs...)
}
