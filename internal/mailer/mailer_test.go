package mailer_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/mailer"
	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task"
)

var hello = mailer.Message{To: []string{"ops@example.com"}, Subject: "hello", Text: "hello"}

func writeTempFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAMessageIsDeliveredIntact(t *testing.T) {
	t.Parallel()
	server := testbed.StartMailpit(t)
	config := mailer.Config{Host: server.Host, Port: server.Port, TLS: "none", From: "Jobs <jobs@example.com>"}
	message := mailer.Message{
		To: []string{"Zoë <a@example.com>", "b@example.com"}, Subject: "对账\r\nBcc: c@example.com", Key: "run",
		Text: "größer", HTML: "<b>größer</b>",
		Attachments: []mailer.Attachment{{Name: "r.csv", ContentType: "text/csv; charset=utf-8", Data: []byte("a,ü\n")}},
	}
	if err := errors.Join(config.Send(t.Context(), message), config.Send(t.Context(), message)); err != nil {
		t.Fatal(err)
	}
	all := server.Messages()
	got := all[0]
	if got.Subject != "对账 Bcc: c@example.com" || len(got.To) != 2 || len(got.Bcc) != 0 || got.From.Name != "Jobs" ||
		!strings.Contains(got.Text, "größer") || !strings.Contains(got.HTML, "<b>größer</b>") ||
		string(got.Attachments[0].Data) != "a,ü\n" || got.MessageID != all[1].MessageID {
		t.Errorf("got %+v", all)
	}

	config.TLS = ""
	if err := config.Send(t.Context(), hello); err == nil || !strings.Contains(err.Error(), "STARTTLS") {
		t.Errorf("by default, a server without TLS gave %v", err)
	}
}

func TestTLSAndLogin(t *testing.T) {
	t.Parallel()
	for mode, flag := range map[string]string{"starttls": "--smtp-require-starttls", "implicit": "--smtp-require-tls"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			certs := testbed.NewCerts(t)
			server := testbed.StartMailpit(t, flag, "--smtp-tls-cert="+certs.Server.CertFile,
				"--smtp-tls-key="+certs.Server.KeyFile, "--smtp-auth-file="+writeTempFile(t, "jobs:right-password\n"))
			valid := mailer.Config{
				Host: server.Host, Port: server.Port, TLS: mode, CAFile: certs.CAFile, From: "jobs@example.com",
				Username: "jobs", Password: task.Secret{File: writeTempFile(t, "right-password\r\n")},
			}
			if err := valid.Send(t.Context(), hello); err != nil {
				t.Fatal(err)
			}
			wrong, untrusted := valid, valid
			wrong.Password.File, untrusted.CAFile = writeTempFile(t, "wrong-password"), ""
			if err := wrong.Send(t.Context(), hello); err == nil || !strings.Contains(err.Error(), "535") {
				t.Errorf("a wrong password gave %v", err)
			}
			if err := untrusted.Send(t.Context(), hello); err == nil || !strings.Contains(err.Error(), "certificate") {
				t.Errorf("an unknown authority gave %v", err)
			}
			if n := len(server.Messages()); n != 1 {
				t.Errorf("%d messages arrived", n)
			}
		})
	}
}

func TestSendEndsWithItsContext(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		if conn, err := listener.Accept(); err == nil {
			cancel()
			<-t.Context().Done()
			conn.Close()
		}
	}()
	config := mailer.Config{Host: "127.0.0.1", Port: listener.Addr().(*net.TCPAddr).Port, From: "a@example.com", Timeout: 1 << 50}
	if err := config.Send(ctx, hello); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestValidateReportsAllErrors(t *testing.T) {
	t.Parallel()
	err := mailer.Config{Host: "mail:25", Port: -1, TLS: "ssl", Username: "u", From: "a@example.com, b@example.com"}.Validate()
	for _, field := range []string{"host:", "port:", "tls:", "password:", "from:"} {
		if err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s is missing from %v", field, err)
		}
	}
}
