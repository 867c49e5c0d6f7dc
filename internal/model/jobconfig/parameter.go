package jobconfig

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/internal/model/record"
)

// AnnotationTransports lists, separated by commas, how a job's tasks receive their parameters. It
// lets processes without the handler refuse a parameter that would fail every attempt.
const AnnotationTransports = "shardjob/parameter-transports"

// Transport is how a task receives a run's parameters, which limits their size and content.
type Transport string

const (
	// TransportEnvironment passes both parameters as environment variables.
	TransportEnvironment Transport = "environment"
	// TransportHeader passes both as HTTP headers.
	TransportHeader Transport = "header"
	// TransportBody passes the parameter as an HTTP body, and the item parameter as a header.
	TransportBody Transport = "body"
)

const (
	// maxVariableBytes is Linux's limit on one "NAME=value".
	maxVariableBytes = 128<<10 - 1
	// maxHeaderBytes is half of the 8 KiB at which most HTTP servers refuse a header.
	maxHeaderBytes = 4 << 10
)

// CheckVariableValue returns an error if the environment variable name cannot have value.
func CheckVariableValue(name, value string) error {
	switch {
	case strings.Contains(value, "\x00"):
		return fmt.Errorf("%s holds a NUL byte, which an environment variable cannot", name)
	case len(name)+1+len(value) > maxVariableBytes:
		return fmt.Errorf("%s has %d bytes, and the limit is %d", name, len(value), maxVariableBytes-len(name)-1)
	}
	return nil
}

// CheckHeaderValue returns an error if the percent-encoded value of the named field is too long for an HTTP header.
func CheckHeaderValue(field, value string) error {
	if size := len(url.PathEscape(value)); size > maxHeaderBytes {
		hint := map[string]string{"parameter": "; see parameter_as_body"}[field]
		return fmt.Errorf("the %s takes %d bytes in a header, and the limit is %d%s", field, size, maxHeaderBytes, hint)
	}
	return nil
}

// ListTransports returns the transports in a job's annotations.
func ListTransports(annotations map[string]string) (transports []Transport) {
	for name := range strings.FieldsFuncSeq(annotations[AnnotationTransports], func(c rune) bool { return c == ',' }) {
		transports = append(transports, Transport(name))
	}
	return transports
}

// AddTransports returns a copy of annotations that also lists transports.
func AddTransports(annotations map[string]string, transports ...Transport) map[string]string {
	if len(transports) == 0 {
		return annotations
	}
	var names []string
	for _, transport := range slices.Concat(ListTransports(annotations), transports) {
		names = append(names, string(transport))
	}
	slices.Sort(names)
	merged := map[string]string{}
	maps.Copy(merged, annotations)
	merged[AnnotationTransports] = strings.Join(slices.Compact(names), ",")
	return merged
}

// CheckJobParameters returns a [FieldError] for each of a job's own parameters that its handler
// cannot receive. It is not part of [Check], which must accept every spec that is already stored.
func CheckJobParameters(s *record.Settings) error {
	var errs []error
	if err := checkTransports(s, "parameter", s.Parameter); err != nil {
		errs = append(errs, &FieldError{"Parameter", err})
	}
	for _, item := range slices.Sorted(maps.Keys(s.ItemParameters)) {
		if err := checkTransports(s, "item_parameter", s.ItemParameters[item]); err != nil {
			errs = append(errs, &FieldError{"ItemParameters", fmt.Errorf("item %d: %w", item, err)})
		}
	}
	return errors.Join(errs...)
}

// CheckRequestParameter returns an error if the job's handler cannot receive a request's parameter.
// It accepts every request that has callers: the run then fails with the cause instead of its caller
// waiting for the request to be accepted.
func CheckRequestParameter(s *record.Settings, parameter string) error {
	if envelope := record.ParseEnvelope[record.Envelope](parameter); len(envelope.Callers) == 0 {
		return checkTransports(s, "parameter", envelope.Parameter)
	}
	return nil
}

func checkTransports(s *record.Settings, field, value string) (err error) {
	for _, transport := range ListTransports(s.Annotations) {
		switch {
		case transport == TransportEnvironment:
			err = CheckVariableValue("SHARDJOB_"+strings.ToUpper(field), value)
		case transport == TransportHeader, transport == TransportBody && field != "parameter":
			err = CheckHeaderValue(field, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
