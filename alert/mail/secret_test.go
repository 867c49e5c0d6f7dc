package mail_test

import (
	"slices"
	"testing"

	"github.com/shardjob/shardjob/alert/mail"
	"github.com/shardjob/shardjob/task"
)

func TestCommandsDoNotInheritTheSMTPPassword(t *testing.T) {
	t.Setenv("MAIL_TEST_PASSWORD", "value")
	smtp := mail.SMTP{Host: "localhost", From: "jobs@example.com", Username: "jobs", Password: task.Secret{Env: "MAIL_TEST_PASSWORD"}}
	if _, err := mail.New(mail.Config{SMTP: smtp, To: []string{"ops@example.com"}}); err != nil {
		t.Fatal(err)
	}
	if slices.Contains(task.InheritedEnvironment(), "MAIL_TEST_PASSWORD=value") {
		t.Error("InheritedEnvironment contains the password before the first mail is sent")
	}
}
