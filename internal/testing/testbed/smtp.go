package testbed

import (
	"net"
	"net/textproto"
	"slices"
	"strings"
	"sync"
	"testing"
)

// SMTPMock is an SMTP server whose replies a test chooses. It has no TLS and no authentication.
type SMTPMock struct {
	Host string
	Port int

	reply    func(line string) string
	mu       sync.Mutex
	messages map[string][]string // by envelope recipient
}

// StartSMTPMock starts a server for this test. It calls reply with each command line, and with "."
// at the end of a message. An empty result accepts; any other is sent as the error reply.
func StartSMTPMock(t testing.TB, reply func(line string) string) *SMTPMock {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, "listen for SMTP", err)
	t.Cleanup(func() { listener.Close() })
	m := &SMTPMock{Host: "127.0.0.1", Port: listener.Addr().(*net.TCPAddr).Port, reply: reply, messages: map[string][]string{}}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go m.serveConnection(textproto.NewConn(conn))
		}
	}()
	return m
}

// Messages returns the raw messages that were accepted for an address, oldest first.
func (m *SMTPMock) Messages(address string) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.messages[address])
}

func (m *SMTPMock) serveConnection(conn *textproto.Conn) {
	defer conn.Close()
	var recipients []string
	for response := "220 ready"; conn.PrintfLine("%s", response) == nil; {
		line, err := conn.ReadLine()
		if err != nil {
			return
		}
		var body []byte
		if line == "DATA" {
			_ = conn.PrintfLine("354 send the message") // the next read reports a closed connection
			if body, err = conn.ReadDotBytes(); err != nil {
				return
			}
			line = "."
		}
		if response = m.reply(line); response != "" {
			continue
		}
		response = "250 ok"
		if address, isRecipient := strings.CutPrefix(line, "RCPT TO:"); isRecipient {
			recipients = append(recipients, strings.Trim(address, "<>"))
		} else if line == "QUIT" {
			response = "221 closing"
		} else if line == "." {
			m.mu.Lock()
			for _, address := range recipients {
				m.messages[address] = append(m.messages[address], string(body))
			}
			m.mu.Unlock()
		}
	}
}
