package shardjob_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/sharding"
)

const invalidUTF8 = "caf\xe9"

func TestSettingsWithInvalidUTF8AreRefused(t *testing.T) {
	t.Parallel()
	checkError := func(field string, err error) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), field) || !strings.Contains(err.Error(), "UTF-8") {
			t.Errorf("invalid UTF-8 in %s: error = %v, want one that names the field and the cause", field, err)
		}
	}
	for _, test := range []struct {
		field string
		job   shardjob.Job
	}{
		{"Description", shardjob.Job{Description: invalidUTF8}},
		{"Parameter", shardjob.Job{Parameter: invalidUTF8}},
		{"ItemParameters", shardjob.Job{ItemParameters: map[int]string{0: invalidUTF8}}},
		{"Annotations", shardjob.Job{Annotations: map[string]string{invalidUTF8: ""}}},
		{"Annotations", shardjob.Job{Annotations: map[string]string{"key": invalidUTF8}}},
		{"Placement", shardjob.Job{Placement: sharding.Placement{Selector: invalidUTF8}}},
		{"Placement", shardjob.Job{Placement: sharding.Placement{Static: map[int]string{0: invalidUTF8}}}},
	} {
		test.job.Name, test.job.Handler = "j", func(context.Context, *shardjob.Shard) error { return nil }
		checkError(test.field, test.job.Validate())
	}
	for _, test := range []struct {
		field  string
		config shardjob.Config
	}{
		{"Host", shardjob.Config{Host: invalidUTF8}},
		{"LogURL", shardjob.Config{LogURL: invalidUTF8}},
		{"Labels", shardjob.Config{Labels: map[string]string{invalidUTF8: ""}}},
		{"Labels", shardjob.Config{Labels: map[string]string{"key": invalidUTF8}}},
	} {
		test.config.Etcd, test.config.Namespace = testbed.NewClient(t), "unused"
		_, err := shardjob.New(test.config)
		checkError(test.field, err)
	}
}

func TestRunValuesWithInvalidUTF8AreRefusedOrPreserved(t *testing.T) {
	c := newTestCluster(t)
	c.StartInstance("a", c.NewManualJob("j", 1, func(_ context.Context, s *shardjob.Shard) error {
		if s.Request == "failing" {
			return errors.New("no file " + invalidUTF8)
		}
		return s.SetOutput([]byte(invalidUTF8))
	}))
	for _, options := range []admin.TriggerOptions{{Parameter: invalidUTF8}, {ID: invalidUTF8}} {
		if _, err := c.Admin.Trigger(c.Ctx, "j", options); err == nil {
			t.Errorf("Trigger accepted %+v", options)
		}
	}
	if got := string(c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{}), admin.Succeeded).Outputs[0]); got != invalidUTF8 {
		t.Errorf("output = %q, want %q", got, invalidUTF8)
	}
	if got, want := c.RequireOutcome(c.SendTrigger("j", admin.TriggerOptions{ID: "failing"}), admin.Failed).Message, `item 0: no file caf\xe9`; got != want {
		t.Errorf("message = %q, want %q", got, want)
	}
}
