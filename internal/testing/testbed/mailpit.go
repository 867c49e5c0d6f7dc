package testbed

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/mail"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
)

// Mailpit is an SMTP server that stores the messages that it receives.
type Mailpit struct {
	// Host and Port are its SMTP address.
	Host string
	Port int

	t   testing.TB
	api string
}

// Mail is a message that Mailpit has received and decoded.
type Mail struct {
	ID, MessageID, Subject string
	From                   mail.Address
	To, Cc, Bcc            []mail.Address
	Text, HTML             string
	Attachments            []MailAttachment
}

// MailAttachment is a file in a Mail.
type MailAttachment struct {
	PartID, FileName, ContentType string
	Data                          []byte
}

// StartMailpit starts a server. It has no TLS and no authentication unless flags, which are passed to mailpit,
// enable them.
func StartMailpit(t testing.TB, flags ...string) *Mailpit {
	t.Helper()
	program, smtp, api := RequireProgram(t, "mailpit"), ReserveAddr(t), ReserveAddr(t)
	host, port, _ := net.SplitHostPort(smtp)
	m := &Mailpit{Host: host, t: t, api: "http://" + api + "/api/v1/"}
	m.Port, _ = strconv.Atoi(port)
	server := StartProcess(t, exec.Command(program, append([]string{
		"--smtp=" + smtp, "--listen=" + api, "--database=" + filepath.Join(t.TempDir(), "mail.db"),
		"--disable-version-check", "--smtp-disable-rdns",
	}, flags...)...))
	server.waitUntilReady(func() error {
		conn, err := net.Dial("tcp", smtp)
		if err != nil {
			return err
		}
		conn.Close()
		_, err = m.get("messages")
		return err
	})
	return m
}

// Messages returns the messages that the server has accepted, oldest first.
func (m *Mailpit) Messages() []Mail {
	m.t.Helper()
	var list struct{ Messages []struct{ ID string } }
	requireNoError(m.t, "list the mail", m.decode("messages?limit=500", &list))
	var all []Mail
	for _, listed := range slices.Backward(list.Messages) {
		var message Mail
		requireNoError(m.t, "read a mail", m.decode("message/"+listed.ID, &message))
		for i, file := range message.Attachments {
			var err error
			message.Attachments[i].Data, err = m.get("message/" + listed.ID + "/part/" + file.PartID)
			requireNoError(m.t, "read an attachment", err)
		}
		all = append(all, message)
	}
	return all
}

func (m *Mailpit) decode(path string, into any) error {
	data, err := m.get(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

func (m *Mailpit) get(path string) ([]byte, error) {
	response, err := http.Get(m.api + path)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("GET %s on mailpit returned %s", path, response.Status)
	}
	return io.ReadAll(response.Body)
}
